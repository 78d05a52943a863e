"""A Gymnasium environment is result without bias or rejected, for each source of randomness."""

import itertools
import random
import tempfile
import time
import types

import gymnasium
import numpy as np
import pytest
from gym_envs import QUICK, Walk
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from purejaxdqn import InputError, evaluate, make_train, run
from purejaxdqn.runtime import machine

SHORT = QUICK.replace(total_steps=200, eval_every=0, hidden=())  # no test needs learning


@pytest.fixture(autouse=True)
def use_one_process(monkeypatch):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 1)


class Lottery(gymnasium.Env):
    """Episodes of `length` steps, whose last reward is `sample_reward()`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    length = 2

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_done = self.step_count == self.length
        return np.zeros(1, np.float32), self.sample_reward() if is_done else 0.0, is_done, False, {}


class SeededInConstructor(Lottery):
    def __init__(self):
        self.generator = np.random.default_rng(3)  # its first sample is 0.086

    def sample_reward(self):
        return 100 * self.generator.random()


class CyclesThroughData(Lottery):
    """Its episodes are longer than a trial, so its seed appears to determine them."""

    length, index = 20, -1

    def sample_reward(self):
        self.index += 1
        return self.index % 5


def test_generator_seeded_in_constructor_gives_independent_episodes_and_seeds():
    result = run(SHORT, 4, env=SeededInConstructor, eval_episodes=400, progress=False)
    np.testing.assert_allclose(result.eval_return, 50, atol=6)  # four standard errors
    assert len(set(result.eval_return.tolist())) == 4
    assert len(set(result.metrics.episode_return[:, -1].tolist())) == 4


def test_evaluation_reuses_instance_across_episodes():
    result = run(SHORT, 2, env=CyclesThroughData, eval_episodes=10, progress=False)
    assert result.metrics.episode_return[:, -1].tolist() == result.eval_return.tolist() == [2, 2]
    assert evaluate(result, episodes=10).eval_return.tolist() == [2, 2]
    result = evaluate(lambda obs: 0, CyclesThroughData, seeds=2, episodes=10)
    assert result.eval_return.tolist() == [2, 2]


def test_instances_are_closed_only_after_last_use():
    engine = types.SimpleNamespace(is_running=False)

    class SharesEngine(SeededInConstructor):
        def __init__(self):
            super().__init__()
            engine.is_running = True

        def step(self, action):
            assert engine.is_running
            return super().step(action)

        def close(self):
            engine.is_running = False

    assert run(SHORT, 2, env=SharesEngine, eval_every=100, progress=False).env_steps == 200
    assert not engine.is_running


class DistantGoal(Lottery):
    """Samples a goal in `__init__`, which has no effect within the steps of a trial."""

    length = 50

    def __init__(self):
        self.goal = (random.SystemRandom().randrange(100), 0)

    def step(self, action):
        self.is_at_goal = (self.step_count, action) == self.goal and self.step_count > 40
        return super().step(action)


class SamplesAtFirstReset(Lottery):
    reward = None

    def reset(self, **options):
        result = super().reset(**options)
        if self.reward is None:
            self.reward = self.np_random.random()
        return result

    def sample_reward(self):
        return self.reward


def make_random_lake():
    return gymnasium.make("FrozenLake-v1", desc=generate_random_map(8, p=0.9))


def make_random_closure():
    scale = np.random.default_rng().random()
    return gymnasium.wrappers.TransformReward(Walk(), lambda reward: scale * reward)


@pytest.mark.parametrize(
    "env", [make_random_lake, make_random_closure, DistantGoal, SamplesAtFirstReset]
)
def test_layout_sampled_once_per_instance_is_rejected(env, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)  # try every instance, even on a busy machine
    with pytest.raises(InputError, match=r"different layouts; sample it once"):
        make_train(SHORT, env=env)


def make_shared_wrapper_factory():
    inner = gymnasium.make("CartPole-v1")
    return lambda: gymnasium.wrappers.RecordEpisodeStatistics(inner)


def make_shared_attribute_class():
    inner = gymnasium.make("CartPole-v1")

    class Adapter(gymnasium.Env):
        observation_space, action_space = inner.observation_space, inner.action_space

        def __init__(self):
            self.simulator = inner

        def reset(self, seed=None, options=None):
            return self.simulator.reset()

        def step(self, action):
            return self.simulator.step(action)

    return Adapter


class SharesPosition(Walk):
    position = np.zeros(3)

    def __init__(self):
        super().__init__()
        self.obs = self.position


class SharesNoisyPosition(Lottery):
    length, position = 100, [0.0]

    def reset(self, **options):
        self.position[0] = np.random.random()
        return super().reset(**options)

    def step(self, action):
        self.position[0] += action + np.random.random()
        return np.float32(self.position), *super().step(action)[1:]


@pytest.mark.parametrize(
    "make_source",
    [
        make_shared_wrapper_factory,
        make_shared_attribute_class,
        lambda: SharesPosition,
        lambda: SharesNoisyPosition,
    ],
)
def test_instances_that_share_state_are_rejected(make_source):
    with pytest.raises(InputError, match="create everything that an instance changes inside"):
        run(SHORT, env=make_source(), progress=False)
    with pytest.raises(InputError, match="create everything that an instance changes inside"):
        evaluate(lambda obs: 0, make_source())


class UsesGlobalGenerator(Lottery):
    def sample_reward(self):
        return np.random.random()


class SeedsGlobalGenerator(UsesGlobalGenerator):
    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)


class SamplesSharedSpace(Lottery):
    observation_space = spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return super().reset(seed=seed)

    def sample_reward(self):
        return float(self.observation_space.sample()[0])


class HasIdentifiers(UsesGlobalGenerator):
    """Has attributes that differ between instances, but are not a layout."""

    identifiers, history = itertools.count(), []

    def __init__(self):
        self.identifier, self.start_time = next(self.identifiers), time.perf_counter()
        self.port, self.load_seconds = random.randrange(2000, 60000), random.random()
        self.log_path, self.best_reward = tempfile.mktemp(), -1.0
        self.is_rare = random.random() < 0.5

    def reset(self, **options):
        self.is_rare = random.random() < 0.1
        return super().reset(**options)

    def sample_reward(self):
        reward = super().sample_reward() + self.is_rare
        self.best_reward = max(self.best_reward, reward)
        self.history.append((self.identifier, self.start_time, self.port, self.log_path))
        return reward


@pytest.mark.parametrize(
    "env",
    [
        UsesGlobalGenerator,
        SeedsGlobalGenerator,
        SamplesSharedSpace,
        HasIdentifiers,
        lambda: gymnasium.make("FrozenLake-v1", desc=generate_random_map(8, seed=0)),
        lambda: gymnasium.make("Blackjack-v1"),
        lambda: gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1")),
    ],
)
def test_independent_instances_are_accepted(env):
    for _ in range(5):
        scores = evaluate(lambda obs: 0, env, seeds=1, episodes=1).eval_return
        assert np.isfinite(scores).all()


def test_checks_restore_the_global_generators():
    numpy_state, python_state = np.random.get_state()[1].copy(), random.getstate()
    make_train(SHORT, env=Walk)
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)
    assert random.getstate() == python_state
