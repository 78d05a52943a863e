"""XLA's native convolution, for layers whose im2col patches would not fit in a CPU's cache.

Inside a loop, XLA has a fast CPU kernel only for the NHWC and HWIO layouts, and the gradients that
JAX derives use others. This module writes each gradient as a convolution in those layouts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from purejaxdqn.ops.convolutions import KernelSize, convolve
from purejaxdqn.ops.matmul import Matmul, matmul

# Use Eigen for convolutions and matmuls: at this size, in float32, it is faster than YNNPACK.
# Eigen's order of summation depends on the number of cores.
XLA_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


def convolve_large(
    matmul_fn: Matmul, kernel: Array, images: Array, kernel_size: KernelSize, stride: int
) -> Array:
    """Return the result of `convolve`, by XLA's native convolution on a CPU in float32.

    The arguments are those of `convolve`, but `kernel_size` must be a multiple of `stride`.
    """

    def convolve_natively() -> Array:
        nhwc_images = images.transpose(3, 1, 2, 0)
        hwio_kernel = kernel.reshape(*kernel_size, len(images), -1)
        return _convolve_with_fast_gradients(stride, nhwc_images, hwio_kernel).transpose(3, 1, 2, 0)

    convolve_by_matmul = functools.partial(convolve, matmul_fn, kernel, images, kernel_size, stride)
    if matmul_fn is not matmul:
        return convolve_by_matmul()
    return lax.platform_dependent(cpu=convolve_natively, default=convolve_by_matmul)


def _convolve_nhwc(images: Array, kernel: Array, stride: int = 1, padding: Any = "VALID") -> Array:
    """Convolve (batch, height, width, channels) with (height, width, channels, filters)."""
    return lax.conv_general_dilated(
        images, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve_with_fast_gradients(stride: int, images: Array, kernel: Array) -> Array:
    """Return `_convolve_nhwc(images, kernel, stride)`, with gradients in the same layouts.

    For the nature encoder, this avoids 13 MB of patches in each pass. Building them was measured
    at a third of an update's time.
    """
    return _convolve_nhwc(images, kernel, stride)


def _convolve_forward(stride: int, images: Array, kernel: Array) -> tuple[Array, Any]:
    return _convolve_nhwc(images, kernel, stride), (images, kernel)


def _convolve_backward(
    stride: int, residuals: tuple[Array, Array], output_grad: Array
) -> tuple[Array, Array]:
    """Compute both gradients on blocks of `stride` × `stride` pixels, where the stride is 1."""
    images, kernel = residuals
    batch_size, height, width, channel_count = images.shape
    filter_count = output_grad.shape[-1]
    # These four sizes are in blocks.
    row_count, column_count = height // stride, width // stride
    kernel_height, kernel_width = kernel.shape[0] // stride, kernel.shape[1] // stride

    # The kernel's gradient convolves each channel with `output_grad`, and contracts the batch axis.
    cropped = images[:, : row_count * stride, : column_count * stride]
    blocks = cropped.reshape(batch_size, row_count, stride, column_count, stride, -1)
    channels = blocks.transpose(2, 4, 5, 1, 3, 0).reshape(-1, row_count, column_count, batch_size)
    kernel_grad = _convolve_nhwc(channels, output_grad.transpose(1, 2, 0, 3))
    kernel_grad = kernel_grad.reshape(stride, stride, -1, kernel_height, kernel_width, filter_count)
    kernel_grad = kernel_grad.transpose(3, 0, 4, 1, 2, 5).reshape(kernel.shape)

    # The images' gradient is a transposed convolution: flip the kernel along both spatial axes,
    # swap its channels and filters, and apply it to `output_grad` with full padding.
    blocked_shape = kernel_height, stride, kernel_width, stride, channel_count, filter_count
    flipped = kernel.reshape(blocked_shape)[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4)
    flipped = flipped.reshape(kernel_height, kernel_width, filter_count, -1)
    full_padding = [(size - 1, size - 1) for size in (kernel_height, kernel_width)]
    block_grad = _convolve_nhwc(output_grad, flipped, padding=full_padding)
    block_grad = block_grad.reshape(batch_size, row_count, column_count, stride, stride, -1)
    cropped_grad = block_grad.swapaxes(2, 3).reshape(cropped.shape)
    crop_padding = (0, 0), (0, height % stride), (0, width % stride), (0, 0)
    return jnp.pad(cropped_grad, crop_padding), kernel_grad


_convolve_with_fast_gradients.defvjp(_convolve_forward, _convolve_backward)
