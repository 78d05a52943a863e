"""`SequenceSampler`, on numbered transitions against a plain Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized

from purejaxdqn import Config, Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.prioritized import PRIORITY_EPSILON, PrioritizedReplay
from purejaxdqn.replay.sequences import SequenceSampler
from purejaxdqn.replay.uniform import UniformReplay

STEP_COUNT, SEQUENCE_COUNT, GAMMA = 120, 12, 0.5
FINAL = 0.5  # added to a step's number to give the observation after its episode's end
HYPER = Hyper.of(Config(gamma=GAMMA, priority_alpha=1))


def generate_transitions(num_envs, time_limit):
    """Return transitions whose observation, action, reward and carry are their step's number."""
    rng, lengths, transitions = np.random.default_rng(0), [0] * num_envs, []
    for step in range(STEP_COUNT):
        lengths[step % num_envs] += 1
        terminated = rng.random() < 0.1
        truncated = lengths[step % num_envs] == time_limit and not terminated
        next_obs = step + num_envs
        if terminated or truncated:
            lengths[step % num_envs], next_obs = 0, step + FINAL
        number = np.float32(step)
        transitions.append(
            Transition(
                number,
                np.int32(step),
                number,
                np.float32(next_obs),
                terminated,
                truncated,
                carry=number,
            )
        )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *transitions)


def make_buffer(transitions, buffer_type=UniformReplay, **sizes):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), transitions)
    return buffer_type(shapes, **sizes)


def fill_and_sample(sampler, transitions, write_count):
    buffer = sampler.buffer
    indices = buffer.compute_write_indices(jnp.arange(STEP_COUNT), write_count)
    state = buffer.add(buffer.init(), transitions, indices)
    inputs = buffer.precompute_sample(jax.random.key(write_count), write_count, HYPER, write_count)
    return state, sampler.sample(state, inputs, HYPER)


@pytest.mark.parametrize(
    ("capacity", "num_envs", "length", "burn_in", "n_step", "time_limit", "declared_limit"),
    [
        (30, 1, 6, 0, 1, 4, 4),
        (47, 3, 5, 3, 3, 7, 7),
        (9, 2, 4, 2, 8, 1, 1),  # no sequence fits, and every step reaches the time limit
        (40, 2, 8, 1, 2, 2, 1_000),  # the environment truncates before its declared limit
    ],
)
def test_sequences_agree_with_python_loop(
    capacity, num_envs, length, burn_in, n_step, time_limit, declared_limit
):
    transitions = generate_transitions(num_envs, time_limit)
    done = transitions.terminated | transitions.truncated
    buffer = make_buffer(
        transitions, capacity=capacity, batch_size=SEQUENCE_COUNT, num_envs=num_envs, n_step=n_step
    )
    sampler = SequenceSampler(buffer, length, burn_in, declared_limit)
    sample = jit_unoptimized(lambda count: fill_and_sample(sampler, transitions, count)[1])
    trained_steps = set()

    for write_count in range(num_envs, STEP_COUNT + 1, num_envs):
        batch = jax.device_get(sample(write_count))
        sequences, oldest = batch.sequences, max(write_count - capacity, 0)
        observations = np.concatenate([batch.obs, sequences.final_obs])
        np.testing.assert_array_equal(
            sequences.final_obs, transitions.next_obs[batch.action[sequences.final_indices]]
        )
        for column, start in enumerate(sequences.carry.astype(int)):
            steps = range(start, write_count, num_envs)[: burn_in + length]
            assert start >= oldest
            assert len(steps) == burn_in + length or start - num_envs < oldest
            for position, step in enumerate(steps):
                assert sequences.is_first[position, column] == (position and done[step - num_envs])
                index = (position - burn_in) * SEQUENCE_COUNT + column
                if position < burn_in:
                    assert sequences.burn_in_obs[position * SEQUENCE_COUNT + column] == step
                    continue
                reward, discount = 0, 1
                for last in steps[position:][:n_step]:
                    reward, discount = reward + discount * last, discount * GAMMA
                    if done[last]:
                        break
                assert (batch.obs[index], batch.reward[index]) == (step, reward)
                assert batch.discount[index] == (0 if transitions.terminated[last] else discount)
                if not batch.weight[index]:
                    assert transitions.truncated[last] and time_limit < declared_limit
                    continue
                trained_steps.add(step)
                if batch.discount[index]:
                    assert observations[sequences.next_indices[index]] == transitions.next_obs[last]
            assert not batch.weight.reshape(length, -1)[
                max(len(steps) - burn_in, 0) :, column
            ].any()
    assert len(trained_steps) > 0.9 * STEP_COUNT


def test_priority_mixes_maximum_and_mean_error():
    transitions = generate_transitions(1, 100)
    buffer = make_buffer(transitions, PrioritizedReplay, capacity=STEP_COUNT, batch_size=1)
    sampler = SequenceSampler(buffer, length=3, burn_in=2, time_limit=100)

    @jit_unoptimized
    def update():
        state, batch = fill_and_sample(sampler, transitions, STEP_COUNT)
        errors = jnp.array([1.0, 10.0, 4.0])
        return batch.row_index, sampler.update_priorities(state, batch, errors, HYPER, True)

    rows, state = update()

    expected = np.ones(STEP_COUNT)
    expected[rows] = 0.9 * 10 + 0.1 * 5 + PRIORITY_EPSILON
    np.testing.assert_allclose(state.priorities.tree[0].ravel()[:STEP_COUNT], expected, rtol=1e-6)
