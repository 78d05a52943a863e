"""Helpers for short tests, whose time is dominated by compilation."""

import functools

import jax

jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def make_key(seed):
    """Return a key whose generator compiles faster than the default."""
    return jax.random.key(seed, impl="philox4x32")
