"""PQN's loop (Gallici et al., 2025): collect a rollout, compute its λ-returns, regress on them.

There is no replay and no target network. LayerNorm keeps the training stable instead.
"""

import dataclasses
from typing import override

import jax
import jax.numpy as jnp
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
from purejaxdqn.algorithms.losses import gather_action_values, select_greedy_action
from purejaxdqn.algorithms.state import Learner, State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.q_network import Params
from purejaxdqn.networks.recurrent import select_inputs
from purejaxdqn.ops.scans import run_if_active, scan_active
from purejaxdqn.replay.rollout import read_rollout
from purejaxdqn.replay.uniform import Batch, ReplayState


@dataclasses.dataclass(frozen=True)
class PQN(Algorithm):
    """A round is one rollout, and all epochs over it."""

    agent: Agent

    @property
    @override
    def max_forward_batch(self) -> int:
        # The next observations of the whole rollout are evaluated in one pass.
        return 4 * self.agent.schedule.batch_size + self.agent.replay.capacity

    @override
    def init(self, key: Array, params: Params | None = None) -> State:
        return init_state(self.agent, key, params)

    @override
    def advance(self, round_count: int, hyper: Hyper, state: State, stop_step: Array) -> State:
        def run_round(state: State, inputs: RoundInputs) -> State:
            state = collect_experience(self.agent, state, inputs)
            is_complete = inputs.updates.is_active[0]  # `stop_step` may be inside the rollout
            learner = run_if_active(
                is_complete,
                lambda learner: self._learn(hyper, learner, state.replay, inputs.updates),
                state.learner,
            )
            return state._replace(learner=learner)

        inputs, end_step = precompute_inputs(self.agent, hyper, state, stop_step, round_count)
        # In an inactive round, every step and every update is inactive too.
        state = scan_active(run_round, state, inputs, self_masked=State._fields)
        return advance_counters(state, inputs, end_step)

    @override
    def count_target_syncs(self, hyper: Hyper, step: Array) -> Array:
        return 0 * step  # zeros of the shape and type of `step`, on the device or the host

    def _learn(
        self, hyper: Hyper, learner: Learner, buffer: ReplayState, updates: UpdateInputs
    ) -> Learner:
        """Return `learner` after all `updates` on the rollout in `buffer`."""
        agent, batch_size = self.agent, self.agent.schedule.batch_size
        rollout = read_rollout(agent.replay, buffer, hyper.gamma)
        learner, batch = update_normalizer(agent, learner, rollout.batch)
        rollout = dataclasses.replace(rollout, batch=batch)

        def compute_returns(params: Params, _: Params, batch: Batch) -> Array:
            next_inputs = agent.q_function.compute_features(params, params, batch).next_obs
            next_q = agent.q_function.predict(params, select_inputs(next_inputs, "online"))
            next_values = gather_action_values(
                next_q, select_greedy_action(next_q, batch.next_mask)
            )
            return compute_lambda_returns(batch, next_values, rollout.is_last, hyper.td_lambda)

        params = learner.online
        returns = agent.q_function.map_members(
            compute_returns, params, params, rollout.select_all()
        )
        # The returns have bootstrapped already, so the loss must not.
        batch = batch._replace(reward=returns.T, discount=jnp.zeros_like(batch.discount))
        rollout = dataclasses.replace(rollout, batch=batch)

        def fit_minibatch(
            learner: Learner, minibatch: tuple[Array, UpdateInputs]
        ) -> tuple[Learner, None]:
            indices, inputs = minibatch
            batch = rollout.select_minibatch(indices, batch_size)
            learner = learner._replace(target=learner.online)  # a custom loss may call `target`
            learner, _ = update_learner(agent, learner, batch, inputs.learning_rate, inputs.noise)
            return learner._replace(target=None), None

        indices = rollout.shuffle_minibatches(updates.sample, batch_size)
        return jax.lax.scan(fit_minibatch, learner, (indices, updates))[0]


def compute_lambda_returns(
    rollout: Batch, next_values: Array, is_last: Array, td_lambda: Array
) -> Array:
    """Compute Peng's Q(λ), R = r + γ ((1 - λ) max Q(s') + λ R'), backwards from the last step.

    Args:
        rollout: the transitions, in order of step and then of environment.
        next_values: max Q(s') of each transition.
        is_last: booleans of shape (steps, environments). Where true, there is no R', and the
            return bootstraps from max Q(s') alone.
        td_lambda: λ.

    Returns:
        The return of each transition, in the order of `rollout`.
    """

    def step_backward(next_return: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, next_value, is_last = step
        mixture = next_value + td_lambda * (next_return - next_value)
        bootstrap = jnp.where(is_last, next_value, mixture)
        lambda_return = reward + jnp.where(discount > 0, discount * bootstrap, 0)
        return lambda_return, lambda_return

    columns = rollout.reward, rollout.discount, next_values, is_last
    inputs = tuple(x.reshape(is_last.shape) for x in columns)
    zeros = jnp.zeros(is_last.shape[1], jnp.float32)
    return jax.lax.scan(step_backward, zeros, inputs, reverse=True)[1].ravel()
