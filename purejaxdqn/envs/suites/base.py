"""`SuiteEnv`: what the adapters of all suites share."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec, Episode, Transition
from purejaxdqn.envs.prng_keys import wrap_keys
from purejaxdqn.envs.spaces import infer_observation_space
from purejaxdqn.envs.suite_registry import list_suite_layers
from purejaxdqn.envs.validation import ensure

DEFAULT_TIME_LIMIT = 27_000  # as for the built-in MinAtar games, so that every evaluation ends


@dataclasses.dataclass(frozen=True, eq=False)
class SuiteEnv(Adapter):
    """A compiled environment of another suite.

    A subclass defines `get_action_space`, `reset_suite` and `step_suite`.

    Attributes:
        env: the suite's environment.
        params: its parameters, if the suite keeps them in a separate object.
        requested_time_limit: the value of `max_steps_in_episode` in `env_params`, if any.
        time_limit_name: the attribute of `params`, or else of `env`, that is the suite's limit.
    """

    env: Any
    params: Any = None
    requested_time_limit: int | None = None
    time_limit_name: ClassVar[str] = ""

    @abc.abstractmethod
    def get_action_space(self) -> Any:
        """Return a space that `ActionSpace.from_space` accepts."""

    @abc.abstractmethod
    def reset_suite(self, key: Array) -> tuple[Any, Any]:
        """Implement `reset_raw`."""

    @abc.abstractmethod
    def step_suite(self, key: Array, env_state: Any, action: Array) -> RawStep:
        """Implement `step_raw`, without a reset at the end of an episode."""

    def render_frame(self, env_state: Any) -> Any:
        """Return `env_state` as an RGB image of bytes, if `can_render`."""
        raise NotImplementedError

    def render_episode(self, episode: Episode) -> np.ndarray:
        """Return `render_frame` of the current state of `episode`."""
        return np.asarray(self.render_frame(wrap_keys(jax.device_put(episode.env_state))))

    @property
    def can_render(self) -> bool:
        """Whether the subclass defines `render_frame`."""
        return type(self).render_frame is not SuiteEnv.render_frame

    @property
    def suite_time_limit(self) -> int | None:
        """The step at which the suite ends an episode, or None if it has no limit."""
        limit = getattr(
            self.env if self.params is None else self.params, self.time_limit_name, None
        )
        return None if limit is None else int(limit)

    @property
    @override
    def unwrapped(self) -> Any:
        return self.env

    @override
    def make_spec(self) -> EnvSpec:
        with jax.ensure_compile_time_eval():  # a suite's sizes may be JAX arrays
            actions = ActionSpace.from_space(self.get_action_space())
        example, _ = jax.eval_shape(self.reset_raw, jax.random.key(0))
        return EnvSpec(
            observations=infer_observation_space(example, space=None),
            actions=actions,
            time_limit=self.requested_time_limit or self.suite_time_limit or DEFAULT_TIME_LIMIT,
            trace_step=self.trace_step,
            runs_past_limit=False,  # a suite resets or freezes an episode that has ended
            has_unchecked_values=True,
        )

    @override
    def reset_raw(self, key: Array) -> tuple[Any, Any]:
        return self._jitted_reset(key)

    @override
    def step_raw(
        self, key: Array, env_state: Any, action: Array, is_active: Array | bool
    ) -> RawStep:
        return self._jitted_step(key, env_state, action)

    @override
    def precompute_reset(self, key: Array) -> Array:
        """Return only `key`. Generating a level for every step would cost more than the steps."""
        return key

    @override
    def auto_reset(
        self, episode: Episode, next_episode: Episode, transition: Transition, reset_episode: Any
    ) -> Episode:
        # Under `vmap`, a `cond` always runs both branches, but a `while_loop` skips its body unless
        # an episode ended. The key changes in the loop, so that XLA cannot hoist the reset.
        def reset_once(carry: tuple[Array, Array, Episode]) -> tuple[Array, Array, Episode]:
            next_key, reset_key = jax.random.split(carry[1])
            return jnp.bool_(False), next_key, self.reset(reset_key)

        carry = transition.done, reset_episode, next_episode
        return jax.lax.while_loop(lambda carry: carry[0], reset_once, carry)[2]

    # `jit` caches the trace, which takes seconds for a large game.
    @functools.cached_property
    def _jitted_reset(self) -> Callable[..., tuple[Any, Any]]:
        return jax.jit(self.reset_suite)

    @functools.cached_property
    def _jitted_step(self) -> Callable[..., RawStep]:
        return jax.jit(self.step_suite)


def reject_wrappers(env: Any, wrapper_types: tuple[type, ...]) -> None:
    """Raise `AssertionError` if a layer of `env` has one of `wrapper_types`."""
    for layer in list_suite_layers(env):
        ensure(
            not isinstance(layer, wrapper_types),
            f"pass it without {type(layer).__name__}: training resets and batches the environment "
            "itself, and needs each episode's last observation",
        )
