"""`standardize` against JAX's, whose gradient comes from autodiff."""

import jax
import pytest
from reference_checks import assert_values_and_gradients_match, sample_floats

from purejaxdqn.ops.layer_norm import NORM_EPSILON, standardize


@pytest.mark.parametrize("scale", [3, 0.003], ids=["epsilon-negligible", "epsilon-significant"])
def test_standardize_matches_jax(scale):
    assert_values_and_gradients_match(
        lambda x: standardize(scale * x),
        lambda x: jax.nn.standardize(scale * x, axis=0, epsilon=NORM_EPSILON),
        1 + sample_floats(11, 7),
    )
