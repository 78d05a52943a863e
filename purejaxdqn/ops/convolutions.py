"""Convolution as a matmul of the kernel with a matrix of image patches (im2col).

While the patches fit in a CPU's cache, this is faster than `lax.conv_general_dilated`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.ops.matmul import Matmul, apply_kernel

type KernelSize = tuple[int, int]  # height and width


def convolve(
    matmul_fn: Matmul, kernel: Array, images: Array, kernel_size: KernelSize, stride: int
) -> Array:
    """Return `lax.conv_general_dilated` of `images` with `kernel`, without padding.

    Args:
        matmul_fn: sets the precision.
        kernel: of shape (kernel height × kernel width × channels, filters).
        images: of shape (channels, height, width, batch).
        kernel_size: the kernel's height and width.
        stride: along both axes.

    Returns:
        An array of shape (filters, output height, output width, batch).
    """
    if stride > 1 and kernel_size[0] % stride == kernel_size[1] % stride == 0:
        # After space-to-depth the stride is 1, which needs fewer slices and has a faster gradient.
        kernel, kernel_size = convert_kernel_to_blocks(kernel, kernel_size, stride)
        images = _convert_space_to_depth(stride, _crop_to_multiple(images, stride))
        stride = 1
    patches = _extract_patches(images, kernel_size, stride)
    outputs = apply_kernel(matmul_fn, kernel, patches.reshape(len(patches), -1))
    return outputs.reshape(-1, *patches.shape[1:])


def convert_kernel_to_blocks(
    kernel: Array, kernel_size: KernelSize, block_size: int
) -> tuple[Array, KernelSize]:
    """Return the equivalent `kernel` and `kernel_size` after space-to-depth by `block_size`."""
    height, width = kernel_size[0] // block_size, kernel_size[1] // block_size
    blocked = kernel.reshape(height, block_size, width, -1).swapaxes(1, 2)
    return blocked.reshape(kernel.shape), (height, width)


def _extract_patches(images: Array, kernel_size: KernelSize, stride: int) -> Array:
    """Return an array of shape (values in a patch, output height, output width, batch)."""
    row_count = images.shape[1] - kernel_size[0] + 1
    column_count = images.shape[2] - kernel_size[1] + 1
    shifted_images = [
        images[:, top : top + row_count : stride, left : left + column_count : stride]
        for top in range(kernel_size[0])
        for left in range(kernel_size[1])
    ]
    return jnp.concatenate(shifted_images)


def _crop_to_multiple(images: Array, stride: int) -> Array:
    """Drop the pixels past the last multiple of `stride`, which the kernel never covers."""
    _, height, width, _ = images.shape
    return images[:, : height - height % stride, : width - width % stride]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convert_space_to_depth(block_size: int, images: Array) -> Array:
    """Move the pixels of each `block_size` × `block_size` block into the channel axis.

    Slices are the faster form of the forward pass, and one transpose that of the backward pass.
    `python -m benchmarks.speed gradients` measures the gain.
    """
    return _extract_patches(images, (block_size, block_size), block_size)


def _space_to_depth_forward(block_size: int, images: Array) -> tuple[Array, None]:
    return _convert_space_to_depth(block_size, images), None


def _space_to_depth_backward(block_size: int, _: None, output_grad: Array) -> tuple[Array]:
    _channels, row_count, column_count, batch_size = output_grad.shape
    blocks = output_grad.reshape(block_size, block_size, -1, row_count, column_count, batch_size)
    image_shape = -1, row_count * block_size, column_count * block_size, batch_size
    return (blocks.transpose(2, 3, 0, 4, 1, 5).reshape(image_shape),)


_convert_space_to_depth.defvjp(_space_to_depth_forward, _space_to_depth_backward)
