"""Normalisation of observations and rewards, so that learning does not depend on their units.

The statistics are running means over the sampled batches. They are stored among the parameters,
so every saved or exported policy has them, but no gradient reaches them.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.observations import Observation
from purejaxdqn.networks.q_network import Params
from purejaxdqn.replay.uniform import Batch

NORMALIZER = "normalizer"  # the key of the statistics in the parameters
MAX_Z_SCORE = 10  # inputs are clipped to it, because a value that was constant so far may jump
MIN_FOREGROUND_STD = 1e-3  # a quarter of a grey level, for a screen that was constant so far
MAX_SAMPLE_SIZE = 50_000  # elements of a batch that update the statistics; Atari's has far more


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Standardises continuous observations, and divides rewards by their typical magnitude."""

    spec: EnvSpec
    normalizes_obs: bool
    normalizes_reward: bool
    subtracts_background: bool = False  # whether an image has a mean for each pixel

    @property
    def leaf_indices(self) -> list[int]:
        """The observation's leaves that are standardised. Booleans and categories are not."""
        leaves = enumerate(self.spec.observations.by_path.values())
        return [index for index, leaf in leaves if self.normalizes_obs and leaf.is_continuous]

    @property
    def is_enabled(self) -> bool:
        """Whether anything is normalised, so that the parameters have the key `NORMALIZER`."""
        return self.normalizes_reward or bool(self.leaf_indices)

    def has_background(self, leaf_index: int) -> bool:
        """Return whether the leaf at `leaf_index` has a mean for each pixel, and one variance.

        Only its moving objects then differ from 0. They are rare, so their values are not clipped.
        """
        inputs = jax.tree.leaves(self.spec.get_input_shapes(1))
        return self.subtracts_background and inputs[leaf_index].ndim == 4

    def init(self) -> Params:
        """Return the entries to add to the parameters. Initially they scale nothing."""
        statistics = {"batches": jnp.float32(0)}
        if self.normalizes_reward:
            statistics |= {"reward_square": jnp.float32(0), "reward_share": jnp.float32(0)}
        inputs = jax.tree.leaves(self.spec.get_input_shapes(1))
        for index in self.leaf_indices:
            x = inputs[index]
            mean_shape = variance_shape = x.shape[len(_get_sample_axes(x)) :]
            if self.has_background(index):
                mean_shape, variance_shape = x.shape[1:], ()
            statistics[f"mean_{index}"] = jnp.zeros(mean_shape, jnp.float32)
            statistics[f"variance_{index}"] = jnp.ones(variance_shape, jnp.float32)
        return {NORMALIZER: statistics} if self.is_enabled else {}

    def update(self, params: Params, batch: Batch) -> Params:
        """Return the entries of `init`, with `batch` added to the statistics in `params`."""
        old = params[NORMALIZER]
        new = {"batches": old["batches"] + 1}
        weight = 1 / new["batches"]

        def update_mean(name: str, value: Array) -> None:
            new[name] = (1 - weight) * old[name] + weight * value

        if self.normalizes_reward:
            update_mean("reward_square", jnp.square(batch.reward).mean())
            update_mean("reward_share", (batch.reward != 0).mean(dtype=jnp.float32))
        sample = jax.tree.map(lambda x: x[: 1 + MAX_SAMPLE_SIZE // max(x[0].size, 1)], batch.obs)
        inputs = jax.tree.leaves(self.spec.observations.to_inputs(sample))
        for index in self.leaf_indices:
            x, has_background = inputs[index], self.has_background(index)
            axes = (0,) if has_background else _get_sample_axes(x)
            delta = x.mean(axes) - old[f"mean_{index}"]
            new[f"mean_{index}"] = old[f"mean_{index}"] + weight * delta
            # The pooled variance of the earlier batches and this one.
            variance = x.var(axes) + (1 - weight) * delta * delta
            update_mean(f"variance_{index}", variance.mean() if has_background else variance)
        return {NORMALIZER: new}

    def normalize_obs(self, params: Params, obs: Observation) -> Observation:
        """Return the network's inputs for a batch `obs`, using the statistics in `params`."""
        leaves, structure = jax.tree.flatten(self.spec.observations.to_inputs(obs))
        for index in self.leaf_indices:
            mean, std = self.compute_mean_and_std(params, index)
            leaves[index] = self.standardize(index, leaves[index], mean, std)
        return jax.tree.unflatten(structure, leaves)

    def standardize(self, leaf_index: int, x: Array, mean: Array, std: Array) -> Array:
        """Return the z-scores of `x`, the encoded leaf at `leaf_index`, for a `mean` and `std`."""
        if self.has_background(leaf_index):
            return (x - mean) * (1 / std)
        return jnp.clip((x - mean) / std, -MAX_Z_SCORE, MAX_Z_SCORE)

    def denormalize_q(self, params: Params, q: Array) -> Array:
        """Return `q` in the units of the environment's rewards, by the statistics in `params`."""
        return q * self.compute_reward_scale(params) if self.normalizes_reward else q

    def compute_mean_and_std(self, params: Params, leaf_index: int) -> tuple[Array, Array]:
        """Return the mean and standard deviation in `params` of the leaf at `leaf_index`."""
        statistics = jax.lax.stop_gradient(params[NORMALIZER])
        mean, variance = statistics[f"mean_{leaf_index}"], statistics[f"variance_{leaf_index}"]
        if self.has_background(leaf_index):
            return mean, jnp.sqrt(variance) + MIN_FOREGROUND_STD
        # The relative term keeps the rounding error in a constant's mean from being amplified.
        return mean, jnp.sqrt(variance) + 1e-5 * jnp.abs(mean) + 1e-18

    def compute_reward_scale(self, params: Params) -> Any:
        """Return the root mean square in `params` of the non-zero rewards, or 1 if there is none.

        If zeros counted, the scale would drift as the agent made the rewards less sparse.
        """
        if not self.normalizes_reward:
            return 1
        statistics = jax.lax.stop_gradient(params[NORMALIZER])
        mean_square, nonzero_fraction = statistics["reward_square"], statistics["reward_share"]
        return jnp.where(mean_square > 0, jnp.sqrt(mean_square / nonzero_fraction), 1)


def _get_sample_axes(batch: Any) -> tuple[int, ...]:
    """Return the axes to average over: an image has statistics per channel, and not per pixel."""
    return (0, 1, 2) if batch.ndim == 4 else (0,)
