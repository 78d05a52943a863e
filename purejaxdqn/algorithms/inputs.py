"""The precomputed inputs of a block of rounds: its schedules and all of its random samples.

None of them depends on the parameters, so they are vectorised over the whole block. The loops have
static lengths, and a step or update that the settings do not call for has `is_active` false.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.exploration import UpdateNoise
from purejaxdqn.algorithms.random_streams import derive_key
from purejaxdqn.algorithms.state import State
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.config.update_schedule import UpdateSchedule
from purejaxdqn.envs.base import Episode
from purejaxdqn.replay.uniform import SampleInputs


class StepInputs(NamedTuple):
    """The inputs of one step of one environment."""

    is_active: Array
    exploration_sample: Any
    env_key: Array
    reset_episode: Episode | None  # used only if the step ends an episode
    member: Array | None  # of an ensemble; used only if the step starts an episode


class UpdateInputs(NamedTuple):
    """The inputs of one gradient step."""

    is_active: Array
    sample: SampleInputs
    learning_rate: Array
    noise: UpdateNoise
    target_sync_count: Array  # the target updates between this gradient step and the next


class RoundInputs(NamedTuple):
    """The inputs of one round: the steps up to the next updates, and those updates."""

    is_active: Array
    steps: StepInputs  # with leading axes (steps, environments)
    write_indices: Any  # where the replay buffer stores those steps
    updates: UpdateInputs  # with a leading axis of updates


def precompute_inputs(
    agent: Agent, hyper: Hyper, state: State, stop_step: Array, round_count: int
) -> tuple[RoundInputs, Array]:
    """Precompute the inputs of a block.

    Args:
        agent: the source of the schedule, and of the components that sample.
        hyper: the traced settings.
        state: the state before the block.
        stop_step: every step and update after it is inactive.
        round_count: the static number of rounds in the block.

    Returns:
        The inputs, with a leading axis of rounds, and the step that they reach.
    """
    schedule, streams, params = agent.schedule, state.streams, state.learner.online
    num_envs, round_length = schedule.num_envs, schedule.round_length

    def precompute_round(start_step: Array, end_step: Array) -> RoundInputs:
        step_offsets = jnp.arange(schedule.max_steps_per_env * num_envs, dtype=jnp.int32)
        steps = (start_step + step_offsets).reshape(-1, num_envs)
        update_offsets = jnp.arange(schedule.max_updates, dtype=jnp.int32)
        update_indices = count_updates(schedule, start_step) + update_offsets
        write_count = schedule.count_writes(end_step)
        precompute = functools.partial(
            precompute_update, agent, hyper, state, end_step, write_count
        )
        return RoundInputs(
            is_active=start_step < end_step,
            steps=jax.vmap(jax.vmap(functools.partial(precompute_step, end_step)))(steps),
            write_indices=agent.replay.compute_write_indices(
                schedule.count_writes(steps.ravel()), write_count
            ),
            updates=jax.vmap(precompute)(update_indices),
        )

    def precompute_step(end_step: Array, step: Array) -> StepInputs:
        exploration_key = derive_key(streams.exploration, step)
        return StepInputs(
            is_active=step < end_step,
            exploration_sample=agent.exploration.sample(exploration_key, params, hyper, step),
            env_key=derive_key(streams.dynamics, step),
            # The first `num_envs` keys of the stream began the first episodes.
            reset_episode=agent.env.precompute_reset(derive_key(streams.resets, num_envs + step)),
            member=agent.q_function.sample_member(exploration_key),
        )

    round_offsets = jnp.arange(round_count, dtype=jnp.int32)
    end_steps = (state.step // round_length + 1 + round_offsets) * round_length
    end_steps = jnp.clip(end_steps, state.step, jnp.maximum(stop_step, state.step))
    end_steps += -end_steps % num_envs  # round up, because the environments step together
    start_steps = jnp.append(state.step, end_steps[:-1])
    return jax.vmap(precompute_round)(start_steps, end_steps), end_steps[-1]


def precompute_update(
    agent: Agent, hyper: Hyper, state: State, end_step: Array, write_count: Array, index: Array
) -> UpdateInputs:
    """Precompute the inputs of the update with this `index`.

    It is inactive if it is scheduled after `end_step`. The replay buffer has had `write_count`
    writes by then. The other arguments are as for `precompute_inputs`.
    """
    schedule, streams = agent.schedule, state.streams
    step, next_step = schedule.get_update_step(index), schedule.get_update_step(index + 1)
    noise_key = derive_key(streams.weights, index + 1)
    noise = agent.exploration.sample_update_noise(noise_key, state.learner.online)
    taus = agent.q_function.head.sample_taus(noise_key, schedule.batch_size)
    sample_key, period = derive_key(streams.sampling, index), hyper.target_every
    return UpdateInputs(
        is_active=index < count_updates(schedule, end_step),
        sample=agent.replay.precompute_sample(sample_key, write_count, hyper, step),
        learning_rate=hyper.compute_learning_rate(step),
        noise=noise._replace(**taus),
        target_sync_count=(next_step - 1) // period - (step - 1) // period,
    )


def advance_counters(state: State, inputs: RoundInputs, end_step: Array) -> State:
    """Return `state` with its step at `end_step`, and the active updates of `inputs` counted."""
    update_count = state.update_count + inputs.updates.is_active.sum(dtype=jnp.int32)
    return state._replace(step=end_step, update_count=update_count)


def count_updates(schedule: UpdateSchedule, step: Array) -> Array:
    """Return the number of updates that `schedule` has up to and including `step`."""
    round_count = step // schedule.train_every - schedule.learning_starts // schedule.train_every
    return jnp.maximum(round_count, 0) * schedule.updates_per_round
