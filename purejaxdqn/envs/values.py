"""Checks of the values that a compiled environment returned. Compiled code cannot raise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from purejaxdqn.envs.base import Env, EnvSpec, Episode, Transition
from purejaxdqn.envs.observations import Path, format_element, format_path, get_leaf
from purejaxdqn.errors import EnvError, InputError

MAX_RANDOM_STEPS = 20_000
MAX_RANDOM_ELEMENTS = 10**7  # in the observations of all those steps


class _NonFiniteValue(NamedTuple):
    row: int
    name: str  # such as "reward" or "obs.prices[3]"
    value: Any


def play_randomly[Output](
    env: Env, reset_key: Array, step_keys: Array, record: Callable[[Episode, Transition], Output]
) -> Output:
    """Take uniformly random legal actions, and reset `env` whenever an episode ends.

    Args:
        env: a compiled environment.
        reset_key: determines the first episode.
        step_keys: one key for each step.
        record: receives the state before a step, and the step's transition.

    Returns:
        The results of `record`, with a leading axis of steps.
    """

    def take_step(episode: Episode, key: Array) -> tuple[Episode, Output]:
        action_key, step_key, next_reset_key = jax.random.split(key, 3)
        action = env.spec.actions.sample_index(action_key, episode.mask)
        next_episode, transition = env.step(step_key, episode, action)
        next_episode = optax.tree.where(transition.done, env.reset(next_reset_key), next_episode)
        return next_episode, record(episode, transition)

    return jax.lax.scan(take_step, env.reset(reset_key), step_keys)[1]


def check_random_play(env: Env) -> None:
    """Raise `EnvError` if `env` returns a non-finite reward or observation to a random policy."""
    obs_size = sum(leaf.size for leaf in jax.tree.leaves(env.spec.transition_shapes.obs))
    step_count = min(MAX_RANDOM_STEPS, MAX_RANDOM_ELEMENTS // obs_size + 1)
    keys = jax.random.split(jax.random.key(0), step_count)
    steps, transitions = play_randomly(
        env, keys[0], keys, record=lambda episode, transition: (episode.length, transition)
    )
    check_transitions(env.spec, transitions, lambda row: f"at step {steps[row] + 1} of an episode")


def check_transitions(spec: EnvSpec, batch: Transition, describe_row: Callable[[int], str]) -> None:
    """Check that the rewards and observations of `batch` are finite.

    Args:
        spec: describes the observations.
        batch: transitions with a leading axis of rows, in order of time.
        describe_row: returns the time of a row for the message, such as "at training step 30".

    Raises:
        EnvError: for the earliest non-finite value. Terminal observations are unused, and ignored.
    """
    candidates = [_find_non_finite(np.asarray(batch.reward), path=None)]
    for path in spec.observations.by_path:
        next_obs = np.array(get_leaf(batch.next_obs, path))
        next_obs[np.asarray(batch.terminated)] = 0
        candidates.append(_find_non_finite(np.asarray(get_leaf(batch.obs, path)), path))
        candidates.append(_find_non_finite(next_obs, path))
    if non_finite := [candidate for candidate in candidates if candidate is not None]:
        first = min(non_finite, key=lambda candidate: candidate.row)
        raise EnvError(
            f"the environment returned {first.name} = {first.value} {describe_row(first.row)}: "
            "it must be finite in float32"
        )


def check_finite_return(mean_return: Any, predicted_value: Any = 0.0, when: str = "") -> float:
    """Return an evaluation's `mean_return` as a float.

    Args:
        mean_return: a scalar.
        predicted_value: the mean Q-value of finite weights over the evaluation's observations.
        when: the text that follows "in an evaluation" in a message, such as " at step 200".

    Raises:
        EnvError: if `mean_return` is not finite, or `predicted_value` is NaN.
    """
    value = float(mean_return)
    if not math.isfinite(value):
        raise EnvError(
            f"the environment's rewards sum to {value} in an evaluation{when}: each reward must "
            "be finite, and so must their sum in float32"
        )
    if math.isnan(predicted_value):
        raise EnvError(
            f"the Q-values are NaN in an evaluation{when}, although the weights are finite: "
            "each observation must be finite"
        )
    return value


def make_out_of_space_error(spec: EnvSpec) -> InputError:
    """Return the error for a categorical observation outside the ranges that `spec` declares."""
    ranges = []
    for path, leaf_spec in spec.observations.by_path.items():
        if leaf_spec.counts is not None:
            prefix = f"{format_path(path)} " if path else ""
            ranges.append(prefix + leaf_spec.format_range())
    return InputError(
        f"invalid env: it returned an observation outside {', '.join(ranges)}, which has no "
        "one-hot encoding; widen its observation_space, or return a float observation"
    )


def _find_non_finite(values: np.ndarray, path: Path | None) -> _NonFiniteValue | None:
    """Return the first non-finite element of an observation's leaf, or of rewards if no `path`."""
    indices = np.argwhere(~np.isfinite(values))
    if not len(indices):
        return None
    row, *index = indices[0]
    name = "reward" if path is None else format_element(path, tuple(index))
    return _NonFiniteValue(int(row), name, values[row, *index])
