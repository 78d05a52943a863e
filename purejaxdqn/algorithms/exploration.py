"""Exploration strategies. Each samples its randomness before the loop that selects actions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.algorithms.losses import select_greedy_action
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.envs.observations import Observation
from purejaxdqn.networks.noise import attach_noise, count_noise, sample_noise
from purejaxdqn.networks.q_network import Params

ComputeQ = Callable[[Params, Observation], Array]  # returns shape (batch, actions)

NOISE_VECTORS_PER_UPDATE = 3  # one for each of `losses.Networks`
GREEDY = -1  # the sample of a step that does not explore


class UpdateNoise(NamedTuple):
    """The randomness of one update, for each of `losses.Networks`. Unused fields are None."""

    # The noise vectors of a noisy network.
    selector: Any = None
    target: Any = None
    online: Any = None
    # The quantile fractions of IQN.
    taus: Any = None  # for `online`
    next_taus: Any = None  # for `selector`
    target_taus: Any = None
    selection_taus: Any = None  # for `Head.estimate_q`, with any network


class Exploration(Protocol):
    """A strategy that selects the actions during training."""

    def compute_epsilon(self, hyper: Hyper, step: Array) -> Array:
        """Return the probability of a random action at `step`, under the schedule in `hyper`."""

    def get_sample_size(self, params: Params) -> int:
        """Return the number of elements in a result of `sample`, for parameters like `params`."""

    def sample(self, key: Array, params: Params, hyper: Hyper, step: Array) -> Array:
        """Return the randomness of one environment's action at `step`, sampled with `key`.

        `hyper` has the schedule of ε. Only the shapes of `params` matter.
        """

    def select_actions(
        self, compute_q: ComputeQ, params: Params, obs: Observation, samples: Array, mask: Any
    ) -> Array:
        """Return an action index for each environment.

        Args:
            compute_q: `QFunction.compute_q`.
            params: the online parameters.
            obs: the observations, with a leading axis of environments.
            samples: a result of `sample` for each environment.
            mask: of shape (environments, actions), true if legal; None if all are always legal.
        """

    def sample_update_noise(self, key: Array, params: Params) -> UpdateNoise:
        """Return one update's noise vectors for parameters like `params`, sampled with `key`."""


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Exploration):
    """Takes a uniformly random action with probability ε. A sample is that action, or `GREEDY`."""

    num_actions: int

    @override
    def compute_epsilon(self, hyper: Hyper, step: Array) -> Array:
        return hyper.compute_epsilon(step)

    @override
    def get_sample_size(self, params: Params) -> int:
        return 1

    @override
    def sample(self, key: Array, params: Params, hyper: Hyper, step: Array) -> Array:
        explore_sample, action_sample = jax.random.uniform(key, (2,), jnp.float32)
        random_action = (action_sample * self.num_actions).astype(jnp.int32)
        return jnp.where(explore_sample < hyper.compute_epsilon(step), random_action, GREEDY)

    @override
    def select_actions(
        self, compute_q: ComputeQ, params: Params, obs: Observation, samples: Array, mask: Any
    ) -> Array:
        greedy_actions = select_greedy_action(compute_q(params, obs).T)
        return jnp.where(samples == GREEDY, greedy_actions, samples)

    @override
    def sample_update_noise(self, key: Array, params: Params) -> UpdateNoise:
        return UpdateNoise()


class MaskedEpsilonGreedy(EpsilonGreedy):
    """ε-greedy over the legal actions.

    The mask is unknown at sampling time, so a sample is a fraction in [0, 1), or `GREEDY`.
    """

    @override
    def sample(self, key: Array, params: Params, hyper: Hyper, step: Array) -> Array:
        explore_sample, action_sample = jax.random.uniform(key, (2,), jnp.float32)
        return jnp.where(explore_sample < hyper.compute_epsilon(step), action_sample, GREEDY)

    @override
    def select_actions(
        self, compute_q: ComputeQ, params: Params, obs: Observation, samples: Array, mask: Any
    ) -> Array:
        random_actions = select_legal_actions(samples, mask)
        greedy_actions = select_greedy_action(compute_q(params, obs).T, mask)
        return jnp.where(samples == GREEDY, greedy_actions, random_actions)


class NoisyWeights(Exploration):
    """Acts greedily with perturbed weights. A sample is a noise vector; see `networks/noise.py`."""

    @override
    def compute_epsilon(self, hyper: Hyper, step: Array) -> Array:
        return jnp.float32(0)

    @override
    def get_sample_size(self, params: Params) -> int:
        return count_noise(params)

    @override
    def sample(self, key: Array, params: Params, hyper: Hyper, step: Array) -> Array:
        return sample_noise(key, (count_noise(params),))

    @override
    def select_actions(
        self, compute_q: ComputeQ, params: Params, obs: Observation, samples: Array, mask: Any
    ) -> Array:
        return select_greedy_action(compute_q(attach_noise(params, samples), obs).T, mask)

    @override
    def sample_update_noise(self, key: Array, params: Params) -> UpdateNoise:
        return UpdateNoise(*sample_noise(key, (NOISE_VECTORS_PER_UPDATE, count_noise(params))))


def select_legal_actions(fractions: Array, mask: Array) -> Array:
    """Map uniform `fractions` in [0, 1) to uniform indices among those where `mask` is true.

    `fractions` has shape (batch,), and `mask` has shape (batch, actions).
    """
    legal_counts = mask.cumsum(axis=1, dtype=jnp.int32)
    rank_among_legal = (fractions[:, None] * legal_counts[:, -1:]).astype(jnp.int32)
    return (legal_counts <= rank_among_legal).sum(axis=1, dtype=jnp.int32)
