"""Distinguish truncation from termination in an environment with a single `done` flag.

Environments written for gymnax before 1.1 set `done` in both cases. To tell them apart, the step
is repeated without the time limit: only a termination remains.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.gymnax.dynamics import Dynamics
from purejaxdqn.envs.gymnax.step_counter import get_step_counter, replace_step_counter
from purejaxdqn.envs.gymnax.trials import is_different, run_trials
from purejaxdqn.envs.prng_keys import unwrap_keys
from purejaxdqn.envs.validation import has_same_shapes

MAX_COUNTER_VALUES = 1_000  # that a trial tests


@dataclasses.dataclass(frozen=True, eq=False)
class TimeLimitProbe:
    """Tests how the time limit of `dynamics` behaves. Each property compiles its trials once."""

    dynamics: Dynamics

    @functools.cached_property
    def limit_terminates(self) -> bool:
        """Whether the environment reports its time limit as a termination."""
        return self.is_set_by_limit(lambda step: step.terminated)

    @functools.cached_property
    def horizon(self) -> int:
        """The step at which the counter alone ends an episode. It may not be the declared limit."""
        params, limit = self.dynamics.params, self.dynamics.declared_time_limit
        near_limit = np.arange(max(limit - 2, 0), limit + 1)
        counter_values = np.union1d(range(min(limit, MAX_COUNTER_VALUES)), near_limit)

        def compute_increments(key: Array) -> list[Array]:
            """Return the change of each leaf of the state in an episode's first step."""
            next_state = self._take_random_step(key, 0, params).env_state
            _, state = self.dynamics.reset(key)
            new_leaves, leaves = map(jax.tree.leaves, unwrap_keys((next_state, state)))
            return [jnp.float32(a) - b for a, b in zip(new_leaves, leaves, strict=True)]

        def run_trial(key: Array) -> tuple[Array, list[Array]]:
            first, second = map(compute_increments, jax.random.split(key))
            continues = jax.lax.map(
                lambda counter: ~self._take_random_step(key, counter, params).done, counter_values
            )
            # A counter changes by the same non-zero amount in both episodes.
            is_not_counter = [
                jnp.any((a != b) | (a == 0)) for a, b in zip(first, second, strict=True)
            ]
            return continues, is_not_counter

        result = run_trials(run_trial)
        continues, is_not_counter = result.is_ever_true
        if not result.is_exact or not continues[0] or continues.all():
            return limit
        last_step = int(counter_values[continues.argmin()]) + 1
        if last_step < limit - 1 and self._is_other_counter_observed(is_not_counter):
            return limit  # the agent can predict that earlier end, so it is a termination
        return last_step

    @functools.cached_property
    def is_limit_observable(self) -> bool:
        """Whether the observation before the last step differs from all earlier ones.

        The time limit is then part of the problem, and is a termination (Pardo et al., 2018).
        """

        def is_ambiguous(key: Array) -> Array:
            def is_last_obs(counter: Any, params: Any = None) -> Array:
                last_obs = self._take_random_step(key, self.horizon - 2, params=None).final_obs
                obs = self._take_random_step(key, counter, params).final_obs
                return ~is_different(obs, last_obs)

            _, state = self.dynamics.reset(key)
            if get_step_counter(state) is None:
                return is_last_obs(0, self.dynamics.params)
            value_count = np.clip(self.horizon - 2, 1, MAX_COUNTER_VALUES)
            return jax.lax.map(is_last_obs, self.horizon - 3 - np.arange(value_count)).any()

        return not run_trials(is_ambiguous).is_ever_true

    def is_set_by_limit(self, get_flag: Callable[[RawStep], Array]) -> bool:
        """Return whether `get_flag(step)` is true at the time limit, and false without a limit.

        The result is also True if traced parameters make the trials inexact, because repeating a
        step without the limit is never wrong, only slower.
        """

        def run_trial(key: Array) -> Array:
            at_last_step = self._take_random_step(key, self.horizon - 1, self.dynamics.params)
            # A limit of 0 also ends an episode whose step counter is not recognised.
            with_zero_limit = self._take_random_step(key, 0, self._replace_limit(0))
            without_limit = self._take_random_step(key, self.horizon - 1, params=None)
            return (get_flag(at_last_step) | get_flag(with_zero_limit)) & ~get_flag(without_limit)

        result = run_trials(run_trial)
        return bool(result.is_ever_true) or not result.is_exact

    def step_without_limit(self, key: Array, env_state: Any, action: Array) -> RawStep:
        """Return `dynamics.step(key, env_state, action, ...)` as if there were no time limit."""
        counter = get_step_counter(env_state)
        if counter is not None:  # the limit may be hard-coded, so also rewind the counter
            env_state = replace_step_counter(env_state, jnp.minimum(counter, self.horizon - 2))
        params = self._replace_limit(2 * self.dynamics.declared_time_limit + 2)
        return self.dynamics.step(key, env_state, action, params)

    def _is_other_counter_observed(self, is_not_counter: list[Any]) -> bool:
        """Return whether the observation depends on a leaf that advances with the step counter."""
        dynamics = self.dynamics

        def run_trial(key: Array) -> Array:
            _, state = dynamics.reset(key)
            leaves, structure = jax.tree.flatten(state)
            leaves = [
                leaf if is_not_counter[index] else leaf + 1 for index, leaf in enumerate(leaves)
            ]
            advanced_state = jax.tree.unflatten(structure, leaves)
            advanced_state = replace_step_counter(advanced_state, get_step_counter(state))
            step = dynamics.step(key, state, jnp.int32(0), dynamics.params)
            advanced_step = dynamics.step(key, advanced_state, jnp.int32(0), dynamics.params)
            return is_different(step.final_obs, advanced_step.final_obs)

        return bool(run_trials(run_trial).is_ever_true)

    def _take_random_step(self, key: Array, counter: Any, params: Any) -> RawStep:
        """Reset, set the step counter to `counter`, and step. `params=None` removes the limit."""
        _, state = self.dynamics.reset(key)
        state = replace_step_counter(state, counter)
        step_key = jax.random.fold_in(key, 0)
        action = self.dynamics.actions.sample_index(jax.random.fold_in(key, 1))
        if params is None:
            return self.step_without_limit(step_key, state, action)
        return self.dynamics.step(step_key, state, action, params)

    def _replace_limit(self, time_limit: int) -> Any:
        """Return the parameters with `time_limit`, or unchanged if that changes a step's shapes."""
        dynamics, key = self.dynamics, jax.random.key(0)

        def get_step_shapes(params: Any) -> RawStep:
            _, state = jax.eval_shape(dynamics.reset, key)
            step = functools.partial(dynamics.step, params=params)
            # `info` may hold values that are not arrays.
            return jax.eval_shape(lambda *inputs: step(*inputs)._replace(info={}), key, state, 0)

        params = dynamics.params
        try:
            new_params = copy.replace(params, max_steps_in_episode=time_limit)
            new_shapes, shapes = get_step_shapes(new_params), get_step_shapes(params)
        except TypeError, ValueError:
            return params
        return new_params if has_same_shapes(new_shapes, shapes) else params
