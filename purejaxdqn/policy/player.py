"""Playing episodes step by step from Python, for a policy or renderer that cannot be compiled."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from purejaxdqn.algorithms.evaluation import make_episode_streams, step_with_epsilon
from purejaxdqn.algorithms.random_streams import derive_key, make_agent_key, make_streams
from purejaxdqn.envs.base import Env, Episode

# From a batch of observations, and of masks or None, to action indices.
SelectActions = Callable[[Any, Any], Any]


def make_held_out_key(base_seed: int, seed: int) -> Array:
    """Return the key of the evaluation episodes of agent `seed`, after its training."""
    # Training reads this stream at each step that it evaluates. Step 0 scores only initial weights.
    return derive_key(make_streams(make_agent_key(base_seed, seed)).evaluation, 0)


class Player:
    """Plays the same episodes of `env` as `evaluate_greedy` does, for one key and `epsilon`."""

    def __init__(self, env: Env, epsilon: float = 0.0) -> None:
        def reset(stream: Array) -> Episode:
            return env.reset_for_evaluation(derive_key(stream, 0), None)

        def step(stream: Array, episode: Episode, action: Array, is_running: Array) -> Any:
            next_episode, transition = step_with_epsilon(
                env, epsilon, stream, episode, action, is_running
            )
            return optax.tree.where(
                is_running, next_episode, episode
            ), is_running & ~transition.done

        self._env, self._epsilon = env, epsilon
        self._reset, self._step = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))

    def play_episodes(
        self,
        select_actions: SelectActions,
        key: Array,
        episode_count: int,
        reset_policy: Callable[[], Any] | None = None,
    ) -> np.ndarray:
        """Play `episode_count` episodes with `select_actions`, and return the return of each.

        With `reset_policy`, the episodes run in sequence, and it is called before each.
        """
        spec = self._env.spec
        if reset_policy is None:
            return self._play_chunks(select_actions, make_episode_streams(spec, key, episode_count))
        spec, returns = dataclasses.replace(spec, max_parallel_episodes=1), []
        for streams in make_episode_streams(spec, key, episode_count):
            reset_policy()
            returns.append(self._play_chunks(select_actions, streams[None]))
        return np.concatenate(returns)

    def iterate_steps(
        self, select_actions: SelectActions, streams: Array
    ) -> Iterator[tuple[Episode, bool]]:
        """Play one chunk of `make_episode_streams`.

        Yields:
            The batch of episodes and False before each step, and finally the batch and True.
        """
        reset_streams, step_streams = streams
        episodes, is_running = self._reset(reset_streams), np.ones(len(reset_streams), bool)
        while is_running.any():
            yield episodes, False
            inputs = jax.tree.map(np.asarray, (episodes.obs, episodes.mask))
            obs, masks = jax.tree.map(operator.itemgetter(is_running), inputs)
            actions = np.zeros(len(is_running), np.int32)
            actions[is_running] = select_actions(obs, masks)
            episodes, is_running_on_device = self._step(step_streams, episodes, actions, is_running)
            is_running = np.asarray(is_running_on_device)
        yield episodes, True

    def _play_chunks(self, select_actions: SelectActions, chunks: Array) -> np.ndarray:
        spec = self._env.spec
        if spec.is_on_host and spec.max_parallel_episodes == 1 and not self._epsilon:
            # With no batch of episodes, calling compiled code at each step would dominate the time.
            reset_keys = jax.vmap(derive_key, (0, None))(chunks[:, 0, 0], 0)
            return np.asarray(self._env.lifecycle.play_episodes(select_actions, reset_keys))
        returns = []
        for streams in chunks:
            for episodes, is_done in self.iterate_steps(select_actions, streams):
                if is_done:
                    returns.append(episodes.total_reward)
        return np.concatenate(returns)
