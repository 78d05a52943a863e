import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, make_batch, make_test_program
from tiny_envs import make_counter

from purejaxdqn import Config, Hyper, InputError, make_trainer
from purejaxdqn.algorithms import dataset_replay
from purejaxdqn.algorithms.conservative import add_conservative_penalty
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.losses import Networks, q_learning
from purejaxdqn.algorithms.state import count_bytes
from purejaxdqn.config.parsing import format_flags
from purejaxdqn.networks.heads import QuantileHead, ScalarHead

LN2, LN3 = math.log(2), math.log(3)
# Shape (actions, batch). The softmax of the columns is (1, 2, 3) / 6 and (2, 1, 1) / 4.
ONLINE_Q = np.float32([[0, LN2], [LN2, 0], [LN3, 0]])
TARGET_Q = np.float32([[4, 1], [2, 1], [0, 1]])
BATCH = make_batch("obs", np.int32([0, 0]), np.float32([1, 0]), "next", np.array([0, 1]), 0.5)
TD_ERRORS = np.array([0 - (1 + 0.5 * 4), LN2 - 0])


def compute_cql_loss(online_q, batch=BATCH, head=None, target_q=TARGET_Q):
    networks = Networks(lambda obs: online_q, None, lambda obs: target_q)
    return add_conservative_penalty(q_learning, 2)(networks, batch, head or ScalarHead(jnp.square))


def test_cql_loss_and_gradient_match_hand_computation():
    loss = compute_cql_loss(ONLINE_Q)
    np.testing.assert_allclose(loss.losses, TD_ERRORS**2 + 2 * np.log([6, 2]), 1e-6)
    np.testing.assert_allclose(loss.errors, abs(TD_ERRORS), 1e-6)  # priorities ignore the penalty
    np.testing.assert_allclose(loss.metrics["cql_penalty"], math.log(12) / 2, 1e-6)
    gradient = jax.grad(lambda q: compute_cql_loss(q).losses.sum())(ONLINE_Q)
    expected = 2 * np.array([[1 / 6 - 1, 2 / 4 - 1], [2 / 6, 1 / 4], [3 / 6, 1 / 4]])
    expected[0] += 2 * TD_ERRORS
    np.testing.assert_allclose(gradient, expected, 1e-5)


def test_cql_penalty_ignores_illegal_actions():
    batch = BATCH._replace(mask=np.array([[1, 1, 0], [1, 0, 0]], bool))
    online_q = ONLINE_Q + np.float32([[0], [0], [1e6]])
    losses = compute_cql_loss(online_q, batch).losses
    np.testing.assert_allclose(losses, TD_ERRORS**2 + 2 * np.log([3, 1]), 1e-6)
    assert not jax.grad(lambda q: compute_cql_loss(q, batch).losses.sum())(online_q)[2].any()


def test_cql_penalizes_mean_of_distribution():
    quantiles = ONLINE_Q[:, None] + np.float32([[[-1], [1]], [[-3], [3]], [[0], [0]]])
    loss = compute_cql_loss(quantiles, head=QuantileHead((2,)), target_q=quantiles)
    np.testing.assert_allclose(loss.metrics["cql_penalty"], math.log(12) / 2, 1e-6)


def make_numbered_rows(row_count=12, episode_length=4):
    """Row i has the observation and reward i + 1. Even episodes terminate, and odd ones are cut."""
    numbers = np.arange(1, row_count + 1, dtype=np.float32)
    is_last = numbers % episode_length == 0
    return {
        "obs": numbers[:, None],
        "action": np.arange(row_count) % 2,
        "reward": numbers,
        "next_obs": np.where(is_last, -numbers, numbers + 1)[:, None],
        "terminated": numbers % (2 * episode_length) == episode_length,
        "truncated": np.zeros(row_count),
    }


def make_offline_program(rows=None, env=None, **settings):
    config = Config(**{"offline": True, "hidden": (), "batch_size": 4, "gamma": 0.5} | settings)
    return make_test_program(config, CustomComponents(env, dataset=rows or make_numbered_rows()))


def sample_rows(program, replay_state, rows, write_count):
    agent = program._agent
    inputs = agent.replay.precompute_sample(jax.random.key(0), write_count, None, 0)
    sample = jax.jit(agent.sampler.sample)
    return sample(replay_state, inputs._replace(random=np.int32(rows)), Hyper.of(program.config))


def test_stacks_and_returns_stop_at_episode_ends(monkeypatch):
    monkeypatch.setattr(dataset_replay, "MAX_CHUNK_BYTES", 100)  # several calls of `add`
    program = make_offline_program(held_out=0, frame_stack=3, n_step=2)
    batch = sample_rows(program, program.load_data().training, [2, 4, 7, 10], 12)
    assert batch.obs[..., 0].tolist() == [[1, 2, 3], [5, 5, 5], [6, 7, 8], [9, 10, 11]]
    assert batch.next_obs[1:3, :, 0].tolist() == [[5, 6, 7], [7, 8, -8]]
    assert batch.reward.tolist() == [3 + 4 / 2, 5 + 6 / 2, 8, 11 + 12 / 2]
    assert batch.discount.tolist() == [0, 0.25, 0.5, 0]
    assert batch.weight.tolist() == [1] * 4


