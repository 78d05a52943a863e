"""The circular buffer, its n-step returns and its packing."""

import functools
from collections import deque

import jax
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized
from helpers import assert_same
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from purejaxdqn import Config, Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.packing import Packing
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.uniform import UniformReplay

ROUND_LENGTH = 6
HYPER = Hyper.of(Config(gamma=0.5))


def make_transitions(ids):
    """Return transitions whose fields all derive from their id. The action is the id itself."""
    ids = np.asarray(ids, np.int32)
    obs = np.stack([ids, -ids], axis=-1).astype(np.float32)
    return Transition(obs, ids, ids.astype(np.float32) / 2, obs + 0.25, ids % 7 == 3, ids % 7 == 4)


@functools.cache
def compile_replay(replay_type, capacity, batch_size=500, **sizes):
    """Return an empty buffer's state, and its compiled `add_and_sample`."""
    replay = replay_type(make_transitions(0), capacity=capacity, batch_size=batch_size, **sizes)

    @jit_unoptimized
    def add_and_sample(state, transitions, start_step, end_step):
        """Return the new state, a batch from it, and the one-step transitions in its rows."""
        indices = replay.compute_write_indices(start_step + np.arange(ROUND_LENGTH), end_step)
        state = replay.add(state, transitions, indices)
        inputs = replay.precompute_sample(jax.random.key(end_step), end_step, HYPER, 0)
        batch = replay.sample(state, inputs, HYPER)
        return state, batch, replay.read(state, batch.row_index)

    empty_state = jax.device_get(jit_unoptimized(replay.init)())
    return empty_state, lambda *args: jax.device_get(add_and_sample(*args))


def make_round(start_step):
    """Return one round of transitions. Their ids start at 1, because an empty row reads as 0."""
    return make_transitions(start_step + 1 + np.arange(ROUND_LENGTH))


@pytest.mark.parametrize("replay_type", [UniformReplay, PrioritizedReplay])
@given(
    st.sampled_from([1, 4, 7, 13]), st.lists(st.integers(1, ROUND_LENGTH), min_size=1, max_size=9)
)
@example(7, [5, 5])  # a round wraps around
@example(4, [1, 6])  # a round exceeds the capacity
def test_buffer_holds_the_same_transitions_as_a_deque(replay_type, capacity, active_counts):
    state, add_and_sample = compile_replay(replay_type, capacity)
    expected_ids, step = deque(maxlen=capacity), 0
    for active_count in active_counts:
        active_ids = list(range(step + 1, step + 1 + active_count))
        transitions = make_transitions(active_ids + [-99] * (ROUND_LENGTH - active_count))
        state, batch, rows = add_and_sample(state, transitions, step, step + active_count)
        expected_ids.extend(active_ids)
        step += active_count

        assert set(batch.action.tolist()) == set(expected_ids)
        for actual, expected in zip(rows, make_transitions(batch.action), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_stored_transitions_are_equally_likely():
    state, add_and_sample = compile_replay(UniformReplay, 13, batch_size=50_000)
    for step in (0, 6, 12):  # partly filled twice, then wrapped around
        state, batch, _ = add_and_sample(state, make_round(step), step, step + ROUND_LENGTH)
        _, counts = np.unique(batch.action, return_counts=True)
        assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize(("num_envs", "n_step", "capacity"), [(1, 3, 13), (2, 4, 13), (3, 9, 7)])
def test_n_step_returns_match_a_python_loop(num_envs, n_step, capacity):
    state, add_and_sample = compile_replay(
        UniformReplay, capacity, n_step=n_step, num_envs=num_envs
    )
    for step in range(0, 7 * ROUND_LENGTH, ROUND_LENGTH):
        newest_id = step + ROUND_LENGTH
        state, batch, _ = add_and_sample(state, make_round(step), step, newest_id)
        for first_id, index in zip(*np.unique(batch.action, return_index=True), strict=True):
            reward, discount = 0, 1
            for last_id in range(first_id, newest_id + 1, num_envs)[:n_step]:
                last = make_transitions(last_id)
                reward += discount * last.reward
                discount *= 0.5
                if last.done:
                    break
            assert_same(batch.obs[index], make_transitions(first_id).obs)
            assert_same(batch.next_obs[index], last.next_obs)
            assert batch.reward[index] == reward
            assert batch.discount[index] == (0 if last.terminated else discount)


@pytest.mark.parametrize(("dtype", "bytes_per_image"), [(np.bool_, 8), (np.uint8, 63)])
def test_images_are_packed_compactly_and_losslessly(dtype, bytes_per_image):
    value_count = 2 if dtype is np.bool_ else 256
    obs, next_obs = np.random.default_rng(0).integers(value_count, size=(2, 3, 7, 3)).astype(dtype)
    transition = make_transitions(3)._replace(obs=obs, next_obs=next_obs)
    packing = Packing(transition)
    packed = jit_unoptimized(packing.pack)(transition)
    assert (packed.row.nbytes, packed.pixels.nbytes) == (12, 2 * bytes_per_image)
    assert_same(packing.read_rewards_and_dones(packed.row[None], np.int32(0)), (1.5, True))
    assert_same(jit_unoptimized(packing.unpack)(packed), transition)
