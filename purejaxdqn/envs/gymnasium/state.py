"""How compiled code represents a Gymnasium instance: its state, its seeds and its output arrays."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from purejaxdqn.envs.observations import Observation, ObservationSpace

HASH_MULTIPLIER = 2654435761  # Knuth's, for multiplicative hashing of 32 bits


class HostState(NamedTuple):
    """The `env_state` of an episode that runs on the host."""

    handle: Any  # the instance's key in `InstancePool.live`
    mask: Array | None


@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """The arrays in which a callback returns an observation: its leaves, and then any mask."""

    observations: ObservationSpace
    mask_size: int | None  # None if the environment has no action masks
    info_count: int = 0  # of the values that a step returns from `info`

    @property
    def shapes(self) -> list[ShapeDtypeStruct]:
        """The shape and dtype of each array."""
        leaf_specs = self.observations.by_path.values()
        shapes = [
            ShapeDtypeStruct(leaf_spec.shape, leaf_spec.storage_dtype) for leaf_spec in leaf_specs
        ]
        if self.mask_size is not None:
            shapes.append(ShapeDtypeStruct((self.mask_size,), jnp.bool_))
        return shapes

    @property
    def step_shapes(self) -> list[ShapeDtypeStruct]:
        """The shape and dtype of each output of `InstancePool.step`, for one row.

        Each output adds a microsecond to the call, so related values share an array.
        """
        reward_shape = (1 + self.info_count,) if self.info_count else ()
        return [
            ShapeDtypeStruct((3,), jnp.int32),
            ShapeDtypeStruct(reward_shape, jnp.float32),
            *(shape.update(shape=(2, *shape.shape)) for shape in self.shapes),
        ]

    def unflatten(self, arrays: list[Any]) -> tuple[Observation, Array | None]:
        """Return the observation and the mask in `arrays`."""
        if self.mask_size is None:
            return self.observations.from_arrays(arrays), None
        return self.observations.from_arrays(arrays[:-1]), arrays[-1]


def derive_seed(key: Array) -> Array:
    """Return a 31-bit seed from `key`, which every random number generator accepts.

    Generators hash their seeds, so a cheap combination of the key's words is enough.
    """
    high, low = jax.random.key_data(key)[-2:]
    return ((high * jnp.uint32(HASH_MULTIPLIER) + low) & (2**31 - 1)).astype(jnp.int32)
