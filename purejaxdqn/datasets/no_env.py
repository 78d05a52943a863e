"""`NoEnv`: the spaces of a run that has no environment."""

import dataclasses
from typing import Any, override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.datasets.spaces import Spaces
from purejaxdqn.envs.adapter import Adapter, RawStep
from purejaxdqn.envs.base import EnvSpec, Episode, Transition
from purejaxdqn.envs.spec import StepTrace
from purejaxdqn.errors import MAX_COUNT, InputError


@dataclasses.dataclass(frozen=True, eq=False)
class NoEnv(Adapter):
    """An `Env` whose `spec` has `spaces`. It can be reset, but playing raises `InputError`."""

    spaces: Spaces

    @property
    @override
    def unwrapped(self) -> None:
        return None

    @override
    def make_spec(self) -> EnvSpec:
        return EnvSpec(
            observations=self.spaces.observations,
            actions=self.spaces.actions,
            time_limit=MAX_COUNT,
            trace_step=self.trace_step,
        )

    @override
    def trace_step(self) -> StepTrace:
        def make_transition() -> Transition:
            obs, _, reward, action, mask = self.reset(jax.random.key(0))
            flag = jnp.bool_(False)
            return Transition(obs, action, reward, obs, flag, flag, mask, mask)

        return StepTrace(jax.eval_shape(make_transition), equation_count=0)

    @override
    def get_mask(self, obs: Any, env_state: Any) -> Array | None:
        return jnp.ones(self.spec.num_actions, jnp.bool_) if self.spaces.has_masks else None

    @override
    def reset_raw(self, key: Array) -> tuple[Any, Any]:
        leaf_specs = self.spaces.observations.leaf_specs
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), leaf_specs), ()

    @override
    def step_raw(
        self, key: Array, env_state: Any, action: Array, is_active: Array | bool
    ) -> RawStep:
        raise _make_no_env_error()

    @override
    def reset_for_evaluation(self, key: Array, training_episode: Episode | None) -> Episode:
        raise _make_no_env_error()


def _make_no_env_error() -> InputError:
    return InputError(
        "this run was trained on a dataset without `env`, so it has no environment to play in; "
        "to score it, call evaluate with `eval_env`"
    )