def test_prefilled_rows_precede_collected_ones():
    settings = {"offline": False, "num_envs": 2, "buffer_size": 4, "n_step": 3, "train_every": 2}
    program = make_offline_program(make_numbered_rows(5), make_counter(), **settings)

    @jax.jit
    def train(data):
        bound = program.bind_data(data)
        return bound.advance(3, Hyper.of(program.config), bound.init(jax.random.key(0)), 6)

    state = train(program.load_data())
    # The columns are 1 2 3 and 4 5 1. The counter's 0 0 1 1 follow, and its 2 2 overwrite 1 and 4.
    batch = sample_rows(program, state.replay, range(10), 12)
    assert batch.obs[:, 0].tolist() == [2, 2, 2, 5, 3, 1, 0, 0, 1, 1]
    assert batch.reward[2:6].tolist() == [2 + 3 / 2, 5, 3, 1]
    assert batch.next_obs[2:8, 0].tolist() == [4, 6, 4, 2, 3, 3]


def test_held_out_metrics_match_hand_computation():
    rows = make_numbered_rows(8) | {"terminated": np.arange(8) % 4 == 3}
    rows |= {name: np.tile(rows[name][:4].T, 2).T for name in ("obs", "reward", "next_obs")}
    program = make_offline_program(rows, held_out=0.5, cql_alpha=2, batch_size=5)  # for 4 rows
    bound = program.bind_data(program.load_data())
    # Q(s) is (s, 2.5), so the greedy actions at s = 1 to 4 are 1 1 0 0, and the logged 0 1 0 1.
    params = {"head": {"kernel": np.float32([[1, 0]]), "bias": np.float32([0, 2.5])}}
    state = jax.jit(bound.init)(jax.random.key(0), params)
    _, metrics = jax.jit(bound.measure)(Hyper.of(program.config), state, True)
    td_errors = np.array([1 - (1 + 2.5 / 2), 2.5 - (2 + 3 / 2), 3 - (3 + 4 / 2), 2.5 - 4])
    penalties = np.log1p(np.exp([1.5, -0.5, -0.5, 1.5]))
    assert metrics.held_out_agreement == 0.5
    np.testing.assert_allclose(metrics.held_out_td_error, abs(td_errors).mean(), 1e-6)
    np.testing.assert_allclose(metrics.held_out_loss, (td_errors**2 + 2 * penalties).mean(), 1e-6)
    assert np.isnan([metrics.eval_return, metrics.episode_return, metrics.epsilon]).all()


def test_held_out_episodes_are_not_trained_on():
    data = make_offline_program(held_out=0.34).load_data()
    training, held_out = (set(np.asarray(replay.rows[:, 0]).tolist()) for replay in data)
    assert training | held_out == set(range(1, 13))
    assert (len(training), len(held_out), min(held_out) % 4) == (8, 4, 1)


def test_data_is_in_neither_state_nor_executable():
    rows, config = make_numbered_rows(50_000), Config(offline=True, hidden=(), total_steps=4)
    trainer = make_trainer(config, dataset=rows)
    keys = jax.random.split(jax.random.key(0), 2)
    assert count_bytes(jax.eval_shape(trainer.init, keys[0])) < 1_000
    lowered = jax.jit(jax.vmap(lambda key: trainer.step(trainer.init(key)))).lower(keys)
    if jax.device_count() == 1:
        assert len(lowered.as_text()) < 500_000  # the rows would take 2 million characters


def test_offline_update_combines_with_every_component():
    program = make_offline_program(
        hidden=(4,),
        recurrent=True,
        recurrent_size=4,
        sequence_length=2,
        burn_in=1,
        frame_stack=2,
        ensemble_size=2,
        prioritized=True,
        n_step=2,
        head="iqn",
        atoms=2,
        munchausen=True,
        normalize_reward=True,
    )
    hyper = Hyper.of(program.config)

    @jax.jit
    def train(data, split_step):
        bound = program.bind_data(data)
        stops = jnp.array([split_step, 6])
        state = bound.init(jax.random.key(0))
        state, _ = jax.lax.scan(lambda s, stop: (bound.advance(5, hyper, s, stop), 0), state, stops)
        return bound.measure(hyper, state, True)

    data = program.load_data()
    state, metrics = train(data, 2)
    assert_same(state, train(data, 5)[0])
    assert (state.step, state.update_count, state.replay.rows) == (6, 6, None)
    assert np.isfinite([metrics.loss, *metrics.extras.values()]).all()
    assert len(np.unique(state.replay.priorities.tree[0])) > 2


def test_default_env_is_never_scored_by_accident():
    for config in (
        Config(offline=True),
        Config().replace(offline=True),
        Config.from_preset("offline"),
    ):
        assert (config.env, config.has_score, config.held_out) == ("none", False, 0.1)
        assert config.replace(env="CartPole-v1").held_out == 0
    assert Config(env="CartPole-v1").replace(offline=True).has_score


def test_flags_of_offline_run_keep_its_defaults():
    flags = " ".join(format_flags(Config(offline=True, env="CartPole-v1", cql_alpha=0)))
    assert flags == "--preset lesson --env CartPole-v1 --offline --cql-alpha 0.0 --held-out 0.0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pqn": True}, "`pqn` does not combine with `offline`"),
        ({"pqn": True, "offline": False, "dataset": "a.npz"}, "with `dataset`: PQN has no replay"),
        ({"noisy": True}, "does not explore"),
        ({"num_envs": 2}, "collects no experience"),
        ({"offline": False, "env": "none"}, "needs `offline`"),
        ({"log_info": "success"}, "needs an environment"),
        ({"dataset": {"obs": [1]}}, "pass arrays to run"),
    ],
)
def test_meaningless_combination_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Config(**{"offline": True} | settings)


def test_shuffled_rows_are_rejected_only_with_memory():
    rows = {name: array[::-1] for name, array in make_numbered_rows().items()}
    assert make_offline_program(rows).dataset.transitions.done.all()
    with pytest.raises(InputError, match="need each episode's rows in order"):
        make_offline_program(rows, recurrent=True)
