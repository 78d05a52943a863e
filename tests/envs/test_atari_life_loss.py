"""`terminal_on_life_loss` changes the training targets, and neither the games nor their scores."""

import jax
import numpy as np
import pytest
from helpers import assert_same, make_test_algorithm, train_until

from purejaxdqn import Config, Hyper, InputError, resume, run
from purejaxdqn.algorithms.evaluation import evaluate_greedy
from purejaxdqn.algorithms.state import EpisodeSums
from purejaxdqn.config import tuned_presets
from purejaxdqn.envs.atari.emulator import Emulator
from purejaxdqn.replay.uniform import SampleInputs

# With random actions, a game of five lives lasts about 180 steps.
BREAKOUT = Config(
    env="ALE/Breakout-v5",
    terminal_on_life_loss=True,
    seeds=1,
    total_steps=600,
    num_envs=2,
    encoder="light",
    hidden=(8,),
    buffer_size=600,
    batch_size=4,
    n_step=3,
    gamma=0.5,
    learning_starts=200,
    train_every=20,
    eps_end=1,
    log_every=300,
    eval_every=0,
    eval_episodes=1,
    eval_epsilon=1,
)


@pytest.fixture
def steps_by_emulator(monkeypatch):
    """Each emulator's steps, as (observation, reward, terminated, lives afterwards)."""
    steps, original_step = {}, Emulator.step

    def record_step(self, action):
        result = obs, reward, terminated, _, info = original_step(self, action)
        steps.setdefault(self, []).append((obs, reward, terminated, info["lives"].item()))
        return result

    monkeypatch.setattr(Emulator, "step", record_step)
    return steps


def find_lost_lives(terminated, lives):
    previous_lives = np.where(np.append(True, terminated[:-1]), 5, np.append(5, lives[:-1]))
    return lives < previous_lives


def test_targets_end_at_lost_life_and_episodes_are_whole_games(steps_by_emulator):
    algorithm, hyper = make_test_algorithm(BREAKOUT), Hyper.of(BREAKOUT)
    replay = algorithm.agent.replay

    @jax.jit
    def train_and_sample(key):
        state = train_until(algorithm, hyper, algorithm.init(key), 600)
        inputs = SampleInputs(jax.numpy.arange(600), 600)
        return replay.sample(state.replay, inputs, hyper), state.actors.sums

    batch, sums = jax.device_get(train_and_sample(jax.random.key(0)))
    algorithm.agent.env.lifecycle.close()

    assert len(steps_by_emulator) == 2
    for env_index, steps in enumerate(steps_by_emulator.values()):
        stacks, rewards, terminated, lives = map(np.array, zip(*steps, strict=True))
        is_terminal = terminated | find_lost_lives(terminated, lives)
        assert terminated.any() and is_terminal.sum() >= 5 * terminated.sum()
        for step in range(297):
            last = next((t for t in range(step, step + 2) if is_terminal[t]), step + 2)
            row, count = 2 * step + env_index, last - step + 1
            assert batch.reward[row] == rewards[step : last + 1].clip(0, 1) @ 0.5 ** np.arange(
                count
            )
            assert batch.discount[row] == (0 if is_terminal[last] else 0.5**count)
            assert terminated[last] or (batch.next_obs[row] == stacks[last]).all()
            assert terminated[step] or (batch.obs[row + 2] == stacks[step]).all()
        length = np.flatnonzero(terminated)[-1] + 1
        expected = EpisodeSums(terminated.sum(), rewards[:length].sum(), length)
        assert EpisodeSums(*sums[env_index]) == expected


def test_evaluation_scores_whole_game_and_true_value_ends_at_lost_life(steps_by_emulator):
    agent = make_test_algorithm(BREAKOUT.replace(env="ALE/SpaceInvaders-v5")).agent
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), agent.q_function.param_shapes)

    @jax.jit
    def evaluate(key):
        return evaluate_greedy(agent.q_function, agent.env, params, key, 1, 1.0, epsilon=1)

    scores = jax.device_get(evaluate(jax.random.key(0)))
    agent.env.lifecycle.close()

    (steps,) = steps_by_emulator.values()
    _, rewards, terminated, lives = map(np.array, zip(*steps, strict=True))
    assert terminated[-1] and scores.mean_return == rewards.sum()
    life_rewards = np.split(rewards.clip(0, 1), np.flatnonzero(np.diff(lives) < 0) + 2)
    assert sum(x.any() for x in life_rewards) > 1
    true_values = np.concatenate([x[::-1].cumsum() for x in life_rewards])
    assert scores.true_value == pytest.approx(true_values.mean())


def test_resumed_run_is_bitwise_identical(tmp_path, caplog):
    uninterrupted = run(BREAKOUT, progress=False)
    run(BREAKOUT, total_steps=300, out=tmp_path, keep_state=True, progress=False)
    resumed = resume(tmp_path, total_steps=600, progress=False)
    assert_same(resumed.params, uninterrupted.params)
    assert_same(resumed.metrics.episode_return, uninterrupted.metrics.episode_return)
    assert_same(resumed.eval_return, uninterrupted.eval_return)
    assert not caplog.text


def test_setting_is_rejected_outside_atari(command):
    status, _, stderr = command("train", "--terminal-on-life-loss")
    assert status == 2 and "--env is not an Atari game" in stderr


def test_dataset_disables_preset_value_and_rejects_explicit_one(monkeypatch):
    monkeypatch.setitem(tuned_presets.ATARI, "terminal_on_life_loss", True)
    config = Config.from_preset(env=BREAKOUT.env)
    assert config.terminal_on_life_loss
    assert not config.replace(dataset="logs.npz").terminal_on_life_loss
    with pytest.raises(InputError, match="does not record lives"):
        BREAKOUT.replace(dataset="logs.npz")
