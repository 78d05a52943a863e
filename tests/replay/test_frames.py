"""`FrameReplay`, against a buffer that stores whole observations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized
from helpers import assert_same

from purejaxdqn import Config, Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.frames import FrameReplay, PrioritizedFrameReplay
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.uniform import UniformReplay

STEP_COUNT = 240


def generate_transitions(step_count, num_envs, time_limit):
    """Return transitions between stacks of random frames, a tenth of which are black.

    The environments take turns, and each action is the index of its step.
    """
    rng = np.random.default_rng(0)

    def push_frame(stack):
        frame = rng.integers(1, 256, (1, 2, 3), np.uint8)
        if rng.random() <= 0.1:
            frame[:] = 0
        return np.concatenate([stack[1:], frame])

    black_stack = np.zeros((4, 2, 3), np.uint8)
    episodes = [(push_frame(black_stack), 1) for _ in range(num_envs)]
    transitions = []
    for step in range(step_count):
        obs, length = episodes[step % num_envs]
        next_obs, terminated = push_frame(obs), rng.random() < 0.1
        truncated = length == time_limit and not terminated
        reward = np.float32(rng.normal())
        transitions.append(Transition(obs, np.int32(step), reward, next_obs, terminated, truncated))
        if terminated or truncated:
            episodes[step % num_envs] = push_frame(black_stack), 1
        else:
            episodes[step % num_envs] = next_obs, length + 1
    return jax.tree.map(lambda *leaves: np.stack(leaves), *transitions)


def sample_after_each_round(replay, transitions, round_length):
    """Add `transitions` to `replay` in rounds, and return the batch sampled after each round."""
    hyper = Hyper.of(Config())

    def add_and_sample(state, start_step):
        # A round also has one inactive step for each environment.
        steps = start_step + np.arange(round_length + replay.num_envs, dtype=np.int32)
        end_step = start_step + round_length
        added = jax.tree.map(lambda x: jnp.take(x, steps, axis=0), transitions)
        state = replay.add(state, added, replay.compute_write_indices(steps, end_step))
        inputs = replay.precompute_sample(jax.random.key(start_step), end_step, hyper, end_step)
        return state, replay.sample(state, inputs, hyper)

    start_steps = np.arange(0, STEP_COUNT, round_length, dtype=np.int32)
    scan_rounds = jit_unoptimized(lambda: jax.lax.scan(add_and_sample, replay.init(), start_steps))
    return jax.device_get(scan_rounds()[1])


@pytest.mark.parametrize(
    ("capacity", "num_envs", "round_length", "time_limit", "n_step", "prioritized"),
    [
        (20, 1, 1, 6, 1, False),
        (23, 3, 6, 7, 3, True),
        (17, 2, 4, 1, 2, False),  # every step reaches the time limit
        (5, 4, 24, 5, 1, False),  # a round exceeds the capacity
    ],
)
def test_batches_equal_those_of_whole_observations(
    capacity, num_envs, round_length, time_limit, n_step, prioritized
):
    transitions = generate_transitions(STEP_COUNT + round_length, num_envs, time_limit)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), transitions)
    sizes = {"capacity": capacity, "batch_size": 200, "num_envs": num_envs, "n_step": n_step}
    frame_type = PrioritizedFrameReplay if prioritized else FrameReplay
    reference_type = PrioritizedReplay if prioritized else UniformReplay

    frame_replay = frame_type(shapes, time_limit=time_limit, **sizes)
    actual = sample_after_each_round(frame_replay, transitions, round_length)
    expected = sample_after_each_round(reference_type(shapes, **sizes), transitions, round_length)

    assert_same(actual._replace(next_obs=None), expected._replace(next_obs=None))
    bootstraps = expected.discount > 0  # otherwise `next_obs` is unused
    assert_same(actual.next_obs[bootstraps], expected.next_obs[bootstraps])
    assert transitions.truncated[expected.action].any()
    assert not bootstraps.all()
