"""Atari: the protocol, compared with ALE's registered environment, and short end-to-end runs."""

import io
import subprocess
import sys

import ale_py  # noqa: F401 (the import registers the games)
import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from helpers import assert_same, make_test_algorithm, make_test_program, train_until
from PIL import Image

from purejaxdqn import Config, Hyper, InputError, evaluate, load_policy, make_train, resume, run
from purejaxdqn.algorithms.state import EpisodeSums, count_bytes
from purejaxdqn.envs.atari import adapter as atari
from purejaxdqn.envs.atari.emulator import Emulator
from purejaxdqn.envs.factory import make_env
from purejaxdqn.networks.q_function import PolicyState
from purejaxdqn.policy import animation
from purejaxdqn.policy.player import Player
from purejaxdqn.replay.uniform import SampleInputs
from purejaxdqn.runtime import machine
from purejaxdqn.runtime.layout import plan_layout

INVADERS = "ALE/SpaceInvaders-v5"  # it has three lives, and each reward is a multiple of 5
TIME_LIMIT = 70
SHORT = Config(
    env=INVADERS,
    env_params={"max_steps_in_episode": TIME_LIMIT},
    seeds=2,
    total_steps=600,
    num_envs=2,
    encoder="light",
    hidden=(8,),
    normalize_obs=True,
    subtract_background=True,
    buffer_size=200,
    batch_size=4,
    n_step=2,
    learning_starts=100,
    train_every=4,
    eps_decay_steps=300,
    log_every=300,
    eval_every=0,
    eval_episodes=2,
)


def train_agent(config):
    """Return the agent of `config`, and its state after `config.total_steps`."""
    algorithm, hyper = make_test_algorithm(config), Hyper.of(config)

    @jax.jit
    def train(key):
        return train_until(algorithm, hyper, algorithm.init(key), config.total_steps)

    state = jax.block_until_ready(train(jax.random.key(0)))
    algorithm.agent.env.lifecycle.close()
    return algorithm.agent, state


def test_episode_matches_registered_environment():
    """This covers the frame skip, sticky actions, unclipped rewards and the loss of a life."""
    emulator, reference = Emulator(INVADERS, render_mode="rgb_array"), gymnasium.make(INVADERS)
    emulator.reset(seed=7)
    reference.reset()
    reference.unwrapped.ale.setInt("random_seed", 7)  # `reset(seed=7)` would hash the seed
    reference.unwrapped.load_game()
    reference.unwrapped.ale.reset_game()
    rng, lives, rewards, terminated = np.random.default_rng(0), set(), set(), False
    while not terminated:
        action = int(rng.integers(6))
        frame, reward, terminated, _, info = reference.step(action)
        assert emulator.step(action)[1:4] == (reward, terminated, False)
        assert terminated or (emulator.render() >= frame).all()  # the maximum of two frames
        lives.add(info["lives"])
        rewards.add(reward)
    assert lives >= {3, 2, 1} and max(rewards) > 1


def test_replay_buffer_holds_frame_stacks_and_clipped_rewards(monkeypatch):
    monkeypatch.setattr(atari, "MIN_STEPS_PER_SEED", 100)
    steps_by_emulator, original_step = {}, Emulator.step

    def record_step(self, action):
        result = obs, reward, *_ = original_step(self, action)
        steps_by_emulator.setdefault(self, []).append((action, obs, reward))
        return result

    monkeypatch.setattr(Emulator, "step", record_step)
    config = SHORT.replace(n_step=1, buffer_size=600, learning_starts=590, eps_end=1)
    agent, state = train_agent(config)
    inputs = SampleInputs(np.arange(600), 600)
    batch = jax.device_get(jax.jit(agent.replay.sample)(state.replay, inputs, Hyper.of(config)))

    interleaved = [step for pair in zip(*steps_by_emulator.values(), strict=True) for step in pair]
    actions, stacks, rewards = map(np.array, zip(*interleaved, strict=True))
    assert rewards.max() > 1
    assert_same((batch.action, batch.next_obs, batch.reward), (actions, stacks, rewards.clip(0, 1)))
    episode_steps = np.arange(600) // config.num_envs % TIME_LIMIT
    is_first, is_last = episode_steps == 0, episode_steps == TIME_LIMIT - 1
    assert not batch.obs[is_first, :3].any() and batch.obs[is_first, 3].any(axis=(1, 2)).all()
    assert_same(batch.obs[~is_first], stacks[np.flatnonzero(~is_first) - config.num_envs])
    assert (batch.discount > 0).all()  # the time limit truncates
    sums = EpisodeSums(*np.sum(state.actors.sums, axis=0))
    assert sums.episode_return == rewards[: 8 * TIME_LIMIT].sum()  # 8 episodes have ended
    assert len({stack.tobytes() for stack in stacks[is_last]}) == 8


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atari, "MIN_STEPS_PER_SEED", 200)
        yield run(SHORT, out=tmp_path_factory.mktemp("atari"), progress=False)


