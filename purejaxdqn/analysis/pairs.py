"""The comparison of two runs on one environment."""

from typing import NamedTuple

import numpy as np

from purejaxdqn.analysis.external_scores import ExternalScores
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.statistics.contrasts import compute_contrast
from purejaxdqn.statistics.intervals import Estimate
from purejaxdqn.statistics.scores import impute_diverged_returns


class Pair(NamedTuple):
    """Two runs, where the mean of `a` is at least that of `b`. The field names are JSON keys."""

    a: str
    b: str
    paired: bool  # whether they have the same base seed
    identical: bool  # whether their scores are equal, seed by seed
    difference: Estimate
    probability_of_improvement: Estimate
    better: str | None  # `a`, if the difference is significant
    # Whether the significance depends on the unknown returns of diverged seeds.
    depends_on_divergence: bool = False


def compare_pair(a: RankedRun, b: RankedRun, pair_count: int) -> Pair:
    """Compare `a` with `b`, which it ranks above, with intervals corrected for `pair_count`."""
    has_external = any(isinstance(run.result, ExternalScores) for run in (a, b))
    paired = not has_external and a.result.config.seed == b.result.config.seed
    a_returns, b_returns = a.imputed_returns, b.imputed_returns
    contrast = compute_contrast(a_returns, b_returns, a.scale, paired, pair_count)
    pair = Pair(
        a=a.name,
        b=b.name,
        paired=paired,
        identical=np.array_equal(a_returns, b_returns),
        difference=contrast.difference,
        probability_of_improvement=contrast.improvement,
        better=a.name if contrast.sign > 0 else None,
    )
    if contrast.difference.low is None or not (a.is_penalized or b.is_penalized):
        return pair
    return _adjust_for_divergence(pair, a, b, pair_count)


def _adjust_for_divergence(pair: Pair, a: RankedRun, b: RankedRun, pair_count: int) -> Pair:
    """Keep `pair.better` only if it does not depend on the size of the divergence penalty.

    It must also hold if a diverged seed counts as the lowest known return. If `a` diverges more
    often, it must hold in ranks too, where such a seed is below every other (Lachin, 1999).
    """
    scale = a.scale._replace(worst=a.lowest_return)
    a_returns = impute_diverged_returns(a.result.eval_return, scale)
    b_returns = impute_diverged_returns(b.result.eval_return, scale)
    unpenalized = compute_contrast(a_returns, b_returns, scale, pair.paired, pair_count)
    low = min(pair.difference.low, unpenalized.difference.low)
    high = max(pair.difference.high, unpenalized.difference.high)
    diverges_more = a.result.diverged.mean() > b.result.diverged.mean()
    is_better = low > 0 and (not diverges_more or pair.probability_of_improvement.low > 0.5)
    return pair._replace(
        difference=Estimate(pair.difference.value, low, high),
        better=a.name if is_better else None,
        depends_on_divergence=not is_better and bool(pair.better or unpenalized.sign),
    )
