"""Errors that compiled code cannot raise, found on the host after each logging interval.

In compiled training, a JAX environment's invalid value only makes the seed diverge. A Gymnasium
environment's values are checked at each step, in `envs/gymnasium/values.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.metrics import Metrics
from purejaxdqn.algorithms.state import State
from purejaxdqn.envs.values import (
    check_finite_return,
    check_random_play,
    check_transitions,
    make_out_of_space_error,
)


def check_env_values(
    agent: Agent, state: State, measured_state: State, metrics: Metrics, is_evaluated: bool
) -> None:
    """Check the values that the environment returned in one interval.

    Args:
        agent: the source of the environment and the replay buffer.
        state: the input of `measure_interval`, with its replay buffer and a leading axis of seeds.
        measured_state: its first result.
        metrics: its second result.
        is_evaluated: whether the interval had an evaluation.

    Raises:
        InputError: if an observation was outside the declared space.
        EnvError: if a reward or an observation was not finite.
    """
    out_of_space = measured_state.actors.out_of_space
    if out_of_space is not None and np.any(out_of_space):
        raise make_out_of_space_error(agent.env.spec)
    newly_diverged = np.flatnonzero(metrics.diverged & ~np.asarray(state.diverged))
    has_collected = state.replay.rows is not None  # an offline agent has no transitions of its own
    if agent.env.spec.has_unchecked_values and newly_diverged.size and has_collected:
        for seed in newly_diverged.tolist():
            _check_replay(agent, jax.tree.map(lambda x, seed=seed: x[seed], state))
        check_random_play(agent.env)  # the replay buffer may have overwritten the value
    if agent.eval_env.spec.has_unchecked_values and is_evaluated:
        for seed in np.flatnonzero(~metrics.diverged).tolist():
            when = f" at step {metrics.step[seed]:,}"
            check_finite_return(metrics.eval_return[seed], metrics.predicted_value[seed], when)


def _check_replay(agent: Agent, state: State) -> None:
    step_count, capacity = int(state.step), agent.replay.capacity
    steps = np.arange(max(step_count - capacity, 0), step_count)
    rows = agent.schedule.count_writes(steps) % capacity
    transitions = agent.replay.read(state.replay, jnp.asarray(rows))
    if agent.q_function.stacks_frames:
        obs, next_obs = jax.tree.map(lambda x: x[:, -1], (transitions.obs, transitions.next_obs))
        transitions = transitions._replace(obs=obs, next_obs=next_obs)
    check_transitions(
        agent.env.spec, transitions, lambda row: f"at training step {steps[row] + 1:,}"
    )
