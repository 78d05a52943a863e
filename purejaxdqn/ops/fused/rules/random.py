"""JAX's Threefry keys. The kernel generates the same bits as XLA."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry_prng_impl

from purejaxdqn.ops.fused.ir import UINT32, UINT64, Node
from purejaxdqn.ops.fused.jaxprs import Context, evaluate_function, register_rule
from purejaxdqn.ops.fused.rules.elementwise import map_elements
from purejaxdqn.ops.fused.values import Indices, Shape, Value, define_value

# Threefry-2x32 with 20 rounds (Salmon et al., 2011).
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = np.uint32(0x1BD11BDA)
KEY_INJECTION_COUNT = 5


def pack_keys(words: Value) -> Value:
    """Convert the key data `words`, of shape (..., 2), to keys."""
    builder = words.builder

    def read(indices: Indices) -> Node:
        high, low = (builder.cast(words.read((*indices, word)), UINT64) for word in (0, 1))
        return builder.apply("({} << 32) | {}", high, low)

    return define_value([words], words.shape[:-1], UINT64, read, is_view=True)


def unpack_keys(keys: Value) -> Value:
    """Convert `keys` to key data of shape (..., 2)."""
    builder = keys.builder

    def read(indices: Indices) -> Node:
        key = keys.read(indices[:-1])
        words = [builder.cast(node, UINT32) for node in (builder.apply("{} >> 32", key), key)]
        return builder.select(builder.make_bounds_mask(indices[-1:], [1]), *words)

    return define_value([keys], (*keys.shape, 2), UINT32, read, is_view=True)


def map_keys(function: Callable[..., Array], keys: Array, *arguments: Array) -> Array:
    """Apply `function(one key's data, *arguments)` to each of `keys`, with broadcasting."""
    shape = jnp.broadcast_shapes(keys.shape, *(x.shape for x in arguments))
    for _ in shape:
        function = jax.vmap(function)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return function(words, *(jnp.broadcast_to(x, shape) for x in arguments))


@register_rule("random_wrap", impl=threefry_prng_impl)
def translate_wrap(context: Context, words: Value) -> Value:
    """Translate `jax.random.wrap_key_data(words)`."""
    return pack_keys(words)


@register_rule("random_unwrap")
def translate_unwrap(context: Context, keys: Value) -> Value:
    """Translate `jax.random.key_data(keys)`."""
    return unpack_keys(keys)


@register_rule("random_seed", impl=threefry_prng_impl)
def translate_seed(context: Context, seed: Value) -> Value:
    """Translate `jax.random.key(seed)`."""
    context.require(not seed.shape, "an array of seeds")
    return pack_keys(*evaluate_function(context, threefry_prng_impl.seed, seed))


@register_rule("random_bits")
def translate_bits(context: Context, keys: Value, *, bit_width: int, shape: Shape) -> list[Value]:
    """Translate the sampling of integers of `bit_width` and `shape` from each of `keys`."""

    def sample_bits(words: Array) -> Array:
        return threefry_prng_impl.random_bits(words, bit_width, shape)

    return evaluate_function(context, lambda keys: map_keys(sample_bits, keys), keys)


@register_rule("random_split")
def translate_key_split(context: Context, keys: Value, *, shape: Shape) -> Value:
    """Translate `jax.random.split(key, shape)` for each of `keys`."""

    def split_key(words: Array) -> Array:
        return threefry_prng_impl.split(words, shape)

    return pack_keys(*evaluate_function(context, lambda keys: map_keys(split_key, keys), keys))


@register_rule("random_fold_in")
def translate_fold_in(context: Context, keys: Value, data: Value) -> Value:
    """Translate `jax.random.fold_in(key, data)` for each of `keys`."""

    def fold_in(keys: Array, data: Array) -> Array:
        return map_keys(threefry_prng_impl.fold_in, keys, data)

    return pack_keys(*evaluate_function(context, fold_in, keys, data))


@register_rule("iota_2x32_shape")
def translate_counters(context: Context, *, shape: Shape) -> list[Value]:
    """Return the high and low words of a 64-bit counter over an array of `shape`."""
    context.require(math.prod(shape) < 2**31, f"shape={shape}")

    def make_counters() -> tuple[Array, Array]:
        low_words = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return jnp.zeros_like(low_words), low_words

    return evaluate_function(context, make_counters)


@register_rule("threefry2x32")
def translate_threefry(context: Context, *operands: Value) -> list[Value]:
    """Translate the Threefry hash. `operands` are a key's two words, then a counter's."""
    builder = context.builder

    def hash_counter(key_0: Node, key_1: Node, x: Node, y: Node) -> tuple[Node, Node]:
        parity = builder.make_constant(KEY_PARITY, UINT32)
        keys = key_0, key_1, builder.apply("{} ^ {} ^ {}", key_0, key_1, parity)
        x, y = builder.apply("{} + {}", x, key_0), builder.apply("{} + {}", y, key_1)
        for injection in range(1, KEY_INJECTION_COUNT + 1):
            for rotation in ROTATIONS[(injection - 1) % 2]:
                x = builder.apply("{} + {}", x, y)
                y = builder.apply(
                    f"(({{0}} << {rotation}) | ({{0}} >> {32 - rotation})) ^ {{1}}", y, x
                )
            x = builder.apply("{} + {}", x, keys[injection % 3])
            y = builder.apply(f"{{}} + {{}} + {injection}", y, keys[(injection + 1) % 3])
        return x, y

    return [
        map_elements(context, lambda *nodes, word=word: hash_counter(*nodes)[word], *operands)
        for word in (0, 1)
    ]