def test_resumed_run_matches_uninterrupted_run(uninterrupted, tmp_path, caplog):
    """It stops in the third episode after a seeded reset, and resumes past the next one."""
    run(SHORT, total_steps=300, out=tmp_path, keep_state=True, progress=False)
    resumed = resume(tmp_path, total_steps=600, progress=False)
    assert_same(resumed.params, uninterrupted.params)
    assert_same(resumed.eval_return, uninterrupted.eval_return)
    assert_same(resumed.metrics.episode_return, uninterrupted.metrics.episode_return)
    assert not caplog.text
    assert np.ptp(uninterrupted.params["head"]["bias"], axis=0).all()


def test_policy_evaluates_exports_and_renders(uninterrupted, monkeypatch):
    policy = load_policy(uninterrupted.folder, seed=0)
    run_scores = evaluate(uninterrupted.folder, episodes=2).eval_return
    policy_scores = evaluate(policy, episodes=2).eval_return
    assert_same(run_scores[0], policy_scores[0])

    obs = np.random.default_rng(0).integers(256, size=(2, 4, 84, 84)).astype(np.float32)
    (exported,) = onnxruntime.InferenceSession(policy.to_onnx()).run(None, {"obs": obs})
    np.testing.assert_allclose(exported, policy.q_values(obs), atol=1e-5)

    monkeypatch.setattr(animation, "MAX_FRAMES", 3)
    with Image.open(io.BytesIO(animation.render_episode(policy).gif)) as gif:
        scene = np.array(gif.convert("RGB"))[:, : -animation.PANEL_WIDTH]
        assert gif.n_frames == 3
    assert np.ptp(scene, axis=2).any()  # it is in colour


def test_step_begins_before_update_and_completes_once(monkeypatch):
    calls = []

    def record_calls(method):
        def call_method(*arguments):
            calls.append(method.__name__)
            return method(*arguments)

        return call_method

    for name in ("begin_step", "step"):
        monkeypatch.setattr(Emulator, name, record_calls(getattr(Emulator, name)))
    _, state = train_agent(SHORT.replace(num_envs=1, total_steps=104))
    assert state.update_count == 1
    assert calls.count("step") == 104
    # `step` calls `begin_step` itself, and then the agent begins the next step.
    assert calls[-3:] == ["step", "begin_step", "begin_step"]


def test_recurrent_agent_stores_the_carry_before_each_single_frame():
    config = SHORT.replace(
        recurrent=True, frame_stack=1, normalize_obs=False, total_steps=160, learning_starts=156,
        sequence_length=4, lr=1e-20,
    )  # fmt: skip
    agent, state = train_agent(config)
    transitions = agent.replay.read(state.replay, np.arange(160))
    carries, is_first = state.replay.carries[:160], np.zeros(160, bool)

    _, after = jax.jit(agent.q_function.observe)(
        state.params, PolicyState(carry=carries), transitions.obs, is_first
    )

    assert transitions.obs.shape[1:] == (1, 84, 84)
    assert transitions.done.sum() == 2
    # An environment's very first action is a no-op, for which the agent observes nothing.
    expected = np.where(transitions.done[:, None], 0, after.carry)[2:-2]
    np.testing.assert_allclose(carries[4:], expected, atol=1e-6)


def test_evaluation_returns_are_unclipped():
    env = make_env(INVADERS, {"max_steps_in_episode": 200})
    returns = Player(env).play_episodes(lambda obs, _: [1] * len(obs), jax.random.key(0), 2)
    env.lifecycle.close()
    assert (returns >= 5).all() and not (returns % 5).any()


def test_vmap_over_one_key_clones_emulators():
    config = SHORT.replace(total_steps=200, eps_decay_steps=1, eval_episodes=1)
    train, hyper = make_train(config), Hyper.of(config)
    train_each = jax.vmap(lambda eps: train(jax.random.key(0), hyper._replace(eps_end=eps)))
    losses = jax.jit(train_each)(np.float32([1, 1, 0])).metrics.loss
    first_loss, second_loss, greedy_loss = np.asarray(losses)[:, -1].tolist()
    assert first_loss == pytest.approx(second_loss, rel=1e-5)
    assert first_loss != pytest.approx(greedy_loss, rel=1e-3)


