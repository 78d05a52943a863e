"""Counter-based random keys, so that a step's randomness does not depend on earlier calls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Streams(NamedTuple):
    """One base key for each use of randomness, as a uint32 pair. See `derive_key`."""

    weights: Array  # count 0 initialises the network; count n + 1 is the noise of update n
    resets: Array
    exploration: Array
    dynamics: Array
    sampling: Array
    evaluation: Array


def make_agent_key(base_seed: Array | int, index: Array | int) -> Array:
    """Return the key of the agent with this `index`, in a run whose `seed` is `base_seed`."""
    return jax.random.fold_in(jax.random.key(jnp.uint32(base_seed)), index)


def make_streams(key: Array) -> Streams:
    """Return independent streams, derived from an agent's `key`."""
    return Streams(*jax.random.bits(key, (len(Streams._fields), 2), jnp.uint32))


def derive_key(stream: Array, count: Array | int) -> Array:
    """Return the JAX key at position `count` of `stream`.

    Threefry's keys may be consecutive numbers (Salmon et al., 2011), as those of `jax.random.key`
    are. Adding the count therefore replaces `fold_in`, with no hash to compile or run.
    """
    offset = jnp.array([0, 1], jnp.uint32) * jnp.asarray(count).astype(jnp.uint32)
    return jax.random.wrap_key_data(stream + offset, impl="threefry2x32")
