"""`scan_packed` against `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_checks import jit_unoptimized

from purejaxdqn.ops.packed_scan import MAX_GROUP_SIZE, scan_packed


def test_scan_packed_is_bitwise_identical_to_scan_for_every_dtype():
    def roll_leaves(carry, shift):
        return jax.tree.map(lambda x: jnp.roll(x, shift), carry), carry

    @jit_unoptimized
    def scan_both(carry):
        return [scan(roll_leaves, carry, jnp.arange(4)) for scan in (scan_packed, jax.lax.scan)]

    rng = np.random.default_rng(0)
    carry = [
        *rng.normal(size=(MAX_GROUP_SIZE + 1, 3)).astype(np.float32),
        np.float32([np.nan, -0.0, np.inf]),
        np.int32([2**31 - 1, -(2**31), 2**24 + 1]),
        rng.random((3, 2, 3)) < 0.5,
        rng.integers(256, size=(3, 2), dtype=np.uint8),
        rng.normal(size=(3, 50)).astype(np.float32),
        np.zeros((3, 0), np.float32),
    ]
    for actual, expected in zip(*map(jax.tree.leaves, scan_both(carry)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()


def test_scan_packed_rejects_carry_that_changes_dtype():
    with pytest.raises(AssertionError):
        scan_packed(lambda x, _: (x / 2, None), jnp.ones(3, jnp.int32), jnp.arange(4))
