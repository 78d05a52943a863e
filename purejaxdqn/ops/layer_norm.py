"""LayerNorm's standardisation, with its gradient in closed form."""

import jax
from jax import Array

NORM_EPSILON = 1e-5


@jax.custom_vjp
def standardize(x: Array) -> Array:
    """Return `jax.nn.standardize(x, axis=0, epsilon=NORM_EPSILON)` for `x` of (units, batch).

    The custom VJP needs only the result and each column's scale. `python -m benchmarks.speed
    gradients` measures its gain.
    """
    return _standardize_forward(x)[0]


def _standardize_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    centered = x - x.mean(axis=0)
    scale = jax.lax.rsqrt((centered * centered).mean(axis=0) + NORM_EPSILON)
    return centered * scale, (centered * scale, scale)


def _standardize_backward(residuals: tuple[Array, Array], y_grad: Array) -> tuple[Array]:
    y, scale = residuals
    return (scale * (y_grad - y_grad.mean(axis=0) - y * (y_grad * y).mean(axis=0)),)


standardize.defvjp(_standardize_forward, _standardize_backward)
