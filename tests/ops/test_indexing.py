"""The selection of rows against NumPy's indexing."""

import numpy as np
import pytest
from reference_checks import assert_values_and_gradients_match, jit_unoptimized, sample_floats

from purejaxdqn.ops.indexing import argmax_rows, select_rows
from purejaxdqn.ops.matmul import MAX_UNROLLED_TERMS

ROW_COUNTS = [1, 3, MAX_UNROLLED_TERMS + 1]
BATCH_SIZE = 50


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_argmax_rows_matches_argmax_including_ties(row_count):
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 2]), (row_count, BATCH_SIZE))
    expected = x.argmax(axis=0).astype(np.int32)
    np.testing.assert_array_equal(jit_unoptimized(argmax_rows)(x), expected, strict=True)


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("head_shape", [(), (5,)])
def test_select_rows_matches_indexing(row_count, head_shape):
    x = sample_floats(row_count, *head_shape, BATCH_SIZE)
    x[0] = -np.inf  # as for an illegal action; multiplying it by a mask would give NaN
    rows = np.random.default_rng(0).integers(row_count, size=BATCH_SIZE)
    assert_values_and_gradients_match(
        lambda x: select_rows(x, rows), lambda x: x[rows, ..., np.arange(BATCH_SIZE)].T, x, atol=0
    )
