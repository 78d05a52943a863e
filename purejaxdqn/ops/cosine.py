"""A cosine that vectorises on a CPU, where XLA's `cos` evaluates one element at a time."""

import math

import jax.numpy as jnp
from jax import Array

# Of the Taylor series of sin(πx), from x¹¹ down to x. They reach float32's precision for |x| ≤ ½.
_SINE_COEFFICIENTS = [
    (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(5, -1, -1)
]


def cos_pi(x: Array) -> Array:
    """Return `jnp.cos(jnp.pi * x)`."""
    reduced = 0.5 - jnp.abs(x - 2 * jnp.floor(x / 2 + 0.5))  # in [-½, ½]; cos(πx) = sin(π reduced)
    polynomial = jnp.full_like(reduced, _SINE_COEFFICIENTS[0])
    for coefficient in _SINE_COEFFICIENTS[1:]:  # Horner's method
        polynomial = polynomial * (reduced * reduced) + coefficient
    return polynomial * reduced
