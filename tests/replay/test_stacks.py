"""`StackReplay`, against a buffer that stores whole stacks."""

import jax
import numpy as np
import pytest
from helpers import assert_same
from test_frames import STEP_COUNT, sample_after_each_round

from purejaxdqn.algorithms.state import count_bytes
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.prioritized import PrioritizedReplay
from purejaxdqn.replay.stacks import PrioritizedStackReplay, StackReplay
from purejaxdqn.replay.uniform import UniformReplay


def generate_transitions(step_count, num_envs, time_limit):
    """Return transitions between stacks of 3 frames. A fifth of the frames repeat the last."""
    rng = np.random.default_rng(0)

    def sample_frame():
        return {"bits": rng.random((3, 3)) < 0.5, "value": np.float32(rng.integers(1_000))}

    def stack(frames):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *([frames[0]] * 2 + frames)[-3:])

    episodes, transitions = [[sample_frame()] for _ in range(num_envs)], []
    for step in range(step_count):
        frames = episodes[step % num_envs]
        next_frames = [*frames, frames[-1] if rng.random() < 0.2 else sample_frame()]
        terminated = rng.random() < 0.1
        truncated = len(frames) == time_limit and not terminated
        transitions.append(
            Transition(
                stack(frames),
                np.int32(step),
                np.float32(rng.normal()),
                stack(next_frames),
                terminated,
                truncated,
            )
        )
        episodes[step % num_envs] = [sample_frame()] if terminated or truncated else next_frames
    return jax.tree.map(lambda *leaves: np.stack(leaves), *transitions)


def get_shapes(transitions):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), transitions)


def assert_same_where_weighted(actual, expected):
    def select(batch, rows):
        return jax.tree.map(lambda x: x[rows], batch)

    is_weighted = actual.weight > 0
    assert_same(*(select(x._replace(next_obs=None), is_weighted) for x in (actual, expected)))
    bootstraps = is_weighted & (expected.discount > 0)  # otherwise `next_obs` is unused
    assert_same(select(actual.next_obs, bootstraps), select(expected.next_obs, bootstraps))


@pytest.mark.parametrize(
    ("capacity", "num_envs", "round_length", "time_limit", "n_step", "prioritized"),
    [
        (23, 3, 6, 7, 3, True),
        (17, 2, 4, 1, 1, False),  # every step reaches the time limit
        (5, 4, 24, 5, 1, False),  # a round exceeds the capacity
    ],
)
def test_batches_equal_those_of_whole_stacks(
    capacity, num_envs, round_length, time_limit, n_step, prioritized
):
    transitions = generate_transitions(STEP_COUNT + round_length, num_envs, time_limit)
    sizes = {"capacity": capacity, "batch_size": 100, "num_envs": num_envs, "n_step": n_step}
    stack_type = PrioritizedStackReplay if prioritized else StackReplay
    reference = (PrioritizedReplay if prioritized else UniformReplay)(
        get_shapes(transitions), **sizes
    )

    replay = stack_type(get_shapes(transitions), time_limit=time_limit, **sizes)
    actual = sample_after_each_round(replay, transitions, round_length)

    assert actual.weight.all()
    assert_same_where_weighted(
        actual, sample_after_each_round(reference, transitions, round_length)
    )
    assert transitions.truncated[actual.action].any()


def test_overwritten_final_frame_has_weight_zero():
    transitions = generate_transitions(STEP_COUNT + 4, 1, time_limit=2)
    sizes = {"capacity": 32, "batch_size": 100}

    replay = StackReplay(get_shapes(transitions), time_limit=1_000, **sizes)
    actual = sample_after_each_round(replay, transitions, 4)

    expected = sample_after_each_round(
        UniformReplay(get_shapes(transitions), **sizes), transitions, 4
    )
    assert_same_where_weighted(actual, expected)
    is_truncated = transitions.truncated[actual.action]
    assert actual.weight[~is_truncated].all()
    assert set(actual.weight[is_truncated]) == {0, 1}


def test_buffer_stores_each_frame_once():
    stack = jax.ShapeDtypeStruct((8, 40, 40), np.uint8)
    shapes = get_shapes(generate_transitions(1, 1, 5))._replace(obs=stack, next_obs=stack)

    replay = StackReplay(shapes, time_limit=500, capacity=1_000, batch_size=1)

    assert count_bytes(jax.eval_shape(replay.init)) < 1.1 * 1_000 * 40 * 40
