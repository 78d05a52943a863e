"""Gymnasium environments: their transitions, their stored names, and their validation."""

import functools
import sys

import gymnasium
import jax
import numpy as np
import pytest
from fast_compilation import jit_unoptimized
from gym_envs import QUICK, Doors, Walk
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, TimeLimit, TransformReward
from helpers import assert_same, make_test_algorithm, needs_box2d, read_transitions, train_until

from purejaxdqn import Config, EnvError, Hyper, InputError, evaluate, make_train
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.envs.factory import make_env
from purejaxdqn.envs.gymnasium import factory

STEP_COUNT = 63


def make_collector(source, /, **overrides):
    """Return a function from a seed to the replay buffer's first `STEP_COUNT` transitions."""
    config = QUICK.replace(hidden=(), **overrides)
    algorithm, hyper = make_test_algorithm(config, CustomComponents(source)), Hyper.of(config)

    @jit_unoptimized
    def train(key):
        return train_until(algorithm, hyper, algorithm.init(key), STEP_COUNT)

    return lambda seed: read_transitions(algorithm.agent, train(jax.random.key(seed)))


def make_terminating_collector():
    return make_collector(Walk, env_params={"terminate_at": 7}, num_envs=3)


@pytest.fixture(scope="module")
def terminating_collector():
    return make_terminating_collector()


def check_walk_transitions(transitions, episode_length, terminates, num_envs=1):
    steps = np.arange(STEP_COUNT) // num_envs % episode_length
    is_last_step = steps == episode_length - 1
    obs_increments = np.c_[np.ones(STEP_COUNT), np.zeros(STEP_COUNT), transitions.reward]
    np.testing.assert_array_equal(transitions.obs[:, 0], steps)
    np.testing.assert_array_equal(transitions.next_obs - transitions.obs, obs_increments)
    np.testing.assert_array_equal(transitions.reward, transitions.action - 1)
    np.testing.assert_array_equal(transitions.terminated, is_last_step & terminates)
    np.testing.assert_array_equal(transitions.truncated, is_last_step & (not terminates))


@pytest.mark.parametrize(
    ("source", "overrides", "episode_length"),
    [
        (Walk, {}, 7),
        (None, {"env": "Walk-v0", "env_params": {"max_steps_in_episode": 9}}, 9),
        (Walk, {"env_params": {"max_steps_in_episode": 3}}, 3),
    ],
)
def test_truncated_transition_holds_final_observation(source, overrides, episode_length):
    check_walk_transitions(make_collector(source, **overrides)(0), episode_length, terminates=False)


def test_termination_takes_precedence_over_truncation(terminating_collector):
    check_walk_transitions(terminating_collector(0), 7, terminates=True, num_envs=3)


def test_episodes_are_distinct_and_determined_by_seed(terminating_collector):
    first, second, repeated = (set(terminating_collector(seed).obs[:, 1]) for seed in (0, 1, 0))
    assert len(first) == len(second) == 9
    assert first == repeated
    assert not first & second


def test_accelerator_callback_matches_cpu_callback(terminating_collector, monkeypatch):
    def call_default_branch(*arguments, cpu, default):
        return default(*arguments)

    expected = terminating_collector(0)
    monkeypatch.setattr(jax.lax, "platform_dependent", call_default_branch)
    assert_same(make_terminating_collector()(0), expected)


def test_vmap_over_one_key_clones_instances_and_closes_all():
    open_instances = set()

    class TrackedWalk(Walk):
        def reset(self, **options):
            open_instances.add(self)
            return super().reset(**options)

        def close(self):
            open_instances.discard(self)

    train, hyper = make_train(QUICK, env=TrackedWalk), Hyper.of(QUICK)
    train_each = jax.vmap(lambda lr: train(jax.random.key(0), hyper._replace(lr=lr)))
    metrics = jit_unoptimized(train_each)(np.float32([1e-2, 1e-2, 1e-9])).metrics
    jax.effects_barrier()
    returns = np.asarray(metrics.episode_return)
    np.testing.assert_array_equal(returns[0], returns[1])
    assert returns[0, -1] > 5 > returns[2, -1]
    np.testing.assert_array_equal(metrics.episode_length, 7)
    assert not open_instances


def test_default_time_limit_truncates_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(factory, "DEFAULT_TIME_LIMIT", 40)
    scores = evaluate(lambda obs: 1, Walk, env_params={"truncate_at": -1}, seeds=2, episodes=2)
    assert scores.eval_return.tolist() == [40, 40]
    assert caplog.text.count("episodes are truncated at 40 steps") == 1
    caplog.clear()

    scores = evaluate(
        lambda obs: 1, lambda: TimeLimit(Walk(truncate_at=-1), 60), seeds=1, episodes=1
    )
    assert scores.eval_return.tolist() == [60]
    assert not caplog.text


def test_builtin_id_takes_precedence_and_has_no_callback():
    config = Config(env="cartpole-v1", total_steps=10_100)
    assert "callback" not in str(jax.make_jaxpr(make_train(config))(jax.random.key(0)))


