"""NoisyNet's factorised weight noise (Fortunato et al., 2018).

A noise vector has one element for each input and each output of every noisy layer.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.networks.q_network import Params


def count_noise(params: Params) -> int:
    """Return the length of a noise vector for `params`."""
    return sum(sum(shape) for shape in _get_noisy_shapes(params).values())


def sample_noise(key: Array, shape: tuple[int, ...]) -> Array:
    """Return sign(x)·√|x| for standard normal x of `shape`, sampled with `key`."""
    normal = jax.random.normal(key, shape, jnp.float32)
    # With `jnp.sign`, XLA would fuse the sampling into each weight and repeat it there.
    return jnp.sqrt(jnp.maximum(normal, 0)) - jnp.sqrt(jnp.maximum(-normal, 0))


def perturb_params(params: Params, noise: Array) -> Params:
    """Return `params` with σ·`noise` added to each noisy layer. `noise` is one noise vector."""
    perturbed = dict(params)
    for name, (input_noise, output_noise) in _split_by_layer(params, noise).items():
        layer, kernel_noise = params[name], jnp.outer(input_noise, output_noise)
        perturbed[name] = layer | {
            "kernel": layer["kernel"] + layer["kernel_sigma"] * kernel_noise,
            "bias": layer["bias"] + layer["bias_sigma"] * output_noise,
        }
    return perturbed


def attach_noise(params: Params, noise: Array) -> Params:
    """Return `params` with a separate noise vector for each example, which `Linear` applies.

    `noise` has shape (batch, count_noise(params)).
    """
    return params | {
        name: params[name] | {"input_noise": input_noise, "output_noise": output_noise}
        for name, (input_noise, output_noise) in _split_by_layer(params, noise.T).items()
    }


def _split_by_layer(params: Params, noise: Array) -> dict[str, tuple[Array, Array]]:
    """Split the first axis of `noise` into each noisy layer's input noise and output noise."""
    shapes = _get_noisy_shapes(params)
    end_indices = list(itertools.accumulate(itertools.chain(*shapes.values())))
    segments = iter(jnp.split(noise, end_indices[:-1]))
    return {name: (next(segments), next(segments)) for name in shapes}


def _get_noisy_shapes(params: Params) -> dict[str, tuple[int, int]]:
    return {
        name: params[name]["kernel"].shape
        for name in sorted(params)
        if "bias_sigma" in params[name]
    }
