"""Each form of `apply_kernel` against `kernel.T @ x`."""

import functools

import jax
import pytest
from reference_checks import FORMS, assert_values_and_gradients_match, sample_floats, select_form

from purejaxdqn.ops.matmul import (
    MIN_PARALLEL_MULTIPLY_ADDS,
    apply_kernel,
    apply_kernel_to_rows,
    matmul,
    sum_rows,
)

# (inputs, outputs, batch), for each branch of the CPU's and the GPU's forms.
SIZES = {
    "unrolled": (3, 11, 1),
    "few-outputs": (11, 3, 7),
    "transposed-kernel": (11, 13, 19),
    "transposed-examples": (21, 23, 2),
}


def apply_reference(kernel, x):
    return matmul(kernel.T, x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SIZES)
def test_apply_kernel_matches_matmul(name, form):
    input_size, output_size, batch_size = SIZES[name]
    arguments = sample_floats(input_size, output_size), sample_floats(input_size, batch_size)
    with select_form(form):
        apply_fast = functools.partial(apply_kernel, matmul)
        assert_values_and_gradients_match(apply_fast, apply_reference, *arguments)


@pytest.mark.parametrize("in_axes", [None, (0, 0), (0, None), (None, 0)], ids=str)
def test_large_apply_kernel_matches_matmul_with_and_without_vmap(in_axes):
    kernel, x = sample_floats(2, 101, 103), sample_floats(2, 101, 107)
    assert kernel[0].size * x.shape[-1] >= MIN_PARALLEL_MULTIPLY_ADDS
    functions = [functools.partial(apply_kernel, matmul), apply_reference]
    if in_axes:
        functions = [jax.vmap(function, in_axes) for function in functions]
    kernel_axis, x_axis = in_axes or (None, None)
    arguments = kernel[0] if kernel_axis is None else kernel, x[0] if x_axis is None else x
    assert_values_and_gradients_match(*functions, *arguments, atol=1e-4)


@pytest.mark.parametrize("row_count", [1, 3, 11])
def test_sum_rows_matches_sum(row_count):
    x = sample_floats(row_count, 5)
    assert_values_and_gradients_match(sum_rows, lambda x: x.sum(axis=0), x)


@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_rows_form_matches_plain_matmul(form):
    with select_form(form):
        assert_values_and_gradients_match(
            functools.partial(apply_kernel_to_rows, matmul),
            lambda kernel, x: matmul(x.T, kernel),
            sample_floats(10, 12),
            sample_floats(10, 5),
        )
