"""Custom environments, networks and optimisers."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pytest
from algorithm_helpers import jit_unoptimized
from gymnax.wrappers.purerl import GymnaxWrapper
from helpers import SMALL, assert_same
from tiny_envs import Ring, Screen, make_ring

from purejaxdqn import Config, InputError, load_policy, make_train, resume, run
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.policy.export import export_onnx
from purejaxdqn.policy.model import make_model

ENV, PARAMS = make_ring(4, 3, 3)  # four cells, a time limit of 3, and termination in cell 3


class TanhNetwork(nn.Module):
    num_actions: int = 2

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.num_actions)(nn.tanh(nn.Dense(16)(obs)))


class DoubleReward(GymnaxWrapper):
    def step(self, *args):
        obs, state, reward, *rest = self._env.step(*args)
        return obs, state, 2 * reward, *rest


def test_custom_components_learn_resume_and_load(tmp_path, command):
    config = SMALL.replace(gamma=0.5, train_every=1, eps_end=1, lr=5e-3, seeds=2)
    env, network = (DoubleReward(ENV), PARAMS), TanhNetwork()
    custom = {"env": env, "network": network, "optimizer": optax.adamw}
    run(config, total_steps=500, out=tmp_path / "run", keep_state=True, progress=False, **custom)

    _, _, stderr = command("evaluate", "run")
    assert "pass it again as env=" in stderr
    _, _, stderr = command("train", "--config", "run/config.toml")
    assert "a custom env, DoubleReward" in stderr
    with pytest.raises(InputError, match="optimizer=sgd contradicts the run"):
        resume("run", total_steps=2_000, **custom | {"optimizer": optax.sgd})
    with pytest.raises(InputError, match=r"env=DoubleReward.Ring#\w+ contradicts the run"):
        resume("run", total_steps=2_000, **custom | {"env": (DoubleReward(Ring(4, 2)), PARAMS)})
    with pytest.raises(InputError, match="weights do not fit"):
        load_policy("run", env=(DoubleReward(Ring(5, 3)), PARAMS), network=network)

    result = resume("run", total_steps=2_000, progress=False, **custom)
    assert result.eval_return.tolist() == [12, 12]
    assert result.scores.solved is None
    policy = load_policy("run", env=env, network=TanhNetwork())
    np.testing.assert_allclose(policy.q_values(np.eye(4)[:3]), [[5, 7], [4, 6], [2, 4]], atol=0.1)
    assert_same(load_policy(result).params, policy.params)
    with pytest.raises(InputError, match="built-in network"):
        policy.to_onnx()


def derive_env_name(env):
    return CustomComponents(env).record_names(SMALL).env


def test_env_names_are_equal_only_for_equal_envs():
    envs = [
        (ENV, PARAMS),
        make_ring(4, 9, 3),
        (DoubleReward(ENV), PARAMS),
        DoubleReward(Screen(4, 3)),
    ]
    assert len(set(map(derive_env_name, envs))) == len(envs)
    assert derive_env_name(make_ring(4, 3, 3)) == derive_env_name((ENV, PARAMS))


def test_stored_env_name_that_has_only_the_outer_wrapper_is_kept():
    """Release 0.2.0 unwrapped fewer kinds of wrapper, so its names have fewer layers."""

    class Outer:
        def __init__(self, env):
            self.env = env

    stored = CustomComponents((Outer(object()), PARAMS)).record_names(SMALL)
    custom = CustomComponents((Outer(ENV), PARAMS))
    assert custom.record_names(SMALL).env != stored.env
    assert custom.record_names(stored) == stored


def test_network_for_a_large_uint8_image_exports():
    model = make_model(Config(hidden=(), channels=2), CustomComponents((Screen(2, -1), PARAMS)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.uniform(-1, 1, x.shape).astype(x.dtype), model.q_function.param_shapes
    )
    obs = rng.integers(256, size=(3, 21, 30, 3)).astype(np.float32)
    session = onnxruntime.InferenceSession(export_onnx(model.q_function, params, "screen"))
    (actual,) = session.run(None, {"obs": obs})
    expected = jit_unoptimized(model.q_function.compute_q)(params, obs)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def make_faulty_env(corrupt_step):
    """Return a ring whose step returns `corrupt_step(obs, state, reward, terminated, info)`."""

    class FaultyRing(Ring):
        def step_env(self, *args):
            return corrupt_step(*super().step_env(*args))

    return FaultyRing(4, -1), PARAMS


class ScaleObservation(GymnaxWrapper):
    def step(self, *args):
        obs, *rest = self._env.step(*args)
        return 100 * obs, *rest


class NegativeStateIndex(Ring):
    def reset_env(self, key, params):
        return jnp.int32(-3), super().reset_env(key, params)[1]

    def step_env(self, *args):
        return jnp.int32(-2), *super().step_env(*args)[1:]

    def observation_space(self, params):
        return gymnax.environments.spaces.Box(-3, 3, (), jnp.int32)


class BatchNormNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=True)(obs))


# From a pattern of the error message to the components that cause it.
INVALID_COMPONENTS = {
    "an instance, not the class": {"env": Ring},
    "is it from gymnax": {"env": object()},
    "would last one step": {"env": ENV},
    "must change info..final_observation": {"env": (ScaleObservation(ENV), PARAMS)},
    "counts from 0": {"env": (NegativeStateIndex(4, -1), PARAMS)},
    "must be Discrete": {"env": gymnax.make("Pendulum-v1")},
    "not enough values to unpack": {"env": make_faulty_env(lambda *results: results[:4])},
    r"observation is float32\[4\] after a reset, but float32\[2\]": {
        "env": make_faulty_env(lambda obs, *rest: (obs[:2], *rest))
    },
    "after a reset, but {.x.: ": {"env": make_faulty_env(lambda obs, *rest: ({"x": obs}, *rest))},
    "the state is .* after a reset": {
        "env": make_faulty_env(lambda obs, state, *rest: (obs, state.replace(cell=0.5), *rest))
    },
    r"reward must be a scalar, not float32\[1\]": {
        "env": make_faulty_env(lambda obs, state, _, *rest: (obs, state, jnp.ones(1), *rest))
    },
    "TracerBoolConversionError": {
        "env": make_faulty_env(lambda *results: results if results[2] > 1 else None)
    },
    "must be a flax.linen.Module": {"network": jnp.tanh},
    r"must return shape \(3, 2\), not float32\[3, 5\]": {"network": TanhNetwork(5)},
    "only collection must be params.*batch_stats": {"network": BatchNormNetwork()},
    "must be an Optax optimiser": {"optimizer": 0.1},
    "invalid optimizer: TypeError": {"optimizer": optax.lbfgs},
}


@pytest.mark.parametrize("message", INVALID_COMPONENTS)
def test_invalid_component_is_rejected_with_the_cause(message):
    with pytest.raises(InputError, match=message):
        make_train(Config(), **INVALID_COMPONENTS[message])


@pytest.mark.parametrize(
    ("setting", "value", "custom"),
    [
        ("dueling", True, {"network": TanhNetwork()}),
        ("head", "iqn", {"network": TanhNetwork()}),
        ("lr_decay_steps", 200_000, {"optimizer": optax.sgd(0.1)}),
        ("head", "c51", {"env": (ENV, PARAMS)}),
    ],
)
def test_setting_that_a_custom_component_cannot_follow_is_rejected(setting, value, custom):
    with pytest.raises(InputError, match=f"`{setting}`"):
        make_train(Config(**{setting: value}), **custom)
