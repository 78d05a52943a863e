"""A lost life ends returns and bootstrapping, but not the episode of a recurrent carry."""

import jax
import jax.numpy as jnp
import numpy as np
from algorithm_helpers import jit_unoptimized
from helpers import assert_same

from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.pqn import compute_lambda_returns
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.rollout import RolloutBuffer, read_rollout
from purejaxdqn.replay.sequences import SequenceSampler
from purejaxdqn.replay.uniform import SampleInputs, UniformReplay

HYPER = Hyper.of(Config(gamma=0.5))
STEPS = np.arange(8, dtype=np.int32)
# Every reward is 1. Step 4 both loses a life and reaches the time limit.
TRANSITIONS = Transition(
    obs=np.float32(STEPS),
    action=STEPS,
    reward=np.ones(8, np.float32),
    next_obs=np.float32(STEPS + 1),
    terminated=np.zeros(8, bool),
    truncated=STEPS == 4,
    carry=np.float32(STEPS),
    life_lost=np.isin(STEPS, [1, 4, 7]),
)
SHAPES = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), TRANSITIONS)
TWO_STEP_RETURNS = [1.5, 1, 1.5, 1.5, 1, 1.5, 1.5, 1]
TWO_STEP_DISCOUNTS = [0, 0, 0.25, 0, 0, 0.25, 0, 0]


def fill_buffer(buffer):
    return buffer.add(buffer.init(), TRANSITIONS, jnp.asarray(STEPS))


def test_n_step_return_stops_at_lost_life():
    buffer = UniformReplay(SHAPES, capacity=8, batch_size=8, n_step=2)
    batch = jit_unoptimized(
        lambda: buffer.sample(fill_buffer(buffer), SampleInputs(jnp.asarray(STEPS), 8), HYPER)
    )()
    assert_same(
        np.stack([batch.reward, batch.discount]), np.array([TWO_STEP_RETURNS, TWO_STEP_DISCOUNTS])
    )


def test_sequence_return_stops_at_lost_life_but_carry_continues():
    buffer = UniformReplay(SHAPES, capacity=8, batch_size=1, n_step=2)
    sampler, inputs = SequenceSampler(buffer, 8, 0, 5), SampleInputs(jnp.zeros(1, jnp.int32), 8)
    batch = jit_unoptimized(lambda: sampler.sample(fill_buffer(buffer), inputs, HYPER))()
    assert_same(
        np.stack([batch.reward, batch.discount]), np.array([TWO_STEP_RETURNS, TWO_STEP_DISCOUNTS])
    )
    assert_same(batch.sequences.is_first.ravel(), STEPS == 5)
    assert batch.weight.all()


def test_lambda_return_stops_at_lost_life_but_carry_continues():
    buffer = RolloutBuffer(SHAPES, capacity=8, batch_size=8)

    @jit_unoptimized
    def read_returns():
        rollout = read_rollout(buffer, fill_buffer(buffer), HYPER.gamma)
        returns = compute_lambda_returns(rollout.batch, jnp.full(8, 10.0), rollout.is_last, 0.5)
        return returns, rollout.select_all().sequences.is_first

    returns, is_first = read_returns()
    # R = 1 + 0.5 × (0.5 × 10 + 0.5 × R'), or 1 at a lost life.
    assert returns.tolist() == [3.75, 1, 4.4375, 3.75, 1, 4.4375, 3.75, 1]
    assert_same(is_first.ravel(), STEPS == 5)


def test_truncation_on_resume_keeps_lost_life():
    buffer = UniformReplay(SHAPES, capacity=8, batch_size=8)
    stacked = jax.tree.map(lambda x: x[None], jit_unoptimized(lambda: fill_buffer(buffer))())
    truncated = buffer.truncate_episodes(stacked, np.array([8]), np.array([[True]]))
    state = jax.tree.map(lambda x: x[0], truncated)
    transitions = jit_unoptimized(buffer.read)(state, STEPS)
    assert_same(transitions.truncated, np.isin(STEPS, [4, 7]))
    assert_same(transitions.life_lost, TRANSITIONS.life_lost)
    assert not transitions.terminated.any()
