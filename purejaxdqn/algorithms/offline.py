"""DQN on a dataset: as the initial content of its replay buffer, or as its only experience."""

import dataclasses
from typing import Any, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.algorithms.dataset_replay import DatasetReplay, ReplayData
from purejaxdqn.algorithms.dqn import DQN
from purejaxdqn.algorithms.held_out import measure_held_out
from purejaxdqn.algorithms.inputs import UpdateInputs, precompute_update
from purejaxdqn.algorithms.measurement import measure_interval
from purejaxdqn.algorithms.metrics import HELD_OUT_METRICS, Metrics
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.q_network import Params
from purejaxdqn.ops.scans import scan_active
from purejaxdqn.replay.uniform import ReplayState


@dataclasses.dataclass(frozen=True)
class PrefilledDQN(DQN):
    """DQN whose replay buffer starts with a dataset, as the writes before step 0."""

    dataset_replay: DatasetReplay
    data: ReplayData | None = None  # see `bind_data`; without it, only shapes are valid

    @override
    def init(self, key: Array, params: Params | None = None) -> State:
        state = super().init(key, params)
        return state if self.data is None else state._replace(replay=self.data.training)

    @override
    def get_dataset_replay(self) -> DatasetReplay:
        return self.dataset_replay

    @override
    def bind_data(self, data: ReplayData | None) -> Self:
        return dataclasses.replace(self, data=data)


@dataclasses.dataclass(frozen=True)
class OfflineDQN(PrefilledDQN):
    """DQN that never acts. A step, and a round, is one update.

    The transitions stay in `data`. A seed's `replay` holds only its priorities.
    """

    has_score: bool = True  # whether there is an environment to evaluate in

    @override
    def init(self, key: Array, params: Params | None = None) -> State:
        state = super().init(key, params)
        return state._replace(replay=_select_priorities(state.replay))

    @override
    def advance(self, round_count: int, hyper: Hyper, state: State, stop_step: Array) -> State:
        assert self.data is not None
        agent, shared_replay = self.agent, self.data.training
        end_step = jnp.clip(stop_step, state.step, state.step + round_count)
        write_count = jnp.int32(agent.schedule.prefill_count)

        def learn(state: State, inputs: UpdateInputs) -> State:
            replay = shared_replay._replace(priorities=state.replay.priorities)
            state = self.learn(hyper, state._replace(replay=replay), inputs)
            return state._replace(replay=_select_priorities(state.replay))

        def precompute(index: Array) -> UpdateInputs:
            return precompute_update(agent, hyper, state, end_step, write_count, index)

        inputs = jax.vmap(precompute)(state.step + jnp.arange(round_count, dtype=jnp.int32))
        state = scan_active(learn, state, inputs, self_masked={"replay"})
        return state._replace(step=end_step, update_count=end_step)

    @override
    def measure(self, hyper: Hyper, state: State, should_evaluate: Array) -> tuple[State, Metrics]:
        """Also measure the held-out rows. There is no ε."""
        assert self.data is not None
        condition = should_evaluate if self.has_score else None
        state, metrics = measure_interval(self.agent, hyper, state, condition)
        extras = {}
        if (partition := self.dataset_replay.held_out) and self.data.held_out:
            extras = measure_held_out(self.agent, partition, self.data.held_out, hyper, state)
        extras = jax.tree.map(lambda x: jnp.where(metrics.diverged, jnp.nan, x), extras)
        return state, dataclasses.replace(
            metrics, epsilon=jnp.float32(jnp.nan), extras=metrics.extras | extras
        )

    @override
    def list_extra_metric_names(self) -> tuple[str, ...]:
        held_out_names = HELD_OUT_METRICS if self.dataset_replay.held_out else ()
        return super().list_extra_metric_names() + held_out_names

    @override
    def truncate_episodes(self, state: State, was_reset: np.ndarray) -> State:
        return state


def _select_priorities(replay: Any) -> ReplayState:
    return ReplayState(rows=None, pixels=None, priorities=replay.priorities)
