"""The `Env` whose reset and step are host callbacks to an `InstancePool`."""

import dataclasses
import functools
from typing import Any, cast, override

import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct

from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec, Episode, Lifecycle, Transition
from purejaxdqn.envs.gymnasium.callback import call_host
from purejaxdqn.envs.gymnasium.instance import InstanceConfig
from purejaxdqn.envs.gymnasium.lifecycle import EnvTraits, HostLifecycle
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.gymnasium.pool import NO_ACTION, NO_OWNER, TRAINING, InstancePool
from purejaxdqn.envs.gymnasium.state import HostState, OutputLayout, derive_seed


@dataclasses.dataclass(frozen=True, eq=False)
class GymnasiumEnv(Adapter):
    """A Gymnasium environment. A training instance resets itself at the end of an episode.

    Attributes:
        factory: constructs the instances.
        config: the settings of every instance, except for `info_names`.
        traits: the results of the environment's validation.
    """

    factory: InstanceFactory
    config: InstanceConfig
    traits: EnvTraits

    @property
    def pool(self) -> InstancePool:
        """The instances."""
        return cast(HostLifecycle, self.lifecycle).pool

    @property
    @override
    def unwrapped(self) -> InstancePool:
        return self.pool

    @override
    def make_spec(self) -> EnvSpec:
        config = self.config
        return EnvSpec(
            observations=config.observations,
            actions=config.actions,
            time_limit=config.time_limit,
            trace_step=self.trace_step,
            runs_past_limit=False,
            checks_space=config.observations.has_categories,
            is_on_host=True,
            steps_in_python=True,
            step_seconds=self.traits.step_seconds,
            max_parallel_episodes=self.traits.max_parallel_episodes,
        )

    @override
    def make_lifecycle(self) -> Lifecycle:
        pool = InstancePool(self.factory, self.config._replace(info_names=self.info_names))
        return HostLifecycle(pool, self._layout, self.traits)

    @override
    def get_mask(self, obs: Any, env_state: HostState) -> Array | None:
        return env_state.mask

    @override
    def reset_raw(self, key: Array, owner: Array | int = TRAINING) -> tuple[Any, HostState]:
        shapes = [ShapeDtypeStruct((), jnp.int32), *self._layout.shapes]
        handle, *arrays = call_host(self.pool.reset, shapes, derive_seed(key), owner)
        obs, mask = self._layout.unflatten(arrays)
        return obs, HostState(handle, mask)

    @override
    def step_raw(
        self, key: Array, env_state: HostState, action: Array, is_active: Array | bool
    ) -> RawStep:
        action = jnp.where(is_active, action, NO_ACTION)
        return self._call_step(env_state.handle, action, derive_seed(key))

    def _call_step(self, *row: Array) -> RawStep:
        """Call `InstancePool.step` with one `row` of arguments."""
        return self._unpack_step(call_host(self.pool.step, self._layout.step_shapes, *row))

    def _unpack_step(self, outputs: list[Array]) -> RawStep:
        status, reward, *pairs = outputs
        handle, terminated, truncated = status[0], status[1] != 0, status[2] != 0
        after_step = self._layout.unflatten([pair[0] for pair in pairs])
        after_reset = self._layout.unflatten([pair[1] for pair in pairs])
        obs, mask = optax.tree.where(terminated | truncated, after_reset, after_step)
        info = {}
        if self.info_names:
            reward, values = reward[0], jnp.where(terminated | truncated, reward[1:], 0)
            info = dict(zip(self.info_names, values, strict=True))
        final_obs, final_mask = after_step
        next_state = HostState(handle, mask)
        return RawStep(obs, next_state, reward, terminated, truncated, final_obs, final_mask, info)

    @override
    def precompute_reset(self, key: Array) -> None:
        return None

    @override
    def auto_reset(
        self, episode: Episode, next_episode: Episode, transition: Transition, reset_episode: Any
    ) -> Episode:
        return next_episode._replace(total_reward=jnp.float32(0), length=jnp.int32(0))

    @override
    def reset_for_evaluation(self, key: Array, training_episode: Episode | None) -> Episode:
        owner = NO_OWNER if training_episode is None else training_episode.env_state.handle
        return self.make_episode(*self.reset_raw(key, owner))

    @functools.cached_property
    def _layout(self) -> OutputLayout:
        mask_size = None if self.config.mask_source is None else self.spec.num_actions
        return OutputLayout(self.spec.observations, mask_size, len(self.info_names))