def test_nature_preset_has_published_network_and_7_gb_buffer(monkeypatch):
    config = Config.from_preset("nature", env="ALE/Pong-v5")
    program = make_test_program(config)
    assert program.param_count == 8_224 + 32_832 + 36_928 + 1_606_144 + 3_078
    assert count_bytes(program.checkpoint_shapes.replay) == pytest.approx(7.1e9, rel=0.01)
    monkeypatch.setattr(machine, "get_free_host_bytes", lambda: 7 * 10**9)
    with pytest.raises(InputError, match=r"needs about \d.\d GB of memory"):
        run(config)
    with pytest.raises(InputError, match=r"needs about 1[45].\d GB of memory"):
        plan_layout(program, True)


def test_nature_network_result_is_independent_of_seed_count():
    config = SHORT.replace(
        encoder="nature", normalize_obs=False, total_steps=140, batch_size=16, eval_episodes=1
    )
    one_seed, two_seeds = (run(config, seeds=seeds, progress=False) for seeds in (1, 2))
    assert one_seed.metrics.loss[0, -1] > 0
    assert_same(one_seed.params, jax.tree.map(lambda x: x[:1], two_seeds.params))


@pytest.mark.parametrize("preset", ["rainbow", "pqn"])
def test_other_presets_use_light_encoder_and_two_seeds(preset):
    config = Config.from_preset(preset, env=INVADERS)
    assert (config.encoder, config.seeds, config.eval_every) == ("light", 2, 0)


@pytest.mark.parametrize("env_id", ["ale/pong-V5", "ale_py:ALE/Pong-v5"])
def test_id_ignores_case_and_module_prefix(env_id):
    assert Config.from_preset(env=env_id) == Config.from_preset(env="ALE/Pong-v5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env PongNoFrameskip-v4", "did you mean ALE/Pong-v5?"),
        ("--env Pong-v4", "did you mean ALE/Pong-v5?"),
        ("--env ale_py:Pong-v4", "did you mean ALE/Pong-v5?"),
        ("--env ALE/Pong", "did you mean ALE/Pong-v5?"),
        ("--env ALE/Breakuot-v5", "did you mean ALE/Breakout-v5?"),
        ("--env ALE/Chess-v5", "VideoChess"),
        ("--env ALE/Pong-v5 --env-param frameskip=1", "frameskip must be an integer from 2"),
        ("--env ALE/Pong-v5 --env-param maxpool=false", "has no maxpool"),
        ("--env ALE/Pong-v5 --env-param mode=2", "mode must be one of [0, 1] in this game"),
        ("--env ALE/Pong-v5 --env-param difficulty=true", "must be one of [0, 1, 2, 3]"),
        ("--env ALE/Pong-v5 --env-param obs_type=rgb", "must be grayscale or ram"),
        ("--env ALE/Pong-v5 --env-param obs_type=ram --encoder light", "no image observations"),
        ("--env ALE/Pong-v5 --env-param repeat_action_probability=25", "from 0 to 1"),
        ("--env ALE/Pong-v5 --env-param noop_max=1.5", "must be an integer"),
        ("--env ALE/Pong-v5 --env-param full_action_space=maybe", "true or false"),
        ("--env ALE/Pong-v5 --channels 8", "would change nothing"),
        ("--env Breakout-MinAtar --encoder nature", "10 × 10"),
        ("--preset nature", "is for Atari"),
    ],
)
def test_invalid_flags_are_rejected_with_cause(command, flags, message):
    status, _, stderr = command("train", *flags.split())
    assert status == 2 and message in stderr


def test_missing_ale_py_error_has_install_command():
    script = (
        "import sys; sys.modules['ale_py'] = None; from purejaxdqn.cli.main import main;"
        "sys.exit(main(['train', '--env', 'ALE/Pong-v5']))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 2 and "pip install ale_py" in process.stderr


def collect_early_observations(env_id, step_count, episode_count, **params):
    """Return the distinct observations after `step_count` no-ops in evaluation episodes."""
    params |= {"repeat_action_probability": 0, "max_steps_in_episode": step_count + 1}
    observations = []

    def record_and_idle(obs):
        observations.append(obs.tobytes())
        return 0

    scores = evaluate(record_and_idle, env_id, env_params=params, seeds=1, episodes=episode_count)
    assert scores.episodes == episode_count
    return set(observations[-episode_count:])


def test_evaluation_starts_vary_like_unseeded_resets():
    emulator = Emulator("ALE/Assault-v5", repeat_action_probability=0)
    emulator.reset(seed=0)
    training_observations = set()
    for _ in range(atari.START_COUNT):
        for _ in range(60):
            obs, *_ = emulator.step(0)
        training_observations.add(obs.tobytes())
        emulator.reset()
    evaluation_observations = collect_early_observations("ALE/Assault-v5", 60, 8)
    assert len(evaluation_observations) > 1
    assert evaluation_observations <= training_observations


def test_noop_max_is_inclusive():
    assert len(collect_early_observations("ALE/Pong-v5", 30, 12, noop_max=1)) == 2
