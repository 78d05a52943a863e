"""The conversion of stored observations to a network's inputs, with a fast path for Atari."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from purejaxdqn.config.encoders import FIXED_ENCODERS
from purejaxdqn.envs.observations import LeafSpec, Observation
from purejaxdqn.networks.normalization import Normalizer
from purejaxdqn.networks.q_network import Params, QNetwork
from purejaxdqn.ops.pixel_blocks import (
    BLOCK_SIZE,
    PixelBlocks,
    can_split_blocks,
    split_blocks,
    split_blocks_reference,
)


def make_network_inputs(
    network: Any, normalizer: Normalizer, params: Params, obs: Observation
) -> Observation:
    """Return `normalizer.normalize_obs(params, obs)`, as `PixelBlocks` if `network` takes those."""
    leaf_spec = normalizer.spec.observations.leaf_specs
    if (
        isinstance(network, QNetwork)
        and network.encoder.name in FIXED_ENCODERS  # whose first stride is one block
        and isinstance(leaf_spec, LeafSpec)
        and leaf_spec.channels_first
        and leaf_spec.storage_dtype == obs.dtype == jnp.uint8  # a `Policy` passes floats
        and can_split_blocks(obs.shape)
    ):
        return _make_pixel_blocks(normalizer, params, obs)
    return normalizer.normalize_obs(params, obs)


def _make_pixel_blocks(normalizer: Normalizer, params: Params, images: Array) -> PixelBlocks:
    batch_size, channel_count, height, width = images.shape
    values, image_shape = split_blocks(images) / jnp.float32(255), (height, width, channel_count)
    if normalizer.leaf_indices:
        mean, std = normalizer.compute_mean_and_std(params, 0)
        mean = split_blocks_reference(jnp.broadcast_to(mean, image_shape).transpose(2, 0, 1)[None])
        values = normalizer.standardize(0, values, mean, std.reshape(-1, 1, 1))
    values = values.reshape(-1, height // BLOCK_SIZE, width // BLOCK_SIZE, batch_size)
    return PixelBlocks(values, image_shape)
