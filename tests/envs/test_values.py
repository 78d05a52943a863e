"""Observations and rewards reach the agent unchanged, or are rejected with the value and step."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gym_envs import QUICK, FrameStack
from gymnasium import spaces
from gymnax.environments.environment import EnvParams
from tiny_envs import Counter, Ring

from purejaxdqn import Config, EnvError, InputError, evaluate, load_policy, make_train, run
from purejaxdqn.envs.factory import make_env

IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)
VECTOR = spaces.Box(-np.inf, np.inf, (2,), float)
SHORT = QUICK.replace(total_steps=200, eval_every=0, hidden=())


def make_env_class(space, get_obs, get_reward=lambda step: 0.0, info=None, length=100):
    """Return an environment whose observation and reward are functions of the episode's step."""

    class Scripted(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(3)

        def reset(self, seed=None, options=None):
            self.step_count = 0
            return get_obs(0), info or {}

        def step(self, action):
            self.step_count = step = self.step_count + 1
            return get_obs(step), get_reward(step), step == length, False, info or {}

    return Scripted


@pytest.mark.parametrize(
    ("space", "valid", "invalid", "message"),
    [
        (VECTOR, np.zeros(2), np.array([0, np.nan]), r"obs\[1\] = nan .* finite"),
        (VECTOR, np.zeros(2), [1e39, 0], r"obs\[0\] = 1e\+39 .* finite in float32"),
        (VECTOR, np.zeros(2), 1.0, r"obs of shape \(\) .* declares \(2,\)"),
        (spaces.Box(0, 1, (99,)), np.zeros(99), np.full(99, -np.inf), r"obs\[0\] = -inf"),
        (IMAGE, np.ones((4, 4, 1)), np.full((4, 4, 1), 0.9), r"obs\[0, 0, 0\] = 0.9 .* uint8"),
        (IMAGE, np.ones((4, 4, 1), int), np.full((4, 4, 1), 256), r"= 256 .* 0 to 255"),
        (spaces.MultiBinary(2), [0, 1], [0, 2], r"obs\[1\] = 2 .* 0 or 1"),
        (spaces.Discrete(4), 3, 2.5, r"obs = 2.5 .* integer"),
        (spaces.Discrete(4), 3, 4, r"obs = 4 .* outside 0 to 3"),
        (spaces.Dict(a=VECTOR), {"a": [0, 0]}, {"a": [np.inf, 0]}, r"obs.a\[0\] = inf"),
    ],
)
def test_invalid_observation_error_names_element_and_step(space, valid, invalid, message):
    env = make_env_class(space, lambda step: invalid if step == 70 else valid)
    with pytest.raises(EnvError, match=message) as error_info:
        evaluate(lambda obs: 0, env, seeds=1, episodes=1)
    assert "at step 70" in str(error_info.value)


def make_invalid_reward_class(reward):
    return make_env_class(VECTOR, lambda _: np.zeros(2), lambda step: reward if step == 70 else 0)


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1e39])
def test_nonfinite_reward_in_evaluation_raises_env_error(reward):
    message = r"returned reward = \S+ after reset.*, at step 70 of an evaluation: .*finite"
    with pytest.raises(EnvError, match=message):
        evaluate(lambda obs: 0, make_invalid_reward_class(reward), seeds=1, episodes=1)


def test_nonfinite_reward_in_training_raises_env_error():
    with pytest.raises(
        EnvError, match=r"returned reward = nan after reset.*, at step 70: .*finite"
    ):
        run(SHORT, env=make_invalid_reward_class(np.nan), progress=False)


def test_invalid_first_observation_is_rejected_before_compiling():
    env = make_env_class(VECTOR, lambda step: np.array([1, np.nan if step == 0 else 0]))
    with pytest.raises(EnvError, match=r"obs\[1\] = nan in reset"):
        make_train(SHORT, env=env)


def test_terminal_observation_is_not_validated():
    env = make_env_class(VECTOR, lambda step: np.full(2, np.nan if step == 5 else 1), length=5)
    assert not run(SHORT, env=env, progress=False).diverged.any()


@pytest.mark.parametrize(
    ("offset", "increment", "is_rejected"),
    [(1.7e9, 1, True), (48.85, 1e-7, True), (1.7e9, 3_600, False), (1, 1e-9, False)],
)
def test_float64_variation_below_float32_resolution_is_rejected(offset, increment, is_rejected):
    env = make_env_class(VECTOR, lambda step: np.array([0, offset + increment * step]))
    if is_rejected:
        with pytest.raises(InputError, match=r"obs\[1\] is a float64 near .* subtract the offset"):
            make_train(SHORT, env=env)
    else:
        assert callable(make_train(SHORT, env=env))


