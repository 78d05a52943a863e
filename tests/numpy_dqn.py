"""A reference for DQN's update in float64 NumPy, with explicit backpropagation and Adam.

A network is a list of layers, and a layer is a [kernel, bias] pair.
"""

import numpy as np

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # Adam's defaults


def compute_forward_pass(layers, obs):
    """Return the input of each of `layers`, and the Q-values of shape (batch, actions)."""
    inputs = [obs]
    for kernel, bias in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ kernel + bias, 0))
    head_kernel, head_bias = layers[-1]
    return inputs, inputs[-1] @ head_kernel + head_bias


class NumpyDQN:
    """Trains the layers `online` in place, against the fixed layers `target`."""

    def __init__(self, online, target, learning_rate, gamma, double):
        self.online, self.target = online, target
        self.learning_rate, self.gamma, self.double = learning_rate, gamma, double
        # Adam's first and second moment, for the kernel and the bias of each layer.
        self.moments = [[[0, 0], [0, 0]] for _ in online]
        self.update_count = 0

    def update(self, obs, action, reward, next_obs, terminated):
        """Take one Adam step on this batch, and return its mean squared TD error."""
        rows = np.arange(len(obs))
        _, next_q = compute_forward_pass(self.target, next_obs)
        selection_q = compute_forward_pass(self.online, next_obs)[1] if self.double else next_q
        td_target = reward + self.gamma * ~terminated * next_q[rows, selection_q.argmax(axis=1)]

        inputs, q = compute_forward_pass(self.online, obs)
        td_error = q[rows, action] - td_target
        output_gradient = np.zeros_like(q)
        output_gradient[rows, action] = 2 * td_error / len(obs)
        self.update_count += 1
        for index in reversed(range(len(self.online))):
            kernel, bias = self.online[index]
            kernel_moments, bias_moments = self.moments[index]
            input_gradient = (output_gradient @ kernel.T) * (inputs[index] > 0)
            self._apply_adam(kernel, inputs[index].T @ output_gradient, kernel_moments)
            self._apply_adam(bias, output_gradient.sum(axis=0), bias_moments)
            output_gradient = input_gradient
        return np.mean(td_error**2)

    def _apply_adam(self, weights, gradient, moments):
        moments[0] = BETA_1 * moments[0] + (1 - BETA_1) * gradient
        moments[1] = BETA_2 * moments[1] + (1 - BETA_2) * gradient**2
        mean = moments[0] / (1 - BETA_1**self.update_count)
        variance = moments[1] / (1 - BETA_2**self.update_count)
        weights -= self.learning_rate * mean / (np.sqrt(variance) + EPSILON)
