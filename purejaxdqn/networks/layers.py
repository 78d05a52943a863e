"""Linear and LayerNorm layers.

The batch is the last axis of their inputs, so that a CPU vectorises across the examples.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from purejaxdqn.ops.layer_norm import standardize
from purejaxdqn.ops.matmul import Matmul, apply_kernel

INITIAL_SIGMA = 0.5  # of a noisy layer, before it is divided by √fan-in


class Linear(nn.Module):
    """Computes `kernel.T @ x + bias`.

    Both parameters are initialised to the bound 1/√fan-in, which `QNetwork.init` multiplies by
    uniform samples. A `noisy` layer also has NoisyNet's σ for each weight.
    """

    input_size: int
    output_size: int
    noisy: bool = False

    def setup(self) -> None:
        """Declare the parameters."""
        bound, shape = self.input_size**-0.5, (self.input_size, self.output_size)
        self.kernel = self.param("kernel", nn.initializers.constant(bound, jnp.float32), shape)
        self.bias = self.param("bias", nn.initializers.constant(bound, jnp.float32), shape[1:])
        if self.noisy:
            init_sigma = nn.initializers.constant(INITIAL_SIGMA * bound, jnp.float32)
            self.kernel_sigma = self.param("kernel_sigma", init_sigma, shape)
            self.bias_sigma = self.param("bias_sigma", init_sigma, shape[1:])

    def __call__(self, x: Array, matmul: Matmul) -> Array:
        """Map `x` of shape (input_size, batch) to (output_size, batch), using `matmul`."""
        y = apply_kernel(matmul, self.kernel, x) + self.bias[:, None]
        if not self.has_variable("params", "input_noise"):
            return y
        # This equals perturbing the weights separately for each example, without building them.
        noisy_x = self._get_noise("input_noise", x) * x
        perturbation = apply_kernel(matmul, self.kernel_sigma, noisy_x)
        return y + self._get_noise("output_noise", x) * (perturbation + self.bias_sigma[:, None])

    def get_weights(self) -> tuple[Array, Array]:
        """Return the kernel and the bias. Flax declares them at the first call of any method."""
        return self.kernel, self.bias

    def _get_noise(self, name: str, x: Array) -> Array:
        noise: Array = self.get_variable("params", name)
        # With IQN, `x` has a column for each quantile fraction of each example.
        return jnp.tile(noise, (1, x.shape[1] // noise.shape[1]))


class LayerNorm(nn.Module):
    """Layer normalisation (Ba et al., 2016) of an array of shape (units, batch)."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[:1], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[:1], jnp.float32)
        return standardize(x) * scale[:, None] + bias[:, None]
