"""The protocol that DQN and PQN implement."""

from typing import Protocol, Self

import numpy as np
from jax import Array

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.dataset_replay import DatasetReplay, ReplayData
from purejaxdqn.algorithms.measurement import measure_interval
from purejaxdqn.algorithms.metrics import Metrics, list_info_metric_names
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.q_network import Params


class Algorithm(Protocol):
    """A training loop for one seed. Its methods are pure, and work under `jit` and `vmap`."""

    agent: Agent

    @property
    def max_forward_batch(self) -> int:
        """The number of observations whose activations learning holds at one time."""

    def init(self, key: Array, params: Params | None = None) -> State:
        """Return the state at step 0, with `params` if they are not None.

        `key` determines all of the seed's randomness.
        """

    def advance(self, round_count: int, hyper: Hyper, state: State, stop_step: Array) -> State:
        """Train for a block of rounds. The result does not depend on where the blocks end.

        Args:
            round_count: the static number of rounds in the block.
            hyper: the traced settings.
            state: the state before the block.
            stop_step: the rest of the block is inactive from this step on, which is rounded up
                to a multiple of `num_envs`.

        Returns:
            The state after the block.
        """

    def count_target_syncs(self, hyper: Hyper, step: Array) -> Array:
        """Return the number of target updates up to `step`, at the period that `hyper` sets."""

    # The defaults below are those of an agent that learns only from its own experience.

    def measure(self, hyper: Hyper, state: State, should_evaluate: Array) -> tuple[State, Metrics]:
        """End a logging interval. The arguments and the result are those of `measure_interval`."""
        return measure_interval(self.agent, hyper, state, should_evaluate)

    def list_extra_metric_names(self) -> tuple[str, ...]:
        """Return the keys of the `Metrics.extras` that `measure` returns."""
        return self.agent.loss_metric_names + list_info_metric_names(self.agent.env.spec.info_names)

    def truncate_episodes(self, state: State, was_reset: np.ndarray) -> State:
        """End the stored episodes of the environments that `was_reset`, on the host.

        Both arguments have a leading axis of seeds. Otherwise an n-step return would continue
        into the next episode.
        """
        steps = self.agent.schedule.count_writes(np.array(state.step))
        replay = self.agent.replay.truncate_episodes(state.replay, steps, was_reset)
        return state._replace(replay=replay)

    def get_dataset_replay(self) -> DatasetReplay | None:
        """Return the source of the `data` for `bind_data`, or None without a dataset."""
        return None

    def bind_data(self, data: ReplayData | None) -> Self:
        """Return this algorithm with a dataset's filled buffers, which may be traced."""
        return self
