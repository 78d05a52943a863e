"""Modes, difficulties and RAM, compared with ALE's own environments, and the preset "nature"."""

import io

import ale_py  # noqa: F401 (the import registers the games)
import gymnasium
import numpy as np
import onnxruntime
import pytest
from helpers import assert_same
from PIL import Image

from purejaxdqn import Config, evaluate, load_policy, resume, run
from purejaxdqn.envs.atari.emulator import Emulator
from purejaxdqn.envs.factory import make_env
from purejaxdqn.policy import animation

BREAKOUT = "ALE/Breakout-v5"
NATURE_PARAMS = {"repeat_action_probability": 0, "noop_max": 30}


@pytest.mark.parametrize(
    ("env_id", "params"),
    [
        (BREAKOUT, {"render_mode": "rgb_array"}),  # two games end
        ("ALE/Carnival-v5", {"frameskip": 5, "full_action_space": True}),  # it has 214 rows
        ("ALE/Seaquest-v5", {"use_fire_reset": True, "repeat_action_probability": 0}),
    ],
)
def test_default_difficulty_matches_vector_environment(env_id, params):
    expected, actual = Emulator(env_id, **params), Emulator(env_id, difficulty=0, **params)
    assert expected.is_asynchronous and not actual.is_asynchronous
    assert actual.action_names == expected.action_names
    np.testing.assert_array_equal(actual.reset(seed=3)[0], expected.reset(seed=3)[0])
    game_count = 0
    for action in np.random.default_rng(0).integers(actual.action_space.n, size=450):
        (obs, *result, info), (expected_obs, *expected_result, expected_info) = (
            emulator.step(action) for emulator in (actual, expected)
        )
        np.testing.assert_array_equal(obs, expected_obs)
        assert result == expected_result and actual.has_lost_life == expected.has_lost_life
        assert all(info[name] == expected_info[name] for name in info)
        if result[1]:
            game_count += 1
            np.testing.assert_array_equal(actual.reset()[0], expected.reset()[0])
        elif actual.render_mode:
            np.testing.assert_array_equal(actual.render(), expected.render())
    assert game_count or env_id != BREAKOUT


def test_ram_mode_and_difficulty_match_registered_environment():
    params = {"obs_type": "ram", "mode": 12, "difficulty": 1}
    emulator, reference = Emulator(BREAKOUT, **params), gymnasium.make(BREAKOUT, **params)
    first_obs, _ = emulator.reset(seed=7)
    for changed in ({"mode": None}, {"difficulty": None}):
        other = Emulator(BREAKOUT, **params | changed)
        other.reset(seed=7)
        emulator.reset(seed=7)
        assert any((other.step(1)[0] != emulator.step(1)[0]).any() for _ in range(10))
    assert_same(emulator.reset(seed=7)[0], first_obs)

    reference.reset()
    reference.unwrapped.ale.setInt("random_seed", 7)  # `reset(seed=7)` would hash the seed
    reference.unwrapped.load_game()
    reference.unwrapped.ale.reset_game()
    rng, terminated = np.random.default_rng(0), False
    while not terminated:
        action = int(rng.integers(4))
        ram, reward, terminated, _, _ = reference.step(action)
        obs, *result, _ = emulator.step(action)
        assert result == [reward, terminated, False]
        assert terminated or (obs == ram).all()


def test_noop_count_is_inclusive_and_determined_by_seed():
    emulator = Emulator(BREAKOUT, obs_type="ram", noop_max=2)

    def count_noops(seed):
        emulator.reset(seed)
        return emulator.step(0)[-1]["episode_frame_number"].item() - 4

    counts = [count_noops(seed) for seed in [0, *[None] * 29]]
    assert set(counts) == {0, 1, 2}
    assert [count_noops(seed) for seed in [0, *[None] * 9]] == counts[:10]


def test_default_time_limit_is_30_minutes_at_any_frameskip():
    assert make_env(BREAKOUT, {}).spec.time_limit == 27_000
    assert make_env(BREAKOUT, {"frameskip": 5}).spec.time_limit == 21_600


@pytest.mark.parametrize("preset", ["tuned", "rainbow", "pqn", "nature", "offline"])
def test_ram_presets_have_dense_network_and_single_frame(preset):
    config = Config.from_preset(preset, env=BREAKOUT, env_params={"obs_type": "ram"})
    assert (config.hidden, config.frame_stack, config.normalize_obs) == ((256, 256), 1, True)
    assert config.encoder == Config.encoder and "stack" not in config.algorithm


def test_ram_run_resumes_evaluates_exports_and_renders(tmp_path, monkeypatch, caplog):
    config = Config(
        env=BREAKOUT,
        env_params={"obs_type": "ram", "mode": 4, "max_steps_in_episode": 70},
        terminal_on_life_loss=True,
        frame_stack=2,
        seeds=1,
        total_steps=300,
        hidden=(8,),
        batch_size=4,
        learning_starts=50,
        log_every=150,
        eval_every=0,
        eval_episodes=1,
        eval_epsilon=0.5,
    )
    uninterrupted = run(config, progress=False)
    run(config, total_steps=150, out=tmp_path, keep_state=True, progress=False)
    assert_same(resume(tmp_path, total_steps=300, progress=False).params, uninterrupted.params)
    assert uninterrupted.params["hidden_0"]["kernel"].shape == (1, 2 * 128, 8)
    assert not caplog.text

    policy = load_policy(tmp_path)
    assert_same(*(evaluate(subject, episodes=1).eval_return for subject in (tmp_path, policy)))
    ram = np.arange(128, dtype=np.float32)[None]
    session = onnxruntime.InferenceSession(policy.to_onnx())
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    exported, _ = session.run(None, {"obs": ram, "state": state})
    np.testing.assert_allclose(exported, policy.q_values(ram), atol=1e-5)

    monkeypatch.setattr(animation, "MAX_FRAMES", 2)
    with Image.open(io.BytesIO(animation.render_episode(policy).gif)) as gif:
        scene = np.array(gif.convert("RGB"))[:, : -animation.PANEL_WIDTH]
    assert np.ptp(scene, axis=2).any()  # it is in colour


def test_nature_preset_has_published_protocol():
    config = Config.from_preset("nature", env=BREAKOUT)
    assert config.env_params == NATURE_PARAMS and config.terminal_on_life_loss
    assert config.scored_env_params == NATURE_PARAMS | {"max_steps_in_episode": 5 * 60 * 60 // 4}
    assert (config.eval_epsilon, config.eval_episodes) == (0.05, 30)


def test_user_params_merge_with_those_of_nature_preset():
    config = Config.from_preset("nature", env=BREAKOUT, env_params={"mode": 4, "noop_max": 5})
    assert config.env_params == NATURE_PARAMS | {"mode": 4, "noop_max": 5}
    assert hash(config) == hash(Config.from_stored(config.as_dict()))
    assert config.replace(env_params={}).env_params == NATURE_PARAMS
    evaluated = config.replace(eval_env_params={"mode": 8})
    assert evaluated.eval_env_params == {"mode": 8, "max_steps_in_episode": 4_500}
    limited = config.replace(env_params={"max_steps_in_episode": 100})
    assert limited.scored_env_params["max_steps_in_episode"] == 100


def test_nature_preset_passes_no_atari_params_to_other_environments():
    config = Config.from_preset("nature", env=BREAKOUT)
    custom = config.replace(env="my_games:Pong")
    assert not (custom.env_params or custom.eval_env_params or custom.terminal_on_life_loss)
    assert not config.replace(eval_env="my_games:Pong").scored_env_params
