"""Runs that earlier releases stored still load and resume, with no loss of data.

The expected numbers come from the release that wrote each run.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from gym_envs import FrameStack
from helpers import assert_same, make_test_algorithm, make_test_program

from purejaxdqn import Config, InputError, load_policy, load_run, resume
from purejaxdqn.config.parsing import read_settings
from purejaxdqn.envs.gymnax import seaquest
from purejaxdqn.storage.checkpoint import load_checkpoint
from purejaxdqn.storage.initial_params import load_initial_params
from purejaxdqn.storage.migrations import GAME_PREFIX, upgrade_checkpoint
from purejaxdqn.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("blank_learning_curve")

STORED_RUNS = Path(__file__).parents[1] / "stored_runs"


def copy_stored_run(name, parent, new_name="run"):
    return shutil.copytree(STORED_RUNS / name, parent / new_name)


def make_stored_program(name):
    return make_test_program(RunDirectory(STORED_RUNS / name).read_record().config)


def read_raw_arrays(name):
    """Return the arrays of a stored run's checkpoint, without any migration."""
    (path,) = (STORED_RUNS / name).glob("checkpoints/*/arrays")
    return ocp.PyTreeCheckpointer().restore(path)


def load_upgraded_state(name, program):
    return load_checkpoint(STORED_RUNS / name / "checkpoints", program, program.config).state


@pytest.mark.parametrize("name", sorted(path.name for path in STORED_RUNS.glob("format_[12]*")))
def test_formats_1_and_2_load_without_best_params(name):
    result = load_run(STORED_RUNS / name)
    assert np.isnan(result.initial_return).all()
    with pytest.raises(InputError, match="has no `best` weights"):
        load_policy(result, best=True)


def test_format_1_loads_result_and_policy(tmp_path):
    directory = copy_stored_run("format_1", tmp_path)
    result, summary = resume(directory), json.loads((directory / "summary.json").read_text())
    assert result.config == Config(**read_settings(directory / "config.toml"))
    assert result.eval_return.tolist() == summary["eval_return"]
    assert (result.env_steps, result.updates, result.target_syncs) == (2_000, 450, 20)
    assert np.isnan(result.metrics.true_value).all()
    q_values = load_policy(directory, seed=1).q_values([0.1, -0.2, 0.05, 0.3])
    np.testing.assert_allclose(q_values, [8.569618, 8.447268], rtol=1e-5)


def test_format_1_resumes(tmp_path):
    directory = copy_stored_run("format_1", tmp_path)
    stored_params = load_run(directory).params
    stored_frame = pd.read_csv(directory / "metrics.csv")
    # One more step has no update, so the parameters must be unchanged.
    assert_same(resume(directory, total_steps=2_001, progress=False).params, stored_params)
    extended = resume(directory, total_steps=2_100, progress=False)
    assert extended.updates == 475
    # The tolerance is wide because that release sampled different batches.
    np.testing.assert_allclose(extended.metrics.loss[:, -1], [3.03839, 3.94402], rtol=0.3)
    frame = pd.read_csv(directory / "metrics.csv")
    pd.testing.assert_frame_equal(frame.loc[stored_frame.index, stored_frame.columns], stored_frame)


def test_format_2_resumes_with_pixels_priorities_and_noise(tmp_path):
    directory = copy_stored_run("format_2", tmp_path)
    q_values = load_policy(directory, seed=1).q_values(np.ones((10, 10, 4)))
    np.testing.assert_allclose(q_values[:3], [0.355855, 0.440396, 0.322712], rtol=1e-5)
    extended = resume(directory, total_steps=430, progress=False)
    assert extended.updates == 390
    np.testing.assert_allclose(extended.metrics.loss[:, -1], [0.126935, 0.125891], rtol=0.3)


def test_format_3_resumes_with_the_same_losses(tmp_path):
    directory = copy_stored_run("format_3", tmp_path)
    q_values = load_policy(directory, seed=1).q_values(np.ones((10, 10, 4)))
    np.testing.assert_allclose(q_values[:3], [0.105327, 0.327237, 0.218192], rtol=1e-5)
    extended = resume(directory, total_steps=430, progress=False)
    np.testing.assert_allclose(extended.metrics.loss[:, -1], [0.125101, 0.190914], rtol=1e-3)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_upgrade_preserves_every_array(name):
    program, raw_arrays = make_stored_program(name), read_raw_arrays(name)
    arrays = program.flatten_checkpoint(load_upgraded_state(name, program))
    for key, array in arrays.items():
        if not key.startswith(("streams.", "best.", "initial_return")):  # the upgrade creates these
            assert_same(array, raw_arrays[f"state.{key}"])
    assert not arrays["best.step"].any()
    assert np.isneginf(arrays["best.score"]).all()
    streams = np.concatenate([array for key, array in arrays.items() if key.startswith("streams.")])
    assert len(np.unique(streams, axis=0)) == len(streams)


