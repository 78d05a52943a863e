"""One gradient step, against hand-computed values and a NumPy reference."""

import functools

import jax
import numpy as np
import optax
import pytest
from algorithm_helpers import assert_trees_close, jit_unoptimized, make_agent
from helpers import make_batch
from numpy_dqn import NumpyDQN
from tiny_envs import make_ring

from purejaxdqn import Config
from purejaxdqn.algorithms.exploration import UpdateNoise
from purejaxdqn.algorithms.learning import update_learner
from purejaxdqn.algorithms.state import Learner, UpdateSums

ONLINE_TABLE = np.float32([[1, 2], [3, 4]])  # Q-values of (state, action)
TARGET_TABLE = np.float32([[7, 8], [10, 6]])


def make_learner(agent, online, target):
    opt_state = agent.make_optimizer(agent.initial_learning_rate).init(online)
    return Learner(online, target, opt_state, sums=np.zeros(3, np.float32))


def update_table(batch, **settings):
    """Return the learner and the errors after one SGD step on the tables, at learning rate 1."""
    agent = make_agent(
        Config(hidden=(), **settings), env=make_ring(2, limit=9), optimizer=optax.sgd
    )
    online, target = (
        {"head": {"kernel": table, "bias": np.zeros(2, np.float32)}}
        for table in (ONLINE_TABLE, TARGET_TABLE)
    )
    update = jit_unoptimized(functools.partial(update_learner, agent))
    return jax.device_get(update(make_learner(agent, online, target), batch, 1.0, UpdateNoise()))


@pytest.mark.parametrize(
    ("double", "expected_loss", "first_gradient"),
    # In state 1, the online network prefers action 1, and the target network action 0.
    # Double: y = 1 + 0.5 * 6 = 4, error 1 - 4 = -3. Plain: y = 1 + 0.5 * 10 = 6, error -5.
    # The second transition terminates: y = 2, error 4 - 2 = 2. A gradient is 2 * error / 2.
    [(True, (9 + 4) / 2, -3), (False, (25 + 4) / 2, -5)],
)
def test_update_matches_hand_computed_values(double, expected_loss, first_gradient):
    batch = make_batch(
        obs=np.eye(2),
        action=np.array([0, 1]),
        reward=np.array([1.0, 2.0]),
        next_obs=np.eye(2)[::-1],
        terminated=np.array([False, True]),
        discount=0.5,
    )

    learner, errors = update_table(batch, double=double)

    assert errors.tolist() == [-first_gradient, 2]
    assert learner.sums.tolist() == [1, expected_loss, (1 + 4) / 2]
    assert learner.online["head"]["kernel"].tolist() == [[1 - first_gradient, 2], [3, 4 - 2]]
    assert learner.online["head"]["bias"].tolist() == [-first_gradient, -2]
    assert learner.target["head"]["kernel"].tolist() == TARGET_TABLE.tolist()


@pytest.mark.parametrize(
    ("settings", "weights", "expected_loss", "expected_change"),
    [
        ({}, [1, 1], (9 + 0.25) / 2, [3, -0.5]),
        ({"huber": True}, [1, 1], (2.5 + 0.125) / 2, [0.5, -0.25]),
        ({}, [0.5, 1], (4.5 + 0.25) / 2, [1.5, -0.5]),
        # Over the kernel and the bias, the gradient's norm is √18.5.
        ({"max_grad_norm": 18.5**0.5 / 4}, [1, 1], (9 + 0.25) / 2, [0.75, -0.125]),
        ({"max_grad_norm": 5}, [1, 1], (9 + 0.25) / 2, [3, -0.5]),
    ],
    ids=["square", "huber", "importance weights", "clipped", "below the clipping norm"],
)
def test_loss_options_match_hand_computed_values(settings, weights, expected_loss, expected_change):
    # Both transitions terminate, and their TD errors are -3 and 0.5.
    batch = make_batch(
        obs=np.eye(2),
        action=np.array([0, 1]),
        reward=np.array([4, 3.5]),
        next_obs=np.eye(2),
        terminated=np.array([True, True]),
        discount=0.5,
        weight=np.array(weights),
    )

    learner, errors = update_table(batch, **settings)

    assert errors.tolist() == [3, 0.5]
    np.testing.assert_allclose(UpdateSums(*learner.sums).loss, expected_loss, rtol=1e-5)
    change = np.diag(learner.online["head"]["kernel"] - ONLINE_TABLE)
    np.testing.assert_allclose(change, expected_change, rtol=1e-5)


@pytest.fixture
def float64():
    """Enable float64. In float32, Adam amplifies the rounding error of a gradient near zero."""
    with jax.enable_x64():
        yield


def sample_params(param_shapes, rng):
    """Return float64 parameters that are uniform in ±1/√fan-in, like the initial ones."""

    def sample_layer(layer):
        bound = layer["kernel"].shape[0] ** -0.5
        return {name: rng.uniform(-bound, bound, array.shape) for name, array in layer.items()}

    return {name: sample_layer(layer) for name, layer in param_shapes.items()}


def to_layers(params):
    """Return a copy of `params` in the format of `NumpyDQN`."""
    names = [*sorted(set(params) - {"head"}), "head"]
    return [[np.array(params[name]["kernel"]), np.array(params[name]["bias"])] for name in names]


@pytest.mark.parametrize(
    ("hidden", "double", "is_vmapped"),
    [
        ((128, 128), True, False),
        ((128, 128), True, True),
        ((9, 7, 5), False, False),
        ((6,), True, False),
    ],
)
def test_ten_updates_match_numpy(hidden, double, is_vmapped, float64):
    learning_rate, gamma = 2**-10, 0.875  # exact in float32 too
    agent = make_agent(Config(hidden=hidden, double=double, lr=learning_rate, gamma=gamma))
    rng = np.random.default_rng(0)
    online, target = (sample_params(agent.q_function.param_shapes, rng) for _ in range(2))
    learner = jit_unoptimized(functools.partial(make_learner, agent))(online, target)
    reference = NumpyDQN(to_layers(online), to_layers(target), learning_rate, gamma, double)

    def update_single(learner, batch):
        return update_learner(agent, learner, batch, learning_rate, UpdateNoise())[0]

    def update_vmapped(learner, batch):
        two_copies = jax.tree.map(lambda x: jax.numpy.stack([x, x]), (learner, batch))
        return jax.tree.map(lambda x: x[1], jax.vmap(update_single)(*two_copies))

    update = jit_unoptimized(update_vmapped if is_vmapped else update_single)
    expected_loss_sum = 0
    for _ in range(10):
        transitions = {
            "obs": rng.normal(size=(64, 4)),
            "action": rng.integers(2, size=64),
            "reward": rng.normal(size=64),
            "next_obs": rng.normal(size=(64, 4)),
            "terminated": rng.random(64) < 0.3,
        }
        learner = jax.device_get(update(learner, make_batch(**transitions, discount=gamma)))
        expected_loss_sum += reference.update(**transitions)
        np.testing.assert_allclose(UpdateSums(*learner.sums).loss, expected_loss_sum, rtol=1e-5)

    # The updates change a weight by up to 1e-2.
    assert_trees_close(to_layers(learner.online), reference.online, rtol=0, atol=1e-10)
