"""The check that external final scores were measured after equally long training."""

from collections.abc import Mapping

from purejaxdqn.analysis.external_scores import ExternalScores
from purejaxdqn.errors import InputError
from purejaxdqn.storage.result import Result, Scored

# The fraction of the longest run by which a seed may end early.
TOLERANCE = 0.01
# Applies if the shortfall is less than the largest gap between the seed's rows, as when scores are
# logged at the ends of episodes.
EPISODE_TOLERANCE = 0.05


def require_equal_final_steps(results: Mapping[str, Scored]) -> None:
    """Raise InputError if an external seed ends before the longest of `results`.

    `results` are one environment's runs, by name. A diverged seed may end at any step. A trained
    run's length is a setting, so it is exempt too.
    """
    final_steps = {
        name: result.env_steps for name, result in results.items() if isinstance(result, Result)
    }
    external_rows = {
        name: result.final_rows
        for name, result in results.items()
        if isinstance(result, ExternalScores) and result.final_rows
    }
    if not external_rows:
        return
    final_steps |= {name: max(row.step for row in rows) for name, rows in external_rows.items()}
    longest_run, max_step = max(final_steps.items(), key=lambda item: item[1])
    for name, rows in external_rows.items():
        for row in rows:
            shortfall = max_step - row.step
            tolerance = EPISODE_TOLERANCE if shortfall < row.max_gap else TOLERANCE
            if shortfall > tolerance * max_step and not row.has_diverged:
                raise InputError(
                    f"seed {row.seed} of {name} ends at step {row.step:,}, but {longest_run} "
                    f"reaches step {max_step:,}, so their final scores are not comparable. Add "
                    "the missing rows, remove that seed, or remove all rows after step "
                    f"{row.step:,}. If the seed diverged, end it with the score nan. To compare "
                    "different training lengths, give one row for each seed and no step column"
                )
