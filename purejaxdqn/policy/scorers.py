"""Scorers compute a mean return: compiled for a network, and step by step for a function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.algorithms.evaluation import evaluate_greedy
from purejaxdqn.envs.actions import MASK_KEY
from purejaxdqn.envs.base import Env, EnvSpec
from purejaxdqn.envs.values import check_finite_return, make_out_of_space_error
from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params
from purejaxdqn.policy.loader import Policy, apply_action_mask, copy_without_state
from purejaxdqn.policy.player import Player, SelectActions
from purejaxdqn.policy.state import forbid_state
from purejaxdqn.signatures import get_parameters


def make_greedy_scorer(
    q_function: QFunction, env: Env, episode_count: int, epsilon: float
) -> Callable[[Params, Array], float]:
    """Return a function from parameters and a key to the mean return of `episode_count` episodes.

    `epsilon` is the probability of a random action. The function raises `InputError` for an
    observation outside the space, and `EnvError` for a non-finite return.
    """
    gamma = jnp.float32(0)  # only the return is needed, so play no steps past the time limit
    play = jax.jit(
        lambda params, key: evaluate_greedy(
            q_function, env, params, key, episode_count, gamma, epsilon=epsilon
        )
    )

    def compute_mean_return(params: Params, key: Array) -> float:
        scores = play(params, key)
        if scores.out_of_space:
            raise make_out_of_space_error(env.spec)
        return check_finite_return(scores.mean_return, scores.predicted_value)

    return compute_mean_return


def make_function_scorer(
    function: Any, env: Env, episode_count: int, epsilon: float
) -> Callable[[Array], float]:
    """Return a function from a key to the mean return of `function`, which may be a `Policy`.

    With the probability `epsilon`, a random legal action replaces that of `function`.

    Raises:
        InputError: if a `Policy` has another number of actions than `env`.
    """
    if not isinstance(function, Policy):
        select_actions, reset = batch_function(function, env.spec), get_reset_method(function)
    elif function.model.env.spec.num_actions != env.spec.num_actions:
        raise InputError("the policy was trained with other actions than this environment has")
    elif _should_compile(function, env.spec):
        scorer = make_greedy_scorer(function.model.q_function, env, episode_count, epsilon)
        return functools.partial(scorer, function.params)
    else:
        policy = copy_without_state(function)
        select_actions = functools.partial(_select_greedy_actions, policy)
        reset = policy.reset if policy.is_stateful else None
    player = Player(env, epsilon)
    return lambda key: check_finite_return(
        player.play_episodes(select_actions, key, episode_count, reset).mean()
    )


def get_reset_method(function: Any) -> Callable[[], Any] | None:
    """Return the method that resets a stateful `function`, or None if it has none."""
    reset = getattr(function, "reset", None)
    return reset if callable(reset) else None


def _should_compile(policy: Policy, spec: EnvSpec) -> bool:
    """With no batch of episodes, calling `policy` from Python at each step would dominate."""
    has_same_shapes = spec.transition_shapes == policy.model.env.spec.transition_shapes
    return (spec.max_parallel_episodes == 1 or policy.is_stateful) and has_same_shapes


def _select_greedy_actions(policy: Policy, obs: Any, masks: Any) -> np.ndarray:
    return apply_action_mask(policy.q_values(obs), masks).argmax(axis=1)


def batch_function(function: Any, spec: EnvSpec) -> SelectActions:
    """Adapt `function`, which maps one observation to an action in the environment's own form.

    The result raises `InputError` if `function` has no method `reset` and calls a stateful policy.
    """
    guard = contextlib.nullcontext if get_reset_method(function) else forbid_state
    takes_mask = spec.has_masks and MASK_KEY in get_parameters(function)

    def select_actions(batch: Any, masks: Any) -> np.ndarray:
        leaves = jax.tree.leaves(
            spec.observations.map(lambda leaf, x: x.astype(leaf.env_dtype), batch)
        )
        indices = np.empty(len(leaves[0]), np.int32)
        for row, obs in enumerate(map(spec.observations.from_arrays, zip(*leaves, strict=True))):
            with guard():
                action = function(obs, **{MASK_KEY: masks[row]}) if takes_mask else function(obs)
            indices[row] = spec.actions.to_index(action)
            if masks is not None and not masks[row, indices[row]]:
                raise InputError(
                    f"the function chose {action}, which is illegal at the observation {obs}; "
                    f"give it a parameter {MASK_KEY} to receive the legal actions"
                )
        return indices

    return select_actions
