"""Training in bfloat16."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithm_helpers import init_params, jit_unoptimized, make_q_function

from purejaxdqn import Config, InputError, make_train
from purejaxdqn.ops.matmul import apply_kernel, multiply_in_bfloat16

CONFIG = Config(hidden=(16, 16, 16), precision="bfloat16")


def test_operands_are_rounded_but_sums_are_not():
    operands = np.random.default_rng(0).normal(size=(3, 32, 32)).astype(np.float32)

    @jit_unoptimized
    def compute_output_and_gradients(x, kernel, cotangent):
        y, vjp = jax.vjp(lambda x, kernel: apply_kernel(multiply_in_bfloat16, kernel, x), x, kernel)
        return y, *vjp(cotangent)

    x, kernel, cotangent = operands.astype(jnp.bfloat16).astype(np.float64)
    expected = kernel.T @ x, kernel @ cotangent, x @ cotangent.T
    np.testing.assert_allclose(compute_output_and_gradients(*operands), expected, atol=1e-5)


def test_gradients_are_rounded_but_q_values_and_weights_are_not():
    reduced, full = make_q_function(CONFIG), make_q_function(CONFIG.replace(precision="float32"))
    params = init_params(reduced)
    # Rounding can flip a ReLU, which would dominate the gradient of a small batch.
    obs = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)

    def compute_gradients_and_q(q_function):
        def sum_predictions(params):
            return q_function.predict(params, obs).sum()

        gradients = jit_unoptimized(jax.grad(sum_predictions))(params)
        return jax.device_get((gradients, jit_unoptimized(q_function.compute_q)(params, obs)))

    reduced_gradients, reduced_q = compute_gradients_and_q(reduced)
    full_gradients, full_q = compute_gradients_and_q(full)
    np.testing.assert_array_equal(reduced_q, full_q)
    for layer in ("hidden_0", "hidden_1", "hidden_2"):
        actual, exact = reduced_gradients[layer]["kernel"], full_gradients[layer]["kernel"]
        assert actual.dtype == params[layer]["kernel"].dtype == np.float32
        assert 1e-4 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < 0.05


def test_precision_is_rejected_for_a_custom_network():
    with pytest.raises(InputError, match="`precision`"):
        make_train(CONFIG, network=nn.Dense(2))
