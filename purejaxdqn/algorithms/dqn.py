"""DQN's loop: act, store, sample, update the online network, update the target network."""

import dataclasses
import functools
from collections.abc import Callable
from typing import override

import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.algorithms.acting import collect_experience
from purejaxdqn.algorithms.agent import Agent, init_state
from purejaxdqn.algorithms.base import Algorithm
from purejaxdqn.algorithms.inputs import (
    RoundInputs,
    UpdateInputs,
    advance_counters,
    precompute_inputs,
)
from purejaxdqn.algorithms.learning import update_learner, update_normalizer
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.q_network import Params
from purejaxdqn.ops.scans import scan_active, select_tree


@dataclasses.dataclass(frozen=True)
class DQN(Algorithm):
    """DQN (Mnih et al., 2015). A round is the steps up to the next updates, and those updates."""

    agent: Agent
    update_target: Callable[[Params, Params, Array], Params]  # the hard or soft update below

    @property
    @override
    def max_forward_batch(self) -> int:
        schedule = self.agent.schedule
        # Three forward passes and one backward, after both networks' burn-in.
        return 4 * schedule.batch_size + 2 * self.agent.sampler.burn_in_size

    @override
    def init(self, key: Array, params: Params | None = None) -> State:
        state = init_state(self.agent, key, params)
        return state._replace(learner=state.learner._replace(target=state.learner.online))

    @override
    def advance(self, round_count: int, hyper: Hyper, state: State, stop_step: Array) -> State:
        agent, learn = self.agent, functools.partial(self.learn, hyper)

        def run_round(state: State, inputs: RoundInputs) -> State:
            state = collect_experience(agent, state, inputs)
            return scan_active(learn, state, inputs.updates, self_masked={"replay"})

        @agent.compile_loop
        def run_block(inputs: RoundInputs, state: State) -> State:
            # In an inactive round, every step and every update is inactive too.
            return scan_active(run_round, state, inputs, self_masked=State._fields)

        inputs, end_step = precompute_inputs(agent, hyper, state, stop_step, round_count)
        return advance_counters(run_block(inputs, state), inputs, end_step)

    def learn(self, hyper: Hyper, state: State, inputs: UpdateInputs) -> State:
        """Return `state` after one update on a batch from its replay buffer."""
        agent = self.agent
        batch = agent.sampler.sample(state.replay, inputs.sample, hyper)
        learner, batch = update_normalizer(agent, state.learner, batch)
        learner, errors = update_learner(agent, learner, batch, inputs.learning_rate, inputs.noise)
        target = self.update_target(learner.online, learner.target, inputs.target_sync_count)
        replay = agent.sampler.update_priorities(
            state.replay, batch, errors, hyper, inputs.is_active
        )
        return state._replace(replay=replay, learner=learner._replace(target=target))

    @override
    def count_target_syncs(self, hyper: Hyper, step: Array) -> Array:
        return step // hyper.target_every


def hard_update_target(online: Params, target: Params, sync_count: Array) -> Params:
    """Return `online` if `sync_count` is positive, and otherwise `target`."""
    return select_tree(sync_count > 0, online, target)


def soft_update_target(tau: float, online: Params, target: Params, sync_count: Array) -> Params:
    """Return `target` moved towards `online` by the fraction `tau`, `sync_count` times.

    This is the soft update of Lillicrap et al. (2016).
    """
    return optax.incremental_update(online, target, 1 - jnp.float32(1 - tau) ** sync_count)
