"""The single-file example has the package's default settings and computes the same update."""

import jax
import numpy as np
from helpers import make_batch, make_test_algorithm

from examples import minimal_dqn
from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.exploration import UpdateNoise
from purejaxdqn.algorithms.learning import update_learner

LAYER_NAMES = {"layers_0": "hidden_0", "layers_2": "hidden_1", "layers_4": "head"}


def convert_params(package_params):
    """Return `package_params` under the example's layer names."""
    return {"params": {name: package_params[layer] for name, layer in LAYER_NAMES.items()}}


def test_constants_equal_default_settings():
    config = Config()
    names = "total_steps buffer_size batch_size learning_starts train_every target_every gamma"
    for name in [*names.split(), "eval_episodes"]:
        assert getattr(minimal_dqn, name.upper()) == getattr(config, name)
    steps = np.array([0, 30_000, 100_000, 150_000])
    expected = Hyper.of(config).compute_epsilon(steps)
    np.testing.assert_allclose(minimal_dqn.epsilon_schedule(steps), expected, rtol=1e-6)


def test_update_equals_package_update():
    with jax.enable_x64():  # in float32, Adam amplifies the rounding error of a near-zero gradient
        config, rng = Config(), np.random.default_rng(0)
        algorithm = make_test_algorithm(config)
        agent = algorithm.agent
        init_learner = jax.jit(lambda seed: algorithm.init(jax.random.key(seed)).learner)
        learner = init_learner(0)
        online, target = jax.tree.map(np.float64, (learner.online, init_learner(1).online))
        opt_state = agent.make_optimizer(config.lr).init(online)
        expected = learner._replace(online=online, target=target, opt_state=opt_state)
        params, target_params = convert_params(online), convert_params(target)
        actual = minimal_dqn.Learner(params, target_params, minimal_dqn.optimizer.init(params))

        @jax.jit
        def update_package_learner(learner, batch):
            return update_learner(agent, learner, batch, config.lr, UpdateNoise())[0]

        for _ in range(10):
            obs, next_obs = rng.normal(size=(2, 64, 4))
            action, reward = rng.integers(2, size=64), rng.normal(size=64)
            batch = minimal_dqn.Transition(obs, action, reward, next_obs, rng.random(64) < 0.3)
            expected = update_package_learner(expected, make_batch(*batch, discount=config.gamma))
            actual = jax.jit(minimal_dqn.update_learner)(actual, batch)

    # The updates change the weights by up to 2.5e-3, far more than this tolerance.
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=0, atol=1e-9),
        actual.params,
        convert_params(expected.online),
    )


def test_short_run_learns(monkeypatch):
    settings = {"TOTAL_STEPS": 8_000, "LEARNING_STARTS": 500, "TRAIN_EVERY": 2, "TARGET_EVERY": 100}
    for name, value in settings.items():
        monkeypatch.setattr(minimal_dqn, name, value)
    keys = jax.random.split(jax.random.key(0), 4)
    returns = jax.jit(jax.vmap(minimal_dqn.train_agent))(keys)
    assert np.median(returns) > 80  # a random policy scores 22
