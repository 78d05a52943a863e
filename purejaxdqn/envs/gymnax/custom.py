"""The adapters for custom gymnax environments, including wrappers and the API before 1.1."""

import dataclasses
from typing import Any, override

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.envs.actions import check_no_ignored_mask
from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec, Episode, Lifecycle, Transition
from purejaxdqn.envs.gymnax.dynamics import Dynamics
from purejaxdqn.envs.gymnax.step_counter import get_step_counter, replace_step_counter
from purejaxdqn.envs.gymnax.time_limit import TimeLimitProbe
from purejaxdqn.envs.gymnax.trials import is_different
from purejaxdqn.envs.validation import report_invalid_component


@dataclasses.dataclass(frozen=True, eq=False)
class CustomEnv(Adapter):
    """A custom environment that does not reset itself."""

    dynamics: Dynamics
    probe: TimeLimitProbe

    @property
    @override
    def unwrapped(self) -> Any:
        return self.dynamics.env

    @override
    def make_spec(self) -> EnvSpec:
        return EnvSpec(
            observations=self.dynamics.observations,
            actions=self.dynamics.actions,
            time_limit=self.dynamics.declared_time_limit,
            trace_step=self.trace_step,
            runs_past_limit=not self.probe.limit_terminates,
            checks_space=self.dynamics.observations.has_categories,
            has_unchecked_values=True,
        )

    @override
    def make_lifecycle(self) -> Lifecycle:
        return _CustomLifecycle(self.spec)

    @override
    def get_mask(self, obs: Any, env_state: Any) -> Array | None:
        return self.dynamics.get_mask(obs, env_state)

    @override
    def reset_raw(self, key: Array) -> tuple[Any, Any]:
        return self.dynamics.reset(key)

    @override
    def step_raw(
        self, key: Array, env_state: Any, action: Array, is_active: Array | bool
    ) -> RawStep:
        step = self.dynamics.step(key, env_state, action, self.dynamics.params)
        if not self.probe.limit_terminates:
            return step
        unlimited_step = self.probe.step_without_limit(key, env_state, action)
        is_at_limit = step.terminated & ~unlimited_step.terminated
        truncated = is_at_limit & (not self.probe.is_limit_observable)
        return step._replace(
            final_obs=optax.tree.where(is_at_limit, unlimited_step.final_obs, step.final_obs),
            terminated=step.terminated & ~truncated,
            truncated=step.truncated | truncated,
        )


class AutoResetEnv(CustomEnv):
    """A custom environment whose `step` resets it, and preserves the state of its wrappers."""

    @override
    def make_spec(self) -> EnvSpec:
        spec = super().make_spec()
        # Do not truncate before the environment does, or it would never reset itself.
        time_limit = max(spec.time_limit, self.probe.horizon)
        return dataclasses.replace(spec, time_limit=time_limit, runs_past_limit=False)

    @override
    def auto_reset(
        self, episode: Episode, next_episode: Episode, transition: Transition, reset_episode: Any
    ) -> Episode:
        # A wrapper can end an episode without resetting the environment inside it.
        counter = get_step_counter(next_episode.env_state)
        if counter is None:
            has_reset = is_different(next_episode.obs, transition.next_obs)
        else:
            has_reset = counter <= get_step_counter(episode.env_state)
        continued_episode = reset_episode._replace(
            obs=next_episode.obs, env_state=next_episode.env_state, mask=next_episode.mask
        )
        return optax.tree.where(has_reset, continued_episode, reset_episode)

    @override
    def reset_for_evaluation(self, key: Array, training_episode: Episode | None) -> Episode:
        if training_episode is None:
            return self.reset(key)
        reset_key, step_key = jax.random.split(key)
        reset_episode = self.reset(reset_key)
        # Skip to the last step, so that `step` resets the environment but not its wrappers.
        last_state = replace_step_counter(training_episode.env_state, self.probe.horizon - 1)
        episode = training_episode._replace(env_state=last_state)
        next_episode, transition = self.step(step_key, episode, jnp.int32(0))
        new_episode = self.auto_reset(episode, next_episode, transition, reset_episode)
        return optax.tree.where(transition.done, new_episode, reset_episode)


class _CustomLifecycle(Lifecycle):
    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self._spec = spec

    @override
    def check_for_training(self) -> None:
        if not self._spec.has_masks:
            with report_invalid_component("env"):
                check_no_ignored_mask({"obs": self._spec.transition_shapes.obs}, self._spec.actions)
