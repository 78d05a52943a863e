"""`make_trainer`, and initial parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gym_envs import QUICK, Walk
from helpers import SMALL, assert_same, train_three_agents
from hypothesis import given
from hypothesis import strategies as st

from purejaxdqn import Config, Hyper, InputError, make_policy, make_train, make_trainer
from purejaxdqn.algorithms.metrics import compute_next_log_step, make_log_schedule
from purejaxdqn.ops.batching import take_first_in_batch

KEYS = jax.vmap(lambda index: jax.random.fold_in(jax.random.key(SMALL.seed), index))(np.arange(3))
TRAINER = make_trainer(SMALL)
init_all = jax.jit(jax.vmap(TRAINER.init))


@jax.jit(donate_argnums=0)
@jax.vmap
def step_all(state, lr):
    return TRAINER.step(state, Hyper.of(SMALL)._replace(lr=lr))


def take_steps(states, count, lr=(SMALL.lr,) * 3):
    rows = []
    for _ in range(count):
        states, metrics = step_all(states, np.float32(lr))
        rows.append(metrics)
    return states, jax.tree.map(lambda *leaves: np.stack(leaves, axis=-1), *rows)


def test_steps_give_result_of_make_train():
    states, metrics = take_steps(init_all(KEYS), TRAINER.interval_count)
    expected = train_three_agents()
    # XLA fuses the two programs differently, so they round differently.
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(assert_close, (states.params, metrics), (expected.params, expected.metrics))


def test_steps_continue_after_total_steps():
    _, metrics = take_steps(init_all(KEYS), 6)
    assert metrics.step[0].tolist() == [500, 1_000, 1_500, 2_000, 2_500, 3_000]
    assert np.isfinite(metrics.eval_return[0]).tolist() == [False, True] * 3


def test_hyper_changes_between_steps():
    states, _ = take_steps(init_all(KEYS), 1)
    before = np.array(states.params["head"]["bias"])
    states, _ = take_steps(states, 1, lr=(0, SMALL.lr, 0))
    is_unchanged = (states.params["head"]["bias"] == before).all(axis=1)
    assert is_unchanged.tolist() == [True, False, True]


def test_state_at_another_step_is_reported_as_diverged():
    states, _ = take_steps(init_all(KEYS), 1)
    mixed = jax.tree.map(lambda x, fresh: x.at[2].set(fresh[2]), states, init_all(KEYS))
    assert take_steps(mixed, 1)[1].diverged[:, 0].tolist() == [False, False, True]


def test_take_first_in_batch_keeps_branch_under_nested_vmap():
    def branch(step):
        return jax.lax.cond(take_first_in_batch(step) > 1, lambda: 1, lambda: 0)

    nested, steps = jax.vmap(jax.vmap(branch)), jnp.array([[2, 0], [0, 0]])
    assert "cond[" in str(jax.make_jaxpr(nested)(steps))
    assert nested(steps).tolist() == [[1, 1], [1, 1]]


@given(
    total_steps=st.integers(20, 200),
    log_every=st.integers(1, 250),
    eval_every=st.integers(0, 250),
    num_envs=st.integers(1, 7),
)
def test_next_log_step_follows_log_schedule(**settings):
    config = Config(learning_starts=0, **settings)
    schedule = make_log_schedule(config)
    for step, *expected in zip([0, *schedule.steps], *schedule, strict=False):
        assert list(compute_next_log_step(config, np.int32(step))) == expected


def test_initial_params_fill_both_networks():
    params = jax.tree.map(lambda x: np.float64(x[0]), train_three_agents().params)
    state = TRAINER.init(KEYS[1], params)
    for network in (state.params, state.learner.target):
        assert_same(network, params)
        assert network["head"]["bias"].dtype == np.float32


def test_make_train_starts_from_params():
    params = jax.tree.map(lambda x: x[0], train_three_agents().params)
    trained = make_train(SMALL)(KEYS[1], Hyper.of(SMALL)._replace(lr=0), params=params)
    assert_same(trained.params, params)


def test_invalid_params_are_rejected():
    params = train_three_agents().params
    with pytest.raises(InputError, match="select one seed"):
        TRAINER.init(KEYS[0], params)
    with pytest.raises(InputError, match="must have the arrays"):
        TRAINER.init(KEYS[0], {"params": params})


def test_state_of_other_sizes_is_rejected():
    state = jax.eval_shape(make_trainer(SMALL.replace(buffer_size=300)).init, KEYS[0])
    with pytest.raises(InputError, match=r"state.replay.rows must have shape \(700, 11\)"):
        jax.eval_shape(TRAINER.step, state)


@pytest.mark.parametrize("loss", [None, lambda online, _, batch: (online(batch.obs)[:, 0], {})])
def test_make_policy_keeps_head_of_preset(loss):
    config = Config.from_preset("tuned", env="Breakout-MinAtar")
    shapes = jax.eval_shape(make_trainer(config, loss=loss).init, KEYS[0]).params
    policy = make_policy(config, jax.tree.map(lambda x: np.zeros(x.shape), shapes), loss=loss)
    assert policy.config.head == ("scalar" if loss else "c51")


def test_gymnasium_environment_trains_by_steps():
    trainer = make_trainer(QUICK, env=Walk)
    state = trainer.init(KEYS[0])
    for _ in range(trainer.interval_count):
        state, metrics = trainer.step(state)
    assert metrics.eval_return == 7  # action 1 at each of the 7 steps
