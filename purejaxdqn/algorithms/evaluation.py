"""Greedy or ε-greedy evaluation, in one compiled loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.algorithms.exploration import select_legal_actions
from purejaxdqn.algorithms.losses import gather_action_values, select_greedy_action
from purejaxdqn.algorithms.random_streams import derive_key
from purejaxdqn.envs.base import Env, EnvSpec, Episode, Transition
from purejaxdqn.networks.q_function import PolicyState, QFunction
from purejaxdqn.networks.q_network import Params
from purejaxdqn.ops.scans import scan_steps

NEGLIGIBLE_DISCOUNT = 1e-3
MAX_EXTRA_STEPS = 10_000  # past the time limit; enough for a discount factor of 0.999
STEPS_BETWEEN_CHECKS = 25  # of whether all episodes ended; each synchronises a GPU


class GreedyScores(NamedTuple):
    """The result of one seed's evaluation. Each array is a scalar."""

    mean_return: Array
    predicted_value: Array  # the mean over the visited states of the greedy action's Q-value
    true_value: Array  # the mean discounted return from those states; NaN if it is unknown
    out_of_space: Array  # whether any observation was outside the declared space
    mean_info: tuple[Array, ...]  # over each episode's last info, for each of `spec.info_names`


class _EpisodeState(NamedTuple):
    """The carry of one evaluation episode."""

    episode: Any
    terminated: Array
    done: Array  # after truncation, the episode continues only for `true_value_sum`
    score: Array  # the return up to `done`
    state_count: Array  # of the states visited before `done`
    predicted_value_sum: Array  # over those states
    true_value_sum: Array
    discount_sum: Array  # the next reward's discount, summed over those states
    out_of_space: Array | None
    info: Array | None  # of the last step before `done`
    policy_state: PolicyState


def evaluate_greedy(
    q_function: QFunction,
    env: Env,
    params: Params,
    key: Array,
    episode_count: int,
    gamma: Array,
    *,
    epsilon: float = 0.0,
    training_episode: Episode | None = None,
    compile_loop: Callable[[Any], Any] = lambda loop: loop,
) -> GreedyScores:
    """Play episodes with the greedy policy, or with the ε-greedy one if `epsilon` is above 0.

    Args:
        q_function: computes the Q-values.
        env: the environment to play in.
        params: one seed's parameters.
        key: determines the episodes.
        episode_count: the number of episodes.
        gamma: the discount factor of `true_value`. Q-values include the rewards after a time
            limit, so an episode continues until their discount is negligible. 0 skips that.
        epsilon: the probability of a random legal action.
        training_episode: passed to `Env.reset_for_evaluation`.
        compile_loop: wraps the loop for the backend; see `backends.py`.

    Returns:
        The scores over all episodes.
    """
    # With a `gamma` of 1, -abs gives -0.0, and so a horizon of +inf.
    horizon = jnp.ceil(jnp.log(NEGLIGIBLE_DISCOUNT) / -jnp.abs(jnp.log(gamma)))
    can_continue = env.spec.runs_past_limit & (horizon <= MAX_EXTRA_STEPS)
    extra_steps = jnp.where(can_continue, horizon, 0).astype(jnp.int32)
    spec, concurrent_count = env.spec, env.lifecycle.concurrent_episode_count
    if concurrent_count > 1:
        spec = dataclasses.replace(spec, max_parallel_episodes=concurrent_count)

    def reset_episode(stream: Array) -> _EpisodeState:
        false, zero = jnp.bool_(False), jnp.float32(0)
        episode = env.reset_for_evaluation(derive_key(stream, 0), training_episode)
        out_of_space = false if env.spec.checks_space else None
        return _EpisodeState(
            episode=episode,
            terminated=false,
            done=false,
            score=zero,
            state_count=jnp.int32(0),
            predicted_value_sum=zero,
            true_value_sum=zero,
            discount_sum=zero,
            out_of_space=out_of_space,
            info=jnp.zeros(len(env.spec.info_names), jnp.float32) if env.spec.info_names else None,
            policy_state=jax.tree.map(lambda x: x[0], q_function.init_policy_state(1)),
        )

    def is_running(state: _EpisodeState) -> Array:
        is_within_horizon = state.episode.length < state.state_count + extra_steps
        return ~state.terminated & (~state.done | is_within_horizon)

    def step_episode(
        state: _EpisodeState, stream: Array, action: Array, q: Array, policy_state: PolicyState
    ) -> _EpisodeState:
        episode, transition = step_with_epsilon(
            env, epsilon, stream, state.episode, action, is_running(state)
        )
        is_scored = ~state.done
        out_of_space = env.spec.update_out_of_space(state.out_of_space, transition)
        discount_sum = gamma * state.discount_sum + is_scored
        next_state = _EpisodeState(
            episode=episode,
            terminated=transition.terminated,
            done=state.done | transition.done,
            score=jnp.where(is_scored, episode.total_reward, state.score),
            state_count=state.state_count + is_scored,
            predicted_value_sum=state.predicted_value_sum + jnp.where(is_scored, q, 0),
            true_value_sum=state.true_value_sum + discount_sum * transition.reward,
            discount_sum=discount_sum,
            out_of_space=optax.tree.where(is_scored, out_of_space, state.out_of_space),
            info=optax.tree.where(is_scored, transition.info, state.info),
            policy_state=policy_state,
        )
        if transition.life_lost is not None:  # the Q-values exclude the rewards of later lives
            discount_sum = jnp.where(transition.life_lost, 0, discount_sum)
            next_state = next_state._replace(discount_sum=discount_sum)
        return optax.tree.where(is_running(state), next_state, state)

    select_actions = functools.partial(select_policy_actions, q_function, params)

    def step_episodes(
        streams: Array, states: _EpisodeState, _: Array
    ) -> tuple[_EpisodeState, None]:
        inputs = states.episode.obs, states.episode.mask, states.policy_state, states.episode.length
        if concurrent_count == 1:
            outputs = select_actions(*inputs)
        else:  # batches of 1, which round as they do when the episodes run in sequence
            batches = jax.tree.map(lambda x: x[:, None], inputs)
            outputs = jax.tree.map(
                lambda x: x[:, 0], jax.lax.map(lambda x: select_actions(*x), batches)
            )
        return jax.vmap(step_episode)(states, streams, *outputs), None

    @compile_loop
    def play_chunk(streams: Array) -> _EpisodeState:
        reset_streams, step_streams = streams
        step = functools.partial(step_episodes, step_streams)
        step_indices = jnp.arange(STEPS_BETWEEN_CHECKS)
        return jax.lax.while_loop(
            lambda states: is_running(states).any(),
            lambda states: scan_steps(step, states, step_indices, env.spec.has_short_step)[0],
            jax.vmap(reset_episode)(reset_streams),
        )._replace(episode=None, policy_state=PolicyState())

    chunks = make_episode_streams(spec, key, episode_count)
    final = play_chunk(chunks[0]) if len(chunks) == 1 else jax.lax.map(play_chunk, chunks)
    if concurrent_count > 1:  # a sum's order depends on its shape
        final = jax.lax.optimization_barrier(
            jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), final)
        )
    state_count = final.state_count.sum(dtype=jnp.float32)
    done_count = final.done.sum(dtype=jnp.float32)
    info_columns = () if final.info is None else jnp.unstack(final.info, axis=-1)
    has_true_value = can_continue | final.terminated.all()
    return GreedyScores(
        # Not `mean`: XLA multiplies by a constant's reciprocal, which can turn 500 into 499.99997.
        mean_return=final.score.sum() / done_count,
        predicted_value=final.predicted_value_sum.sum() / state_count,
        true_value=jnp.where(has_true_value, final.true_value_sum.sum() / state_count, jnp.nan),
        out_of_space=jnp.any(False if final.out_of_space is None else final.out_of_space),
        mean_info=tuple(infos.sum() / done_count for infos in info_columns),
    )


