"""The notes that qualify the results of a comparison: corrections, exclusions and biases."""

from collections.abc import Iterator

from purejaxdqn.analysis.comparison_data import ComparisonData, SweepSummary
from purejaxdqn.analysis.external_scores import ExternalScores
from purejaxdqn.analysis.ranking import RankedRun, group_by_environment
from purejaxdqn.config.formatting import escape_unprintable, format_count, format_list
from purejaxdqn.statistics.scores import explain_wide_interval, get_coverage_warning
from purejaxdqn.statistics.stratified import PERCENTILE

# The note that applies if the runs differ in each of these settings.
SETTING_NOTES = {
    "eval_every": "The runs differ in eval_every; more frequent evaluation detects a solve sooner.",
    "solved_at": "The runs differ in solved_at, so they may mean different things by solved.",
}


def list_notes(comparison: ComparisonData) -> list[str]:
    """Return the notes that apply to `comparison`, each a sentence or two."""
    if not comparison.runs:
        return []
    return [
        "Intervals are 95% intervals over seeds.",
        *_generate_pair_notes(comparison),
        *_generate_spelling_notes(comparison.runs),
        *([] if comparison.has_overview else generate_interval_notes(comparison.runs)),
        *_generate_seed_notes(comparison.runs),
        *_generate_length_notes(comparison.runs),
        *_generate_training_env_notes(comparison.runs),
        *(note for name, note in SETTING_NOTES.items() if name in comparison.differing_settings),
        *_generate_sweep_notes(comparison.sweeps, comparison.aggregate is not None),
        *_generate_aggregate_notes(comparison),
    ]


def _generate_pair_notes(comparison: ComparisonData) -> Iterator[str]:
    count = comparison.corrected_for
    if sum(len(group) > 1 for group in group_by_environment(comparison.runs).values()) > 1:
        scope = f"hold for all of its pairs at once (up to {count:,}), but " if count > 1 else ""
        yield (
            f"The intervals of one environment's pairs {scope}are not corrected for the number of "
            "environments."
        )
    elif count > 1:
        yield f"The pairs' intervals are widened to hold for all {count:,} possible pairs at once."
    if any(pair.paired for pair in comparison.pairs):
        yield "Runs with the same base seed share randomness, so their seeds are compared in pairs."
    if any(not pair.better for pair in comparison.pairs):
        yield '"Cannot tell" does not mean that two runs are equally good.'


def _generate_spelling_notes(runs: list[RankedRun]) -> Iterator[str]:
    merged_names = dict.fromkeys(
        f"{escape_unprintable(run.result.config.scored_env)} as {run.environment}"
        for run in runs
        if run.game
        and isinstance(run.result, ExternalScores)
        and run.result.config.scored_env != run.environment
    )
    if merged_names:
        yield (
            "The names of one Atari game are merged, although their protocols may differ: "
            f"{format_list(list(merged_names))}."
        )


def _generate_training_env_notes(runs: list[RankedRun]) -> Iterator[str]:
    for group in group_by_environment(run for run in runs if run.area_under_curve).values():
        configs = [run.result.config for run in group]
        if len({(config.env, config.env_params) for config in configs}) > 1:
            yield (
                "The runs trained on different environments, so their training returns and areas "
                "under the curve are not comparable."
            )
            return


def generate_interval_notes(runs: list[RankedRun]) -> Iterator[str]:
    """Yield the notes on the intervals of single `runs`, which an overview does not show."""
    names_by_warning: dict[str, list[str]] = {}
    wide_interval_names = []
    for run in runs:
        if warning := get_coverage_warning(run.result.eval_return, run.scale):
            names_by_warning.setdefault(warning, []).append(run.name)
        if explain_wide_interval(run.result.eval_return, run.scores.mean, run.scale):
            wide_interval_names.append(run.name)
    for warning, names in names_by_warning.items():
        yield f"{warning}: {format_list(names)}."
    if wide_interval_names:
        yield (
            "An interval extends well beyond the observed scores if there are too few seeds to "
            f"rule out a rare extreme return: {format_list(wide_interval_names)}."
        )


def _generate_length_notes(runs: list[RankedRun]) -> Iterator[str]:
    groups = group_by_environment(run for run in runs if run.was_trained).values()
    if any(len({run.result.trained_steps for run in group}) > 1 for group in groups):
        yield "The runs trained for different numbers of steps, which affects every measure."


def _generate_seed_notes(runs: list[RankedRun]) -> Iterator[str]:
    # Only an `Evaluation` of a fixed policy has `was_trained` set to False.
    if names := [run.name for run in runs if not getattr(run.result, "was_trained", True)]:
        yield f"For one fixed policy, a seed is only another set of episodes: {format_list(names)}."
    counts = []
    for run in runs:
        if run.scores.diverged:
            penalty = f" (as a penalty of {run.scale.worst:g})" if run.is_penalized else ""
            counts.append(f"{len(run.scores.diverged):,} in {run.name}{penalty}")
    if counts:
        yield f"Diverged seeds count as unsolved, with the worst return: {format_list(counts)}."


def _generate_sweep_notes(sweeps: list[SweepSummary], has_aggregate: bool) -> Iterator[str]:
    for sweep in sweeps:
        if sweep.unfinished:
            points = format_count(sweep.unfinished, "unfinished point")
            yield f"Excluded from {sweep.name}: {points}."
        if not (sweep.winner or has_aggregate):
            yield (
                f"No winner of {sweep.name} has been retrained on new seeds, "
                "so its best score is inflated by selection bias."
            )


def _generate_aggregate_notes(comparison: ComparisonData) -> Iterator[str]:
    if (aggregate := comparison.aggregate) is None:
        env_count = len({run.environment for run in comparison.runs})
        if 1 < env_count < len(comparison.runs):
            yield (
                "There is no aggregate, because no inferred method has one run on each of several "
                "environments. Specify which runs are one method: NAME=RUN, or {name: [runs]}."
            )
        return
    if aggregate.left_out:
        yield (
            "Excluded from the aggregate, which takes one run of each method on each of its "
            f"environments: {format_list(aggregate.left_out)}."
        )
    if aggregate.interval == PERCENTILE:
        yield (
            "The aggregate's percentile intervals are for comparison with papers. "
            "With few seeds they cover far less than 95%, unlike the default small-sample ones."
        )
    if len(aggregate.methods) > 2:
        yield "The highest of several scores is inflated by selection bias."
