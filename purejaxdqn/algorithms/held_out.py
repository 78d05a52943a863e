"""The errors of an offline agent on the episodes that it does not train on."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.dataset_replay import Partition
from purejaxdqn.algorithms.inputs import precompute_update
from purejaxdqn.algorithms.learning import update_learner
from purejaxdqn.algorithms.losses import Networks, gather_action_values, select_greedy_action
from purejaxdqn.algorithms.metrics import HELD_OUT_METRICS
from purejaxdqn.algorithms.state import State, UpdateSums
from purejaxdqn.config.hyper import Hyper
from purejaxdqn.networks.heads import Head, Loss, compute_td_target
from purejaxdqn.replay.uniform import Batch, ReplayState, SampleInputs

MAX_MEASURED_ROWS = 8_192  # evenly spaced over the held-out rows


def measure_held_out(
    agent: Agent, partition: Partition, replay_state: ReplayState, hyper: Hyper, state: State
) -> dict[str, Array]:
    """Return the mean of each of `HELD_OUT_METRICS`, with the same rows for every call.

    `held_out_agreement` is the fraction of logged actions that are greedy. `held_out_loss` is the
    training loss. `held_out_td_error` is the absolute n-step TD error of the online network
    against itself, in the units of the rewards. An ensemble has the mean over its members.

    Args:
        agent: the source of the Q-function and the loss.
        partition: the held-out rows and their sampler.
        replay_state: the buffer with those rows.
        hyper: the source of `gamma`.
        state: one seed's state.
    """
    reward_scale = agent.q_function.normalizer.compute_reward_scale(state.params)

    def add_errors(networks: Networks, batch: Batch, head: Head) -> Loss:
        loss = agent.loss(networks, batch, head)
        q = head.estimate_q(networks.online, batch.obs)
        next_q = head.estimate_q(networks.selector, batch.next_obs)
        next_value = gather_action_values(next_q, select_greedy_action(next_q, batch.next_mask))
        td_errors = gather_action_values(q, batch.action) - compute_td_target(batch, next_value)
        is_greedy = select_greedy_action(q, batch.mask) == batch.action
        values = is_greedy, loss.losses, jnp.abs(td_errors) * reward_scale
        sums = [jnp.sum(batch.weight * value) for value in values]
        return loss._replace(metrics=dict(zip(HELD_OUT_METRICS, sums, strict=True)))

    row_count, rows_per_batch = partition.row_indices.size, partition.replay.batch_size
    write_count, zero = jnp.int32(row_count), jnp.int32(0)
    noise = precompute_update(agent, hyper, state, zero, write_count, zero).noise
    learner = state.learner._replace(
        sums=jnp.zeros(len(UpdateSums._fields + HELD_OUT_METRICS), jnp.float32)
    )
    measuring_agent = dataclasses.replace(agent, loss=add_errors)

    def sum_batch(selection: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, is_counted = selection
        batch = partition.sampler.sample(replay_state, SampleInputs(rows, write_count), hyper)
        weight = batch.weight * jnp.resize(is_counted, batch.weight.shape)
        batch = batch._replace(reward=batch.reward / reward_scale, weight=weight)
        # Only the sums are used, so XLA removes the gradient and the optimiser.
        updated, _ = update_learner(measuring_agent, learner, batch, jnp.float32(0), noise)
        return updated.sums[len(UpdateSums._fields) :], batch.weight.sum()

    batch_count = math.ceil(min(row_count, MAX_MEASURED_ROWS) / agent.schedule.batch_size)
    selected_count = batch_count * rows_per_batch
    rows = (np.arange(selected_count) * row_count // selected_count).astype(np.int32)
    is_counted = np.diff(rows, prepend=-1) > 0  # rows repeat to fill the last batch
    sums, weights = jax.lax.map(
        sum_batch, (rows.reshape(batch_count, -1), is_counted.reshape(batch_count, -1))
    )
    return dict(zip(HELD_OUT_METRICS, sums.sum(axis=0) / weights.sum(), strict=True))
