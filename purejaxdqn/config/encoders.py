"""The convolutional layers that encode an image, before the dense layers."""

from typing import NamedTuple

from purejaxdqn.errors import InputError

MAX_FINAL_SIDE = 12  # in pixels, of the input to the halving encoder's last convolution


class Convolution(NamedTuple):
    """A convolution with no padding."""

    channels: int  # the number of filters
    kernel_size: tuple[int, int]  # the kernel's height and width
    stride: int

    def get_output_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the output's height and width, for an input of this `height` and `width`."""
        kernel_rows, kernel_columns = self.kernel_size
        return (
            (height - kernel_rows) // self.stride + 1,
            (width - kernel_columns) // self.stride + 1,
        )


FIXED_ENCODERS = {
    # Mnih et al., 2015.
    "nature": (Convolution(32, (8, 8), 4), Convolution(64, (4, 4), 2), Convolution(64, (3, 3), 1)),
    # The first layers' strides equal their kernel sizes, so each pixel is read once.
    "light": (Convolution(16, (4, 4), 4), Convolution(32, (3, 3), 3), Convolution(32, (3, 3), 1)),
}
LARGE_ENCODERS = ("nature",)  # their matrices of patches (im2col) would not fit in a CPU's cache


class Encoder(NamedTuple):
    """The `encoder` and `channels` settings."""

    name: str
    channels: int  # filters per convolution; only the halving encoder uses it

    def get_convolutions(self, obs_shape: tuple[int, ...]) -> tuple[Convolution, ...]:
        """Return the layers for one leaf of an observation, or none if it is not an image.

        Args:
            obs_shape: the leaf's shape. That of an image is (height, width, channels).

        Raises:
            InputError: if the image is too small for this encoder.
        """
        if len(obs_shape) != 3:
            return ()
        height, width, _ = obs_shape
        if self.name == "halving":
            return _make_halving_layers(height, width, self.channels)
        for layer in FIXED_ENCODERS[self.name]:
            height, width = layer.get_output_size(height, width)
        if min(height, width) < 1:
            raise InputError(
                f"`encoder` {self.name} is for images such as Atari's 84 × 84, and this one is "
                f"{obs_shape[0]} × {obs_shape[1]}; use halving"
            )
        return FIXED_ENCODERS[self.name]


def _make_halving_layers(height: int, width: int, channels: int) -> tuple[Convolution, ...]:
    """Return layers of stride 2 until the image is about MinAtar's size, then one of stride 1."""
    if max(height, width) <= MAX_FINAL_SIDE:
        return (Convolution(channels, (min(height, 3), min(width, 3)), 1),)
    # With stride 2, a kernel of size 3 would skip the last pixel of an even side, so that has 4.
    kernel_size = min(height, 4 - height % 2), min(width, 4 - width % 2)
    layer = Convolution(channels, kernel_size, 2)
    return layer, *_make_halving_layers(*layer.get_output_size(height, width), channels)


def get_convolution_name(leaf_index: int, layer_index: int) -> str:
    """Return the stored name of convolution `layer_index` of the observation's `leaf_index`."""
    return f"conv_{leaf_index}_{layer_index}" if leaf_index else f"conv_{layer_index}"
