import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
from helpers import flip_bit
from numpy_dqn import compute_forward_pass
from PIL import Image
from safetensors.numpy import load_file

from purejaxdqn import Config, InputError, evaluate, load_policy
from purejaxdqn.policy.loader import make_policy

OBS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def test_q_values_match_stored_weights(finished):
    weights = load_file(finished.folder / "policies.safetensors")
    names = ("hidden_0", "hidden_1", "head")
    layers = [(weights[f"{name}.kernel"][2], weights[f"{name}.bias"][2]) for name in names]
    q = compute_forward_pass(layers, OBS)[1]

    policy = load_policy(finished.folder, seed=2)
    np.testing.assert_allclose(policy.q_values(OBS), q, atol=1e-4)
    assert policy(OBS).tolist() == q.argmax(axis=1).tolist()
    assert repr(policy(OBS[0].tolist())) == str(q[0].argmax())


def test_load_policy_selects_best_seed_without_metrics_file(finished, run_copy):
    (run_copy / "metrics.csv").unlink()
    assert finished.eval_return[load_policy(run_copy).seed] == finished.eval_return.max()


def test_load_policy_rejects_diverged_seed(finished):
    with pytest.raises(InputError, match="diverged"):
        load_policy(dataclasses.replace(finished, eval_return=np.array([np.nan, 9, 8])), seed=0)


def test_load_policy_rejects_corrupt_weights(run_copy):
    flip_bit(run_copy / "policies.safetensors")
    with pytest.raises(InputError, match="safetensors is damaged"):
        load_policy(run_copy)


@pytest.mark.parametrize("obs", [np.zeros(3), np.zeros((2, 2, 4)), 0.5, [0, 0, np.nan, 0]])
def test_policy_rejects_invalid_observation(finished, obs):
    with pytest.raises(InputError, match="observation"):
        load_policy(finished)(obs)


def test_evaluate_uses_held_out_episodes(finished):
    returns = evaluate(finished, episodes=finished.config.eval_episodes).eval_return
    assert returns.tolist() != finished.eval_return.tolist()


def test_gymnax_and_gymnasium_scores_agree(command, finished):
    gymnax_scores, gymnasium_scores = (
        json.loads(command("evaluate", finished.folder, "--episodes=1e3", "--json", *flags)[1])
        for flags in ([], ["--gymnasium"])
    )
    assert gymnax_scores["eval_return"] != gymnasium_scores["eval_return"]
    np.testing.assert_allclose(
        gymnax_scores["eval_return"], gymnasium_scores["eval_return"], rtol=0.1
    )
    best = gymnax_scores["best_seed"]
    printed = command("evaluate", finished.folder, "--episodes=1e3")[1]
    assert f"seed {best}, {gymnax_scores['eval_return'][best]:.1f}" in printed


def test_onnx_q_values_match_policy(command, finished):
    assert command("export", finished.folder, "--seed", 1, "--out", "p.onnx")[0] == 0
    (q,) = onnxruntime.InferenceSession("p.onnx").run(None, {"obs": OBS})
    np.testing.assert_allclose(q, load_policy(finished, 1).q_values(OBS), rtol=1e-4, atol=1e-5)


def test_play_command_writes_one_frame_per_step(command, finished):
    status, out, _ = command("play", finished.folder, "--out", "p.gif")
    assert status == 0
    assert f"lasted {Image.open('p.gif').n_frames} steps" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export --seed 3", "--seed must be from 0 to 2"),
        ("export --out summary.json", "--out must name a .onnx file"),
        ("play --out absent/p.gif", "not a writable directory"),
        ("evaluate --episodes 0", "--episodes must be from 1"),
    ],
)
def test_policy_commands_reject_invalid_flags(command, finished, arguments, message):
    status, _, err = command(*arguments.split(), finished.folder)
    assert status == 2
    assert re.search(message, err)


def test_load_policy_rejects_unfinished_run_without_checkpoint(run_copy):
    shutil.rmtree(run_copy / "checkpoints")
    (run_copy / "summary.json").unlink()
    with pytest.raises(InputError, match=r"has not finished.*no checkpoint yet.*every 45 seconds"):
        load_policy(run_copy)


def read_onnx_metadata(policy):
    metadata = onnxruntime.InferenceSession(policy.to_onnx()).get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in metadata.items()}


def select_seed_params(result, seed):
    return jax.tree.map(lambda x: x[seed], result.params)


def test_onnx_metadata_describes_spaces_and_run(finished):
    metadata = read_onnx_metadata(load_policy(finished.folder, 1))
    assert Config(**metadata.pop("config")) == finished.config
    observations = {"obs": {"shape": [4], "dtype": "float32"}}
    assert metadata == {"observations": observations, "actions": [0, 1], "seed": 1, "step": 2_000}


def test_onnx_metadata_has_no_absolute_path(finished, tmp_path):
    config = finished.config.replace(init_from=tmp_path / "source")
    policy = make_policy(config, select_seed_params(finished, 0))
    assert read_onnx_metadata(policy)["config"]["init_from"] == "source"
    assert str(tmp_path).encode() not in policy.to_onnx()


def test_make_policy_equals_loaded_policy(finished):
    policy = make_policy(finished.config, select_seed_params(finished, 2))
    np.testing.assert_array_equal(policy.q_values(OBS), load_policy(finished, 2).q_values(OBS))
    returns = evaluate(policy, episodes=5).eval_return
    assert returns[2] == pytest.approx(evaluate(finished, episodes=5).eval_return[2])


def test_make_policy_rejects_invalid_params(finished):
    config, params = finished.config, select_seed_params(finished, 0)
    for arguments, message in (
        ((config, finished.params), "select one seed"),
        ((config.replace(hidden=(16, 4)), params), "must have shape"),
        ((config, {"params": params}), "must have the arrays"),
        ((config, jax.tree.map(lambda x: x * np.nan, params)), "NaN or infinity"),
    ):
        with pytest.raises(InputError, match=message):
            make_policy(*arguments)
