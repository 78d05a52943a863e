"""The statistics of a comparison, from which its text, tables, JSON and plots are made."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple, Self

from purejaxdqn.analysis.aggregate import Aggregate, compute_aggregate
from purejaxdqn.analysis.normalization import ReturnRanges
from purejaxdqn.analysis.pairs import Pair, compare_pair
from purejaxdqn.analysis.ranking import RankedRun, group_by_environment, rank_runs, select_pairs
from purejaxdqn.analysis.score_units import declare_normalized, require_atari_points
from purejaxdqn.analysis.sources import LoadedRuns, LoadedSweep
from purejaxdqn.config.fields import validate_choice
from purejaxdqn.config.formatting import ENV_PARAM_PREFIX, flatten_settings, get_point
from purejaxdqn.config.unused import get_unused_reason
from purejaxdqn.errors import InputError
from purejaxdqn.statistics.scores import Scores
from purejaxdqn.statistics.stratified import INTERVAL_METHODS, SMALL_SAMPLE
from purejaxdqn.storage.result import Result

MAX_DETAILED_ENVIRONMENTS = 6


class SweepSummary(NamedTuple):
    """One sweep of a comparison. The field names, except `winner`, are JSON keys."""

    name: str
    axes: list[str]  # the swept settings
    random: bool  # whether it is a random search
    points: list[str]  # the run names of the finished points
    unfinished: int  # the number of other points
    winner_settings: dict[str, Any] | None
    winner_scores: Scores | None
    winner: Result | None  # the best point, retrained on new seeds


@dataclasses.dataclass(frozen=True, eq=False)
class ComparisonData:
    """The fields of `Comparison`, which documents them."""

    runs: list[RankedRun]
    pairs: list[Pair]
    corrected_for: int
    differing_settings: dict[str, dict[str, Any]]
    sweeps: list[SweepSummary]
    aggregate: Aggregate | None
    unscored: dict[str, Any]

    @property
    def has_overview(self) -> bool:
        """Whether one table and one grid of plots replace the details of each environment."""
        env_count = len({run.env_name for run in self.runs})
        return self.aggregate is not None and env_count > MAX_DETAILED_ENVIRONMENTS

    @classmethod
    def from_runs(
        cls,
        loaded: LoadedRuns,
        normalize: ReturnRanges | None = None,
        interval: str = SMALL_SAMPLE,
        normalized: bool | None = None,
    ) -> Self:
        """Compare the runs of `loaded`. The other arguments and the errors are as in `compare`."""
        interval = validate_choice("interval", INTERVAL_METHODS, interval)
        if not isinstance(normalized, bool | None):
            raise InputError(f"`normalized` must be True, False or None, not {normalized!r}")
        normalize, scored = normalize or {}, loaded.select_scored()
        runs = rank_runs(declare_normalized(scored, normalize) if normalized else scored)
        aggregate = compute_aggregate(runs, normalize, interval)
        if aggregate and normalized is None:
            require_atari_points(aggregate)
        groups = group_by_environment(runs).values()
        # `scale.worst` is NaN if every seed of every run in the group diverged.
        scored_groups = [group for group in groups if not math.isnan(group[0].scale.worst)]
        # Pairs are selected after ranking, so the correction must count the unselected ones too.
        pairs = [
            compare_pair(a, b, math.comb(len(group), 2))
            for group in scored_groups
            for a, b in select_pairs(group)
        ]
        return cls(
            runs=runs,
            pairs=pairs,
            corrected_for=math.comb(max(map(len, groups), default=0), 2),
            differing_settings=_find_differing_settings(runs),
            sweeps=[_summarize_sweep(sweep) for sweep in loaded.sweeps],
            aggregate=aggregate,
            unscored={
                name: run for name, run in loaded.results.items() if not run.config.has_score
            },
        )


def _find_differing_settings(runs: list[RankedRun]) -> dict[str, dict[str, Any]]:
    """Return the values of the settings that differ, by setting and then by run name.

    Each environment may have its own preset, so a setting counts only if it differs within one
    environment. The exceptions are `env`, its parameters and `eval_epsilon`.
    """
    runs = [run for run in runs if run.was_trained]
    settings_by_run = {run.name: flatten_settings(run.result.config) for run in runs}
    differing = {}
    for setting in dict.fromkeys(itertools.chain(*settings_by_run.values())):
        values = {name: settings.get(setting) for name, settings in settings_by_run.items()}
        relevant = [run for run in runs if not get_unused_reason(setting, run.result.config)]
        is_env_setting = setting in ("env", "eval_epsilon") or setting.startswith(ENV_PARAM_PREFIX)
        groups = [relevant] if is_env_setting else list(group_by_environment(relevant).values())
        if any(len({values[run.name] for run in group}) > 1 for group in groups):
            differing[setting] = values
    if "env" in differing:
        differing["env"] = {run.name: run.env_name for run in runs}
    return differing


def _summarize_sweep(sweep: LoadedSweep) -> SweepSummary:
    directory, winner = sweep.directory, sweep.winner
    return SweepSummary(
        name=sweep.name,
        axes=directory.axes,
        random=directory.random,
        points=sweep.run_names,
        unfinished=max(len(directory.points) - len(sweep.run_names), 0),
        winner_settings=get_point(winner.config, directory.axes) if winner else None,
        winner_scores=winner.scores if winner else None,
        winner=winner,
    )
