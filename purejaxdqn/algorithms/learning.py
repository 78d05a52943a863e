"""The gradient step that DQN and PQN share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.exploration import UpdateNoise
from purejaxdqn.algorithms.losses import Networks
from purejaxdqn.algorithms.state import Learner, UpdateSums
from purejaxdqn.networks.heads import Loss
from purejaxdqn.networks.q_network import Params
from purejaxdqn.networks.recurrent import select_inputs
from purejaxdqn.replay.uniform import Batch


def update_learner(
    agent: Agent, learner: Learner, batch: Batch, learning_rate: Array, noise: UpdateNoise
) -> tuple[Learner, Array]:
    """Take one gradient step on `agent.loss`.

    Args:
        agent: the source of the Q-function, the loss and the optimiser.
        learner: the parameters and the optimiser's state.
        batch: the transitions, with normalised rewards if the agent normalises them.
        learning_rate: the rate of this step.
        noise: the randomness of this step's forward passes.

    Returns:
        The learner after the step, with its target network unchanged, and each transition's
        error, of shape (batch,).
    """
    q_function = agent.q_function
    head = q_function.head.bind_taus(noise.taus, noise.selection_taus)

    def compute_member_loss(params: Params, target: Params, batch: Batch) -> Loss:
        def bind_network(name: str, weight_noise: Any, default_taus: Any) -> Callable[..., Array]:
            weights = target if name == "target" else params
            return lambda obs, taus=default_taus: q_function.predict(
                weights, select_inputs(obs, name), weight_noise, taus
            )

        networks = Networks(
            online=bind_network("online", noise.online, noise.taus),
            selector=bind_network("online", noise.selector, noise.next_taus),
            target=bind_network("target", noise.target, noise.target_taus),
        )
        return agent.loss(networks, q_function.compute_features(params, target, batch), head)

    def compute_mean_loss(params: Params) -> tuple[Array, Loss]:
        loss = q_function.average_members(
            q_function.map_members(compute_member_loss, params, learner.target, batch)
        )
        return jnp.mean(batch.weight * loss.losses), loss

    (mean_loss, loss), grads = jax.value_and_grad(compute_mean_loss, has_aux=True)(learner.online)
    optimizer = agent.make_optimizer(learning_rate)
    updates, opt_state = optimizer.update(grads, learner.opt_state, learner.online)
    params = optax.apply_updates(learner.online, updates)

    mean_q = q_function.normalizer.denormalize_q(params, loss.q_taken.mean())
    metrics = [*UpdateSums(1, mean_loss, mean_q), *loss.metrics.values()]
    sums = learner.sums + jnp.array(metrics, jnp.float32)
    return learner._replace(online=params, opt_state=opt_state, sums=sums), loss.errors


def update_normalizer(agent: Agent, learner: Learner, batch: Batch) -> tuple[Learner, Batch]:
    """Add `batch` to the statistics of `agent`'s normaliser, in both networks of `learner`.

    Returns:
        The new learner, and `batch` with normalised rewards. Without normalisation, the arguments.
    """
    normalizer = agent.q_function.normalizer
    if not normalizer.is_enabled:
        return learner, batch
    statistics = normalizer.update(learner.online, batch)
    target = None if learner.target is None else learner.target | statistics
    learner = learner._replace(online=learner.online | statistics, target=target)
    reward = batch.reward / normalizer.compute_reward_scale(statistics)
    return learner, batch._replace(reward=reward)