def test_upgrade_applies_target_syncs_that_precede_the_next_update():
    # The checkpoint is at step 2,000, and the next update is at step 2,004.
    program, raw_arrays = make_stored_program("format_1"), read_raw_arrays("format_1")
    online_key, target_key = "state.learner.online.head.kernel", "state.learner.target.head.kernel"
    raw_arrays[target_key] = np.zeros_like(raw_arrays[target_key])
    for target_every, expected_key in ((2_003, online_key), (2_004, target_key)):
        config = program.config.replace(target_every=target_every)
        arrays = upgrade_checkpoint(raw_arrays, program, config)
        assert_same(arrays[target_key], raw_arrays[expected_key])


def test_format_2_kernels_are_padded_and_resume_under_bracketed_path(tmp_path):
    """Release 0.2.0 wrote this run under such a path, and so misplaced Orbax's manifest."""
    directory = copy_stored_run("format_2_image", tmp_path, "lr[1]")
    periods = np.array([3, 5]).reshape(2, 1, 1, 1)
    obs = np.arange(2 * 16 * 14 * 3).reshape(2, 16, 14, 3) % periods == 0
    expected = [
        [0.073539, -0.037836, -0.111343, 0.166769],
        [0.07011, -0.035389, -0.130123, 0.177474],
    ]
    np.testing.assert_allclose(load_policy(directory).q_values(obs), expected, atol=1e-6)
    extended = resume(directory, total_steps=401, progress=False)  # this step has no update
    assert extended.params["conv_0"]["kernel"].shape == (1, 4 * 4 * 3, 2)
    np.testing.assert_allclose(load_policy(directory).q_values(obs), expected, atol=1e-6)


def test_format_2_seaquest_resumes_with_all_entities(tmp_path):
    name = "format_2_seaquest"
    program = make_stored_program(name)
    episodes = jax.tree.map(lambda x: x[0], load_upgraded_state(name, program).actors.episode)
    games, env = episodes.env_state.game, make_test_algorithm(program.config).agent.env
    obs = jax.jit(jax.vmap(lambda game: env.env.game.get_obs(game, env.params)))(games)
    assert_same(obs > 0, episodes.obs)
    is_channel_used = np.any(obs, axis=(0, 1, 2))
    assert np.delete(is_channel_used, seaquest.RESCUED).all()

    # A submarine's two timers are not visible in the observation, so compare their sums.
    expected_sums = read_raw_arrays(name)[f"{GAME_PREFIX}e_subs"][0, ..., 3:].sum(axis=1).T
    is_submarine = games.enemies.kind == seaquest.SUBMARINE
    for timers, expected in zip(games.enemies[-2:], expected_sums, strict=True):
        assert_same(timers.sum(axis=1, where=is_submarine), expected)
    assert resume(copy_stored_run(name, tmp_path), total_steps=160, progress=False).updates == 38


def test_format_3_frame_stack_keeps_its_flat_network(tmp_path):
    directory = copy_stored_run("format_3_frame_stack", tmp_path)
    q_values = load_policy(directory, env=FrameStack).q_values(np.arange(120).reshape(2, 4, 5, 3))
    np.testing.assert_allclose(q_values, [-3.142576, -4.453265], rtol=1e-5)
    for total_steps in (130, 140):  # the second resumes from a checkpoint of this release
        extended = resume(directory, env=FrameStack, total_steps=total_steps, progress=False)
    assert extended.updates == 20
    assert "conv_0" not in extended.params


def test_format_3_iqn_keeps_its_late_merge(tmp_path):
    """Its convolution and its hidden layer both have 8 outputs, so either merge fits its shapes."""
    directory = copy_stored_run("format_3_iqn", tmp_path)
    obs = np.float32(np.arange(48).reshape(1, 4, 4, 3) % 3 == 0)
    expected = [[-0.03821163, -0.17482415, 0.00226038, 0.0559945]]
    policy = load_policy(directory)
    (exported,) = onnxruntime.InferenceSession(policy.to_onnx()).run(None, {"obs": obs})
    resume(directory, total_steps=121, progress=False)  # this step has no update
    for q_values in (policy.q_values(obs), exported, load_policy(directory).q_values(obs)):
        np.testing.assert_allclose(q_values, expected, atol=1e-6)
    extended = resume(directory, total_steps=128, progress=False)
    assert extended.updates == 22 and extended.config.iqn_late_merge


def test_init_from_requires_the_same_iqn_merge():
    directory = STORED_RUNS / "format_3_iqn"
    config = load_run(directory).config.replace(init_from=directory)
    assert_same(load_initial_params(make_test_program(config)), load_run(directory).params)
    with pytest.raises(InputError, match="`init_from` has `iqn_late_merge` True"):
        load_initial_params(make_test_program(config.replace(iqn_late_merge=False)))
