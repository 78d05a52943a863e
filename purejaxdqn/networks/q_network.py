"""The built-in Q-network."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxdqn.config.encoders import LARGE_ENCODERS, Encoder, get_convolution_name
from purejaxdqn.networks.layers import LayerNorm, Linear
from purejaxdqn.ops.convolutions import convert_kernel_to_blocks, convolve
from purejaxdqn.ops.large_convolutions import convolve_large
from purejaxdqn.ops.matmul import MAX_UNROLLED_TERMS, Matmul, matmul, sum_rows
from purejaxdqn.ops.pixel_blocks import BLOCK_SIZE, PixelBlocks

Params = Any


class QNetwork(nn.Module):
    """Convolutions for each image, ReLU layers over all features, then a linear head.

    Between the layers the batch is the last axis, so that a CPU vectorises across the examples.
    """

    hidden: tuple[int, ...]
    num_actions: int
    head_shape: tuple[int, ...]  # of one action's prediction
    encoder: Encoder
    layer_norm: bool
    dueling: bool
    noisy: bool
    wide_matmul: Matmul = matmul  # for every layer but the head, and a first layer of few inputs
    first_layer_index: int = 0  # in the name of `hidden[0]`; a `RecurrentEncoder` has the others

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        """Map a batch `obs` to predictions of shape (batch, actions, *head_shape)."""
        x = self.apply_hidden_layers(self.encode(obs), range(len(self.hidden)))
        return jnp.moveaxis(self.apply_head(x, self.head_shape), -1, 0)

    @nn.nowrap
    def init(self, key: Array, obs: Any) -> dict[str, Params]:  # type: ignore[override]
        """Return variables for a batch like `obs`, uniform in ±1/√fan-in as in PyTorch.

        All weights come from one sample of `key`: one for each array compiles a second longer.
        """
        params = super().init(key, obs)["params"]
        bounds = {
            name: {"kernel": layer["kernel"], "bias": layer["bias"]}
            for name, layer in params.items()
            if "kernel" in layer
        }
        flat_bounds, unravel = ravel_pytree(bounds)
        uniforms = jax.random.uniform(key, flat_bounds.shape, jnp.float32, -1, 1)
        sampled = unravel(flat_bounds * uniforms)
        return {"params": {name: layer | sampled.get(name, {}) for name, layer in params.items()}}

    @nn.nowrap
    def encode(self, obs: Any) -> Array:
        """Return the features of all leaves of `obs`, of shape (features, batch)."""
        leaves = enumerate(jax.tree.leaves(obs))
        return jnp.concatenate([self._encode_leaf(leaf, index) for index, leaf in leaves])

    @nn.nowrap
    def _encode_leaf(self, leaf: Array | PixelBlocks, leaf_index: int) -> Array:
        if isinstance(leaf, PixelBlocks):
            x, shape, block_size = leaf.values, leaf.image_shape, BLOCK_SIZE
        elif leaf.ndim == 4:
            x, shape, block_size = leaf.transpose(3, 1, 2, 0), leaf.shape[1:], 1
        else:
            return jnp.moveaxis(leaf, 0, -1).reshape(-1, len(leaf))
        convolve_images = convolve_large if self.encoder.name in LARGE_ENCODERS else convolve
        for index, (channels, size, stride) in enumerate(self.encoder.get_convolutions(shape)):
            input_size = math.prod(size) * len(x) // block_size**2
            layer = Linear(input_size, channels, name=get_convolution_name(leaf_index, index))
            kernel, bias = layer.get_weights()
            kernel, size = convert_kernel_to_blocks(kernel, size, block_size)
            x = convolve_images(self.wide_matmul, kernel, x, size, stride // block_size)
            x, block_size = nn.relu(x + bias[:, None, None, None]), 1
        return jnp.moveaxis(x, 0, 2).reshape(-1, x.shape[-1])

    @nn.nowrap
    def apply_hidden_layers(self, x: Array, indices: range) -> Array:
        """Apply the hidden layers `indices` to `x` of shape (features, batch)."""
        for index in indices:
            suffix = self.first_layer_index + index
            layer = Linear(len(x), self.hidden[index], self.noisy, name=f"hidden_{suffix}")
            has_few_inputs = index == 0 and len(x) <= MAX_UNROLLED_TERMS
            x = layer(x, matmul if has_few_inputs else self.wide_matmul)
            if self.layer_norm:
                x = LayerNorm(name=f"norm_{suffix}")(x)
            x = nn.relu(x)
        return x

    @nn.nowrap
    def apply_head(self, x: Array, shape: tuple[int, ...]) -> Array:
        """Map `x` of shape (features, batch) to predictions of shape (actions, *shape, batch)."""
        output_size = (self.num_actions + self.dueling) * math.prod(shape)
        # Actions differ by small gaps between large values, so the head always uses float32.
        y = Linear(len(x), output_size, self.noisy, name="head")(x, matmul)
        y = y.reshape(-1, *shape, x.shape[-1])
        if not self.dueling:
            return y
        # Wang et al., 2016, eq. 9.
        advantages, value = y[:-1], y[-1]
        return value + advantages - sum_rows(advantages) / self.num_actions
