"""`cos_pi` against the cosine in float64."""

import jax
import numpy as np

from purejaxdqn.ops.cosine import cos_pi

X = np.linspace(-64, 64, 100_001, dtype=np.float32)


def test_cos_pi_has_float32_precision():
    np.testing.assert_allclose(jax.jit(cos_pi)(X), np.cos(np.pi * np.float64(X)), atol=4e-7)


def test_cos_pi_gradient_matches_sine():
    actual = jax.jit(jax.vmap(jax.grad(cos_pi)))(X)
    np.testing.assert_allclose(actual, -np.pi * np.sin(np.pi * np.float64(X)), atol=1e-5)