@pytest.mark.parametrize(
    ("key", "size", "is_rejected"),
    [("mask", 3, True), ("legal_actions", 2, True), ("action_masks", 3, True), ("mask", 7, False)],
)
def test_mask_under_another_key_is_rejected(key, size, is_rejected):
    mask = np.ones(size, np.int8)
    space = spaces.Dict({"obs": VECTOR, key: spaces.MultiBinary(size)})
    for name, env in {
        "obs": make_env_class(space, lambda _: {"obs": np.zeros(2), key: mask}),
        "info": make_env_class(VECTOR, lambda _: np.zeros(2), info={key: mask}),
    }.items():
        if is_rejected:
            with pytest.raises(InputError, match=rf'{name}\["{key}"\] looks like an action mask'):
                make_train(SHORT, env=env)
        else:
            assert callable(make_train(SHORT, env=env))


def test_mask_under_another_key_is_rejected_in_gymnax():
    class Masked(Ring):
        def reset_env(self, key, params):
            obs, state = super().reset_env(key, params)
            return {"obs": obs, "mask": jnp.ones(2, bool)}, state

        def step_env(self, key, state, action, params):
            obs, *rest = super().step_env(key, state, action, params)
            return {"obs": obs, "mask": jnp.ones(2, bool)}, *rest

    with pytest.raises(InputError, match=r'obs\["mask"\] looks like an action mask'):
        make_train(SHORT, env=(Masked(3, -1), EnvParams(max_steps_in_episode=5)))


@pytest.mark.parametrize(
    ("field", "preset", "message"),
    [
        ("reward", "lesson", "reward = nan at training step 30:"),
        ("obs", "lesson", r"obs\[0\] = nan at training step 30:"),
        ("reward", "pqn", "reward = nan at "),
    ],
)
def test_nonfinite_value_in_gymnax_raises_env_error(field, preset, message):
    class ReturnsNan(Counter):
        def step_env(self, key, state, action, params):
            obs, state, reward, *rest = super().step_env(key, state, action, params)
            error = jnp.where(state.time == 30, jnp.nan, 0)
            if field == "obs":
                return obs + error, state, reward, *rest
            return obs, state, reward + error, *rest

    config = Config.from_preset("pqn", total_steps=8_192, hidden=(4,)) if preset == "pqn" else SHORT
    with pytest.raises(EnvError, match=message):
        run(
            config,
            1,
            env=(ReturnsNan(1, -1), EnvParams(max_steps_in_episode=50)),
            eval_every=0,
            progress=False,
        )


def test_infinite_return_in_compiled_evaluation_is_reported(tmp_path):
    class InfiniteReward(Counter):
        def step_env(self, key, state, action, params):
            obs, state, _, *rest = super().step_env(key, state, action, params)
            return obs, state, jnp.where(state.time == 300, -jnp.inf, 0), *rest

    env = InfiniteReward(1, -1), EnvParams(max_steps_in_episode=400)
    with pytest.raises(EnvError, match="rewards sum to -inf in an evaluation at step 200"):
        run(SHORT, env=env, out=tmp_path, progress=False)
    with pytest.raises(EnvError, match="rewards sum to -inf"):
        evaluate(lambda obs: 0, env, seeds=1, episodes=1)


@pytest.mark.parametrize(
    ("shape", "merge"),
    [
        ((4, 6, 5, 3), lambda frames: np.concatenate(list(frames), axis=-1)),
        ((4, 3, 18, 17), lambda frames: np.concatenate(list(frames)).transpose(1, 2, 0)),
    ],
)
def test_frame_stack_is_encoded_as_one_scaled_image(shape, merge):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    frames = space.sample()
    observations = make_env(make_env_class(space, lambda _: frames), {}).spec.observations
    inputs = observations.to_inputs(observations.to_stored(frames[None]))
    np.testing.assert_allclose(inputs[0], merge(frames) / 255, rtol=1e-6)


def test_frame_stack_policy_learns_and_exports():
    result = run(QUICK, env=FrameStack, eval_episodes=10, progress=False)
    assert result.eval_return.tolist() == [4]
    policy, obs = load_policy(result), np.random.default_rng(0).integers(256, size=(3, 2, 4, 5, 3))
    session = onnxruntime.InferenceSession(policy.to_onnx())
    (exported,) = session.run(None, {"obs": np.float32(obs)})
    np.testing.assert_allclose(exported, policy.q_values(obs), atol=1e-4)
