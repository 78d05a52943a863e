"""`Adapter`: the base class that implements `Env` on top of a library's reset and step."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, subjaxprs

from purejaxdqn.envs.base import Env, EnvSpec, Episode, Lifecycle, Transition
from purejaxdqn.envs.info import stack_info_values
from purejaxdqn.envs.prng_keys import unwrap_keys, wrap_keys
from purejaxdqn.envs.spec import StepTrace


class RawStep(NamedTuple):
    """The result of a library's step, before any conversion."""

    obs: Any  # the next episode's first observation, if the environment has reset itself
    env_state: Any
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Any  # the result of the action, before any reset
    final_mask: Array | None = None  # the legal actions at `final_obs`, if `get_mask` cannot tell
    info: Mapping[str, Any] = {}  # must have the keys in `Adapter.info_names`
    life_lost: Array | None = None  # as in `Transition`

    @property
    def done(self) -> Array:
        """Whether the step ended the episode, by termination or truncation."""
        return self.terminated | self.truncated


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter(Env):
    """Converts dtypes, accumulates returns, and enforces the time limit, for any library.

    A subclass defines `unwrapped`, `make_spec`, `reset_raw` and `step_raw`, and `get_mask` if an
    action can be illegal. `gymnax.adapter.GymnaxEnv` is the shortest example. The library's state
    may hold typed PRNG keys: `Episode.env_state` holds their data instead.

    Attributes:
        merges_frames: whether to encode a 4-D stack of frames as one image.
        info_names: the keys of `RawStep.info` that become `Transition.info`.
    """

    merges_frames: bool = dataclasses.field(default=True, kw_only=True)
    info_names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    @abc.abstractmethod
    def make_spec(self) -> EnvSpec:
        """Return the spec, with `trace_step=self.trace_step` and unmerged stacks of frames."""

    @abc.abstractmethod
    def reset_raw(self, key: Array) -> tuple[Any, Any]:
        """Return the library's first observation and state of an episode, sampled with `key`."""

    @abc.abstractmethod
    def step_raw(
        self, key: Array, env_state: Any, action: Array, is_active: Array | bool
    ) -> RawStep:
        """Step the library's `env_state`. The other arguments are those of `Env.step`."""

    def get_mask(self, obs: Any, env_state: Any) -> Array | None:
        """Return the legal actions as bool[num_actions], or None if all always are.

        `obs` and `env_state` are results of `reset_raw` or `step_raw`.
        """
        return None

    def make_lifecycle(self) -> Lifecycle:
        """Return the lifecycle, by default that of a compiled environment."""
        return Lifecycle()

    def make_episode(self, obs: Any, env_state: Any) -> Episode:
        """Return the episode that starts with the `obs` and `env_state` from `reset_raw`."""
        return Episode(
            obs=self.spec.observations.to_stored(obs),
            mask=self.get_mask(obs, env_state),
            env_state=unwrap_keys(env_state),
            total_reward=jnp.float32(0),
            length=jnp.int32(0),
        )

    def trace_step(self) -> StepTrace:
        """Trace `step` on abstract values, and return the shapes and the size of its jaxpr."""
        key = jax.eval_shape(jax.random.key, 0)
        episode = jax.eval_shape(self.reset, key)
        action = jax.ShapeDtypeStruct((), jnp.int32)
        traced, (_, transition) = jax.make_jaxpr(self.step, return_shape=True)(key, episode, action)
        return StepTrace(transition, _count_equations(traced.jaxpr))

    @functools.cached_property
    @override
    def spec(self) -> EnvSpec:
        spec = dataclasses.replace(self.make_spec(), info_names=self.info_names)
        if not self.merges_frames:
            return dataclasses.replace(spec, merges_frames=False)
        return dataclasses.replace(spec, observations=spec.observations.merge_frame_stacks())

    @functools.cached_property
    @override
    def lifecycle(self) -> Lifecycle:
        return self.make_lifecycle()

    @override
    def reset(self, key: Array) -> Episode:
        return self.make_episode(*self.reset_raw(key))

    @override
    def step(
        self, key: Array, episode: Episode, action: Array, is_active: Array | bool = True
    ) -> tuple[Episode, Transition]:
        raw = self.step_raw(key, wrap_keys(episode.env_state), action, is_active)
        obs = self.spec.observations.to_stored(raw.obs)
        final_obs = self.spec.observations.to_stored(raw.final_obs)
        reward, terminated = jnp.float32(raw.reward), jnp.bool_(raw.terminated)
        mask, final_mask = self.get_mask(raw.obs, raw.env_state), raw.final_mask
        if mask is not None:
            if final_mask is None:
                final_mask = self.get_mask(raw.final_obs, raw.env_state)
            terminated |= ~jnp.asarray(final_mask).any()  # a state with no legal action is terminal
        length = episode.length + 1
        # The limit is enforced here too, in case the environment does not enforce it.
        truncated = (jnp.bool_(raw.truncated) | (length >= self.spec.time_limit)) & ~terminated
        env_state = unwrap_keys(raw.env_state)
        next_episode = Episode(obs, env_state, episode.total_reward + reward, length, mask)
        return next_episode, Transition(
            obs=episode.obs,
            action=action,
            reward=reward,
            next_obs=final_obs,
            terminated=terminated,
            truncated=truncated,
            mask=episode.mask,
            next_mask=final_mask,
            info=stack_info_values(raw.info, self.info_names) if self.info_names else None,
            life_lost=raw.life_lost,
        )

    @override
    def precompute_reset(self, key: Array) -> Any:
        return self.reset(key)

    @override
    def auto_reset(
        self, episode: Episode, next_episode: Episode, transition: Transition, reset_episode: Any
    ) -> Episode:
        return reset_episode

    @override
    def reset_for_evaluation(self, key: Array, training_episode: Episode | None) -> Episode:
        return self.reset(key)


def _count_equations(jaxpr: Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_equations, subjaxprs(jaxpr)))
