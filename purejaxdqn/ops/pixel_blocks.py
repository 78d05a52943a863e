"""Space-to-depth for uint8 images, which moves four pixels at a time as one 32-bit word.

XLA transposes one element at a time, whatever its size, so this takes a quarter of the time.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from purejaxdqn.ops.matmul import materialize_on_cpu

BLOCK_SIZE = 4  # the bytes in a word


@dataclasses.dataclass(frozen=True)
class PixelBlocks:
    """A batch of images after space-to-depth by `BLOCK_SIZE`. It is one leaf of a pytree.

    Attributes:
        values: of shape (pixels in a block × channels, block rows, block columns, batch).
        image_shape: the height, width and channels of one undivided image.
    """

    values: Array
    image_shape: tuple[int, ...]


def can_split_blocks(shape: tuple[int, ...]) -> bool:
    """Return whether `split_blocks` accepts images of this `shape`."""
    return len(shape) == 4 and shape[2] % BLOCK_SIZE == shape[3] % BLOCK_SIZE == 0


def split_blocks_reference(images: Array) -> Array:
    """Divide `images` of shape (batch, channels, height, width) into square blocks.

    Returns:
        An array of shape (`BLOCK_SIZE`, `BLOCK_SIZE`, channels, blocks, batch). The first two axes
        are the row and the column within a block.
    """
    blocks = _transpose(_reshape_to_blocks(images), (3, 5, 1, 2, 4, 0))
    return blocks.reshape(BLOCK_SIZE, BLOCK_SIZE, images.shape[1], -1, len(images))


def split_blocks(images: Array) -> Array:
    """Return the result of `split_blocks_reference` for uint8 `images`, as int32."""
    words = lax.bitcast_convert_type(_reshape_to_blocks(materialize_on_cpu(images)), jnp.int32)
    words = _transpose(words, (3, 1, 2, 4, 0))
    words = words.reshape(BLOCK_SIZE, 1, images.shape[1], -1, len(images))
    shifts = 8 * jnp.arange(BLOCK_SIZE, dtype=jnp.int32)  # JAX's devices are little-endian
    return words >> shifts[:, None, None, None] & 0xFF


def _reshape_to_blocks(images: Array) -> Array:
    batch_size, channel_count, height, _ = images.shape
    return images.reshape(
        batch_size, channel_count, height // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE
    )


def _transpose(x: Array, axes: tuple[int, ...]) -> Array:
    """Return `x.transpose(axes)` flattened, so that XLA cannot defer it by changing the layout."""
    return materialize_on_cpu(x.transpose(axes).ravel())
