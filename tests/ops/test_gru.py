"""The GRU, against values computed by hand, Flax's cell and JAX's own gradient."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from reference_checks import assert_values_and_gradients_match, sample_floats

from purejaxdqn.ops.gru import step_gru, unroll_gru, unroll_gru_reference


def test_step_equals_values_computed_by_hand():
    # Reset gate: σ(0) = 1/2. Update gate: σ(log 3) = 3/4. Candidate: tanh(log 2) = 3/5.
    kernel, bias = jnp.array([[2.0, 0.0, 4.0]]), jnp.array([0.0, np.log(3), 0.0])
    inputs = jnp.array([-1.0, 0.0, np.log(2) - 1])

    carry = step_gru(kernel, bias, jnp.array([0.5]), inputs)

    np.testing.assert_allclose(carry, [3 / 4 * 0.5 + 1 / 4 * 3 / 5], rtol=1e-6)


def test_step_equals_flax_cell():
    kernel, carry, x = sample_floats(5, 15), sample_floats(2, 5), sample_floats(2, 3)
    input_kernel, input_bias, bias = (
        sample_floats(3, 15),
        sample_floats(15),
        sample_floats(15, seed=1),
    )
    params = {}
    for index, gate in enumerate("rzn"):
        columns = slice(5 * index, 5 * index + 5)
        params[f"i{gate}"] = {"kernel": input_kernel[:, columns], "bias": input_bias[columns]}
        params[f"h{gate}"] = {"kernel": kernel[:, columns]}
        if gate == "n":
            params["hn"]["bias"] = bias[columns]
        else:
            params[f"i{gate}"]["bias"] = input_bias[columns] + bias[columns]

    expected, _ = nn.GRUCell(5).apply({"params": params}, carry, x)

    actual = step_gru(kernel, bias, carry, x @ input_kernel + input_bias)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_custom_gradient_equals_derived_gradient():
    is_first = sample_floats(7, 3) > 0.7
    assert is_first.any()
    assert not is_first[0].all()
    assert_values_and_gradients_match(
        lambda *arguments: unroll_gru(*arguments, is_first),
        lambda *arguments: unroll_gru_reference(*arguments, is_first),
        *(sample_floats(*shape) for shape in [(4, 12), (12,), (3, 4), (7, 3, 12)]),
    )
