"""Steps to solve, and the area under the training curve."""

import numpy as np
import pytest

from purejaxdqn.statistics.learning_speed import estimate_area_under_curve, estimate_steps_to_solve
from purejaxdqn.statistics.scores import Scale

SCALE = Scale(solved=475, worst=0, lowest=0, highest=500)
NEVER = -1


@pytest.mark.parametrize(
    ("solved_indices", "expected"),
    [
        # With ten seeds, the second and the ninth bound the median.
        (range(10), (500, 200, 900, 10)),
        ([*range(6), *[NEVER] * 4], (500, 200, None, 6)),
        ([0, 1, *[NEVER] * 8], (None, 200, None, 2)),
        ([3, 4, 5], (500, 0, None, 3)),
    ],
)
def test_steps_to_solve_counts_unsolved_seeds_as_slowest(solved_indices, expected):
    is_solved = np.array(solved_indices)[:, None] == np.arange(10)
    assert estimate_steps_to_solve(np.arange(1, 11) * 100, is_solved) == expected


def test_area_weights_each_interval_by_its_length():
    steps, returns = np.array([10, 20, 60]), np.array([[np.nan, 3, 6], [6, 0, 3]])
    assert estimate_area_under_curve(steps, returns, SCALE).value == (5 + 3) / 2


def test_area_is_none_if_any_seed_finished_no_episode():
    steps, returns = np.array([10, 20, 60]), np.array([[1, 2, 3], [np.nan] * 3])
    assert estimate_area_under_curve(steps, returns, SCALE) is None
