"""In-memory copies of a group's state, from which a checkpoint is written if the group fails.

Compiled code donates its input state, so no state remains after a call that fails or hangs.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

MAX_OVERHEAD = 0.005  # the fraction of training time that copying may take
INITIAL_BUDGET_SECONDS = 0.1  # for each core, so that a short run is copied after every block


@dataclasses.dataclass
class Snapshot:
    """The latest copy of one group's state, and the time that remains for making further ones."""

    budget_seconds: float
    state: Any = None  # in the form of `Program.to_checkpoint`; None before the first copy
    step: int = 0

    @property
    def needs_update(self) -> bool:
        """Whether there is no copy yet, or the budget allows another."""
        return self.state is None or self.budget_seconds > 0

    def update(self, get_state: Callable[[], Any], step: int) -> None:
        """Copy `get_state()`, the state at `step`, and subtract the time from the budget."""
        start_time = time.monotonic()
        self.state, self.step = jax.tree.map(np.array, get_state()), step
        self.budget_seconds -= time.monotonic() - start_time

    def add_training_time(self, seconds: float) -> None:
        """Add the permitted fraction of `seconds` of training to the budget."""
        self.budget_seconds += MAX_OVERHEAD * seconds