@needs_box2d
def test_registered_id_runs_on_host_and_sets_threshold():
    config = Config.from_preset(env="lunarlander-v3")
    assert (config.env, config.solved_at) == ("LunarLander-v3", 200)
    assert make_env(config.env, {}).spec.is_on_host
    assert config.replace(env_params={"gravity": -5.0}).solved_at is None
    assert config.replace(env="Acrobot-v1").solved_at is None


def get_stored_name(source):
    return CustomComponents(source).record_names(QUICK).env


def test_function_is_named_after_its_environment():
    name = get_stored_name(lambda: Walk(truncate_at=3))
    assert get_stored_name(Walk) == "own:Walk"
    assert get_stored_name(functools.partial(Walk, truncate_at=3)) == name
    assert get_stored_name(lambda: Walk(truncate_at=4)) != name


def test_name_depends_on_wrapper_arguments():
    def get_name(scale, time_limit):
        def make_wrapped_env():
            return TimeLimit(TransformReward(Walk(), lambda reward: scale * reward), time_limit)

        return get_stored_name(make_wrapped_env)

    assert len({get_name(1, 5), get_name(1, 5), get_name(10, 5), get_name(1, 6)}) == 3


def test_function_can_require_env_params():
    scores = evaluate(lambda obs: 1, lambda *, size: Walk(truncate_at=size), env_params={"size": 3})
    assert scores.eval_return.tolist() == [3] * 16


def test_constructor_annotations_are_not_evaluated():
    def make_walk(truncate_at: Unimported = 7):  # noqa: F821
        return Walk(truncate_at=truncate_at)

    assert make_env(make_walk, {"truncate_at": 3}).spec.is_on_host


def make_subclass(base=Walk, **attributes):
    return type("Subclass", (base,), attributes)


def make_masked_class(mask):
    return make_subclass(action_masks=lambda self: mask)


def test_none_reward_is_reported_with_its_step():
    def step(self, action):
        obs, reward, *rest = Walk.step(self, action)
        return obs, None if obs[0] == 30 else reward, *rest

    with pytest.raises(EnvError, match=r"(?s)at step 30.*the reward is a number"):
        evaluate(lambda obs: 1, make_subclass(step=step), env_params={"truncate_at": 40})


@pytest.mark.parametrize(
    ("source", "params", "message"),
    [
        (Walk(), {}, "not an instance"),
        (functools.cache(Walk), {}, "a new environment at each call"),
        (lambda: None, {}, "it returned NoneType"),
        (Walk, {"terminat_at": 1}, "did you mean terminate_at"),
        (Walk, {"max_steps_in_episode": 0}, "an integer from 1"),
        (lambda: gymnasium.make("Walk-v0"), {"max_steps_in_episode": 6}, "truncates at 5 steps"),
        (lambda: TimeLimit(Walk(), 5), {"max_steps_in_episode": 6}, "wrapper; change that"),
        pytest.param("LunarLanderContinuous-v3", {}, "must be Discrete", marks=needs_box2d),
        ("no_such_module:Walk", {}, "there is no module no_such_module"),
        ("gym_envs:Wallk", {}, "did you mean Walk"),
        (make_subclass(action_space=spaces.MultiDiscrete([101, 100])), {}, "1 to 10,000 actions"),
        (make_subclass(observation_space=spaces.Text(3)), {}, "must be Box, Discrete"),
        (make_subclass(observation_space=spaces.Box(0, 1, (4,))), {}, r"has shape \(3,\), but"),
        (make_subclass(observation_space=spaces.Dict(a=spaces.Discrete(2))), {}, "no obs.a"),
        (make_subclass(reset=lambda self, seed: self.obs), {}, r"return \(observation, info\)"),
        (make_subclass(step=lambda self, _: (self.obs, 0, False, {})), {}, "step must return"),
        (
            make_subclass(Doors, reset=lambda self, seed: (Doors.reset(self)[0], {})),
            {},
            "reset must return it too",
        ),
        (make_masked_class([0, 0, 0]), {}, "no legal action"),
        (make_masked_class([1, 1]), {}, r"shape \(3,\)"),
        (make_masked_class([0, -np.inf, 0]), {}, "1 or True if legal"),
        (lambda: NormalizeObservation(Walk()), {}, "normalize_obs"),
    ],
)
def test_invalid_environment_is_rejected_with_cause(source, params, message):
    with pytest.raises(InputError, match=message):
        make_env(source, params)


def test_missing_dependency_error_has_install_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(InputError, match="-m pip install box2d-py pygame-ce"):
        make_env("LunarLander-v3", {})


def test_exception_during_validation_shows_environment_traceback():
    with pytest.raises(EnvError, match=r"(?s)test_gymnasium.py.*1 / 0.*ZeroDivisionError"):
        make_env(make_subclass(reset=lambda self, seed: 1 / 0), {})


@pytest.mark.parametrize(
    ("env_id", "hint"),
    [
        ("LunarLander-v2", "did you mean LunarLander-v3"),
        ("taxi", "did you mean Taxi-v4"),
        ("Shop-v0", "write module:Shop-v0"),
        ("envs/shop.py:Shop", "must be written module:Name"),
    ],
)
def test_unknown_id_error_has_hint(env_id, hint):
    with pytest.raises(InputError, match=hint):
        Config(env=env_id)
