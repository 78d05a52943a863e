"""Both convolutions against `lax.conv_general_dilated`."""

import jax
import pytest
from reference_checks import assert_values_and_gradients_match, sample_floats, select_form

from purejaxdqn.ops.convolutions import convolve
from purejaxdqn.ops.large_convolutions import convolve_large
from purejaxdqn.ops.matmul import matmul

CHANNEL_COUNT, FILTER_COUNT = 3, 5
# (kernel size, stride), where the kernel size is a multiple of the stride.
DIVISIBLE_CASES = [((8, 8), 4), ((4, 2), 2), ((3, 3), 3), ((3, 3), 1)]


def assert_matches_lax(convolve_fn, kernel_size, stride):
    def convolve_fast(kernel, images):
        return convolve_fn(matmul, kernel, images, kernel_size, stride)

    def convolve_reference(kernel, images):
        options = {"dimension_numbers": ("CHWN", "HWIO", "CHWN"), "precision": "highest"}
        kernel = kernel.reshape(*kernel_size, CHANNEL_COUNT, FILTER_COUNT)
        return jax.lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", **options)

    kernel = sample_floats(kernel_size[0] * kernel_size[1] * CHANNEL_COUNT, FILTER_COUNT)
    images = sample_floats(CHANNEL_COUNT, 13, 18, 2)
    assert_values_and_gradients_match(convolve_fast, convolve_reference, kernel, images, atol=1e-4)


@pytest.mark.parametrize(("kernel_size", "stride"), [*DIVISIBLE_CASES, ((3, 4), 2)])
def test_convolve_matches_lax(kernel_size, stride):
    assert_matches_lax(convolve, kernel_size, stride)


@pytest.mark.parametrize(("kernel_size", "stride"), DIVISIBLE_CASES)
def test_convolve_large_matches_lax(kernel_size, stride):
    assert_matches_lax(convolve_large, kernel_size, stride)


def test_convolve_large_gpu_form_matches_lax():
    with select_form("gpu"):
        assert_matches_lax(convolve_large, (4, 2), 2)