def select_policy_actions(
    q_function: QFunction,
    params: Params,
    obs: Any,
    mask: Array | None,
    policy_state: PolicyState,
    length: Array,
) -> tuple[Array, Array, PolicyState]:
    """Return the greedy actions of a batch of episodes, their Q-values, and the next state.

    `obs`, `mask` and `length` are the episodes' fields. The other arguments are as for
    `QFunction.observe`.
    """
    q_inputs, policy_state = q_function.observe(params, policy_state, obs, length == 0)
    q = q_function.compute_q(params, q_inputs).T
    actions = select_greedy_action(q, mask)
    return actions, gather_action_values(q, actions), policy_state


def step_with_epsilon(
    env: Env, epsilon: float, stream: Array, episode: Episode, action: Array, is_active: Array
) -> tuple[Episode, Transition]:
    """Take one step of an evaluation episode, and return the result of `Env.step`.

    Args:
        env: the environment.
        epsilon: the static probability that a random legal action replaces `action`.
        stream: the episode's stream for its steps, from `make_episode_streams`.
        episode: the state before the step.
        action: the policy's action index.
        is_active: as for `Env.step`.
    """
    if epsilon:
        # The complement of `stream` is a second stream, independent of the environment's.
        key = derive_key(~stream, episode.length)
        explore_sample, action_sample = jax.random.uniform(key, (2,), jnp.float32)
        if episode.mask is None:
            random_action = (action_sample * env.spec.num_actions).astype(jnp.int32)
        else:
            random_action = select_legal_actions(action_sample[None], episode.mask[None])[0]
        action = jnp.where(explore_sample < epsilon, random_action, action)
    return env.step(derive_key(stream, episode.length), episode, action, is_active)


def make_episode_streams(spec: EnvSpec, key: Array, episode_count: int) -> Array:
    """Return the random streams of an evaluation, in chunks of episodes that run in parallel.

    Args:
        spec: limits the number of episodes in a chunk.
        key: determines the streams.
        episode_count: the number of episodes in all chunks.

    Returns:
        A uint32 array of shape (chunks, 2, episodes in a chunk, 2). On the second axis, index 0
        is the stream for the reset, and index 1 the stream for the steps.
    """
    max_width = int(min(episode_count, spec.max_parallel_episodes))
    width = next(width for width in range(max_width, 0, -1) if episode_count % width == 0)
    streams = jax.random.bits(key, (2, episode_count, 2), jnp.uint32)
    return streams.reshape(2, -1, width, 2).swapaxes(0, 1)
