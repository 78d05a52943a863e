"""`Env`: the interface through which other packages use an environment."""

from typing import Any, Protocol

from jax import Array

from purejaxdqn.envs.episodes import Episode, Transition
from purejaxdqn.envs.lifecycle import Lifecycle
from purejaxdqn.envs.spec import EnvSpec

__all__ = ["Env", "EnvSpec", "Episode", "Lifecycle", "Transition"]


class Env(Protocol):
    """An environment with fixed parameters.

    The methods handle one episode, and work under `jit` and `vmap`. `factory.make_env` builds an
    `Env`, and `adapter.Adapter` is the base class of the implementations.
    """

    @property
    def spec(self) -> EnvSpec:
        """The static description: spaces, shapes and flags."""

    @property
    def lifecycle(self) -> Lifecycle:
        """The operations on state outside `Episode`, such as a live Gymnasium instance."""

    @property
    def unwrapped(self) -> Any:
        """The adapted object, such as a gymnax environment or a pool of Gymnasium instances."""

    def reset(self, key: Array) -> Episode:
        """Return a new training episode, sampled with `key`."""

    def step(
        self, key: Array, episode: Episode, action: Array, is_active: Array | bool = True
    ) -> tuple[Episode, Transition]:
        """Take one step.

        Args:
            key: the source of the step's randomness.
            episode: the state before the step.
            action: a scalar index, from 0 to `spec.num_actions - 1`.
            is_active: if false, the step has no side effect, and the caller must discard the
                result.

        Returns:
            The state after the step, and the transition. If `transition.done`, training continues
            with the result of `auto_reset`.
        """

    def precompute_reset(self, key: Array) -> Any:
        """Return the `reset_episode` for `auto_reset`: a pytree, such as an episode, from `key`.

        Training computes one for every step, in a batch outside its sequential loop.
        """

    def auto_reset(
        self,
        episode: Episode,
        next_episode: Episode,
        transition: Transition,
        reset_episode: Any,
    ) -> Episode:
        """Return the training episode that follows a step for which `transition.done` is true.

        Args:
            episode: the state before the step.
            next_episode: the state that `step` returned.
            transition: the transition that `step` returned.
            reset_episode: a result of `precompute_reset`.
        """

    def reset_for_evaluation(self, key: Array, training_episode: Episode | None) -> Episode:
        """Return a new evaluation episode, sampled with `key`.

        It inherits the state that persists across episodes, such as a wrapper's statistics, from
        `training_episode` unless that is None.
        """
