"""The settings that are inputs of the compiled program, and their schedules."""

import collections
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from purejaxdqn.config.settings import SETTINGS, Config

TRACED_SETTINGS = tuple(name for name, field in SETTINGS.items() if field.metadata["traced"])


class Hyper(collections.namedtuple("Hyper", TRACED_SETTINGS)):  # type: ignore[misc]
    """The hyperparameters that can vary under `vmap`, or between calls without recompilation.

    A named tuple of scalar arrays, with one field for each setting that is declared `traced`.
    Its values are not validated.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array: ...

    @staticmethod
    def of(config: Config) -> Hyper:
        """Extract the traced settings of a `Config`.

        Args:
            config: the source of the values.

        Returns:
            A `Hyper` of scalar arrays. Override some of them with `_replace`.
        """
        return Hyper._make(getattr(config, name) for name in TRACED_SETTINGS).as_arrays()

    def as_arrays(self) -> Hyper:
        """Return a copy with each count as an int32 array, and each other value as float32."""
        return Hyper._make(
            jnp.asarray(value, jnp.int32 if SETTINGS[name].type is int else jnp.float32)
            for name, value in self._asdict().items()
        )

    def compute_epsilon(self, step: Array) -> Array:
        """Return the probability of a random action at `step`, with the shape of `step`."""
        return _interpolate(self.eps_start, self.eps_end, self.eps_decay_steps, step)

    def compute_learning_rate(self, step: Array) -> Array:
        """Return the learning rate at `step`. With `lr_decay_steps` 0, it is always `lr`."""
        decayed = _interpolate(self.lr, self.lr_end, self.lr_decay_steps, step)
        return jnp.where(self.lr_decay_steps > 0, decayed, self.lr)

    def compute_importance_exponent(self, step: Array) -> Array:
        """Return prioritised replay's β at `step`. It rises from `priority_beta` to 1."""
        return _interpolate(self.priority_beta, 1, self.priority_beta_steps, step)


def _interpolate(start: Array, end: Array | int, duration: Array, step: Array) -> Array:
    """Interpolate linearly from `start` at step 0 to `end` at `duration`, then stay at `end`."""
    # `optax.linear_schedule` accepts no traced duration, and stays at `start` for a duration of 0.
    remaining_fraction = jnp.maximum(duration - step, 0) / jnp.maximum(duration, 1)
    return end + remaining_fraction * (start - end)
