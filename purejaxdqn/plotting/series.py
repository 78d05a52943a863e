"""A metric of every seed over environment steps."""

from typing import NamedTuple

import numpy as np


class Series(NamedTuple):
    steps: np.ndarray  # (steps,)
    values: np.ndarray  # (seeds, steps)

    def downsample(self, max_points: int) -> Series:
        """Return at most `max_points` evenly spaced points, including the first and the last."""
        point_count = min(len(self.steps), max_points)
        indices = np.linspace(0, len(self.steps) - 1, point_count).astype(int)
        return Series(self.steps[indices], self.values[:, indices])

    def get_latest_values(self, steps: np.ndarray) -> np.ndarray:
        """Return each seed's last value at or before each of `steps`, with shape (seeds, steps)."""
        return self.values[:, np.searchsorted(self.steps, steps + 0.5) - 1]
