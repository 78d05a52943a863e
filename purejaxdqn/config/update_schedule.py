"""When updates happen, and on how much data. This module does not import JAX."""

import math
from typing import Any, NamedTuple

from purejaxdqn.config.declarations import Settings

# The settings that PQN does not use, because its rollout determines these counts.
REPLAY_SCHEDULE_SETTINGS = (
    "buffer_size",
    "batch_size",
    "learning_starts",
    "train_every",
    "updates_per_round",
)
OFFLINE_COUNTS = {"buffer_size": 1, "learning_starts": 0, "train_every": 1, "updates_per_round": 1}


class UpdateSchedule(NamedTuple):
    """The counts that divide training into rounds.

    A round is the environment steps up to the next updates, and those updates. The fields have the
    meaning of the settings with the same names. PQN derives them from its rollout.
    """

    num_envs: int
    train_every: int
    updates_per_round: int
    learning_starts: int
    batch_size: int
    buffer_size: int
    prefill_count: int = 0  # the rows of a dataset that the buffer has before step 0

    @property
    def round_length(self) -> int:
        """The mean number of steps in a round, summed over the environments."""
        return max(self.train_every, self.num_envs)

    @property
    def max_steps_per_env(self) -> int:
        """The maximum number of steps that one environment takes in a round."""
        return math.ceil(self.train_every / self.num_envs)

    @property
    def max_updates(self) -> int:
        """The maximum number of updates in a round, which may span several `train_every`."""
        return math.ceil(self.num_envs / self.train_every) * self.updates_per_round

    @property
    def first_update_step(self) -> int:
        """The first multiple of `train_every` after `learning_starts`."""
        return (self.learning_starts // self.train_every + 1) * self.train_every

    def count_writes(self, step: Any) -> Any:
        """Return the rows that the buffer has received by `step`, which may be an array."""
        return step + self.prefill_count if self.prefill_count else step

    def get_update_step(self, update_index: Any) -> Any:
        """Return the step of the update with this zero-based index, which may be an array."""
        return self.first_update_step + update_index // self.updates_per_round * self.train_every


def make_update_schedule(settings: Settings) -> UpdateSchedule:
    """Return the schedule of the replay `settings` or, with `pqn`, of one round per rollout.

    With `offline`, each step is one update.
    """
    if not settings.pqn:
        counts = {name: getattr(settings, name) for name in ("num_envs", *REPLAY_SCHEDULE_SETTINGS)}
        schedule = UpdateSchedule(**counts | (OFFLINE_COUNTS if settings.offline else {}))
        padding = -schedule.batch_size % settings.sequence_length if settings.recurrent else 0
        return schedule._replace(batch_size=schedule.batch_size + padding)
    rollout_size = settings.num_envs * settings.rollout_steps
    return UpdateSchedule(
        num_envs=settings.num_envs,
        train_every=rollout_size,
        updates_per_round=settings.epochs * settings.minibatches,
        learning_starts=0,
        batch_size=rollout_size // settings.minibatches,
        buffer_size=rollout_size,
    )
