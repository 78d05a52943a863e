"""Gymnasium environments: vector environments, nested parameters, dropped keys and `info`."""

import contextlib
import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from fast_compilation import jit_unoptimized
from gym_envs import Walk
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from purejaxdqn import InputError
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.gymnasium.factory import make_gymnasium_env


class VecEnv:
    """Has the methods that identify Stable-Baselines3's vector environments."""

    is_closed = False

    def step_async(self, actions): ...

    def step_wait(self): ...

    def close(self):
        self.is_closed = True


@pytest.mark.parametrize(
    "make_source",
    [
        lambda: SyncVectorEnv([Walk]),
        lambda: SyncVectorEnv,
        lambda: lambda: gymnasium.make_vec("CartPole-v1", 2),
        lambda: VecEnv(),
        lambda: VecEnv,
    ],
)
def test_vector_environment_is_rejected_with_pointer_to_num_envs(make_source):
    with pytest.raises(InputError, match=r"Env is a vector environment.*set `num_envs`"):
        make_env(make_source(), {})


def test_rejected_vector_environment_from_function_is_closed():
    vec_env = VecEnv()
    with pytest.raises(InputError, match="`num_envs`"):
        make_env(lambda: vec_env, {})
    assert vec_env.is_closed


def test_each_instance_receives_a_copy_of_nested_parameters():
    def make_walk(config, shape, name):
        assert (shape, name) == ((2, 3), None)
        return Walk(truncate_at=config["lengths"].pop())

    params = {"config": {"lengths": [4]}, "shape": (2, 3), "name": None}
    make_env(make_walk, params).lifecycle.check_for_training()
    assert params["config"] == {"lengths": [4]}


def make_labeled_walk():
    space = spaces.Dict(walk=Walk.observation_space, label=spaces.Text(5))
    return gymnasium.wrappers.TransformObservation(
        Walk(), lambda obs: {"walk": obs, "label": "north"}, space
    )


def test_dropped_key_is_not_a_leaf():
    env = make_gymnasium_env(make_labeled_walk, {}, dropped_keys=("label",))
    env.lifecycle.check_for_training()
    assert list(env.spec.observations.by_path) == [("walk",)]


@pytest.mark.parametrize(
    ("source", "dropped_keys", "message"),
    [
        (make_labeled_walk, (), r"obs.label is not supported.*Text.*`drop_obs` label"),
        (make_labeled_walk, ("lable",), "did you mean label"),
        (make_labeled_walk, ("label", "walk"), "leaves no key"),
        (Walk, ("label",), "needs a Dict observation_space"),
    ],
)
def test_invalid_dropped_keys_are_rejected(source, dropped_keys, message):
    with pytest.raises(InputError, match=message):
        make_gymnasium_env(source, {}, dropped_keys=dropped_keys)


def test_minigrid_id_drops_its_mission_with_one_notice(caplog):
    pytest.importorskip("minigrid")
    env = make_env("MiniGrid-Empty-5x5-v0", {})
    env.lifecycle.check_for_training()
    assert list(env.spec.observations.by_path) == [("direction",), ("image",)]
    assert caplog.text.count("obs.mission is text") == 1


def test_highway_receives_its_config():
    pytest.importorskip("highway_env")
    config = {"vehicles_count": 1, "observation": {"type": "Kinematics", "vehicles_count": 2}}
    env = make_env("highway_env:highway-fast-v0", {"config": config})
    assert env.spec.observations.by_path[()].shape == (2, 5)


class Reporting(Walk):
    """Only an episode's last `info` has keys."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"position": obs[2], "is_success": True, "name": "north"} if truncated else {}
        return obs, reward, terminated, truncated, info


def play_steps(env, reset_episode, step_count, action):
    def step(episode, key):
        next_episode, transition = env.step(key, episode, action)
        return next_episode._replace(length=episode.length), transition

    @jit_unoptimized
    def play(key):
        return jax.lax.scan(step, reset_episode(key), jax.random.split(key, step_count))[1]

    with contextlib.closing(env.lifecycle), env.lifecycle.reraise_env_errors():
        return jax.device_get(play(jax.random.key(0)))


@pytest.mark.parametrize("is_training", [True, False])
def test_last_info_is_in_the_last_transition(is_training):
    env = make_env(Reporting, {}, info_names=("position", "is_success"))
    env.lifecycle.check_for_training()
    reset_episode = env.reset if is_training else lambda key: env.reset_for_evaluation(key, None)
    transitions = play_steps(env, reset_episode, step_count=7, action=0)
    assert transitions.info.tolist() == [[0, 0]] * 6 + [[-7, 1]]
    assert transitions.reward.tolist() == [-1] * 7


@pytest.mark.parametrize(
    ("name", "message"), [("is_sucess", "did you mean is_success"), ("name", "a single number")]
)
def test_invalid_info_is_rejected_before_and_during_training(name, message):
    env = make_env(Reporting, {}, info_names=(name,))
    with pytest.raises(InputError, match=message):
        env.lifecycle.check_for_training()
    with pytest.raises(InputError, match=message):
        play_steps(env, env.reset, step_count=7, action=0)


def test_atari_returns_the_emulators_info():
    pytest.importorskip("ale_py")
    env = make_env("ALE/Breakout-v5", {"max_steps_in_episode": 3}, info_names=("lives",))
    env.lifecycle.check_for_training()
    np.testing.assert_array_equal(play_steps(env, env.reset, 3, action=0).info, [[0], [0], [5]])
    with pytest.raises(InputError, match="did you mean lives"):
        dataclasses.replace(env, info_names=("livse",)).lifecycle.check_for_training()
