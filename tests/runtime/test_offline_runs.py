import json
import shutil

import gymnasium
import numpy as np
import pytest
from helpers import assert_same, read_strict_json

from purejaxdqn import (
    Config,
    InputError,
    compare,
    evaluate,
    load_policy,
    load_run,
    record,
    report,
    resume,
    run,
    sweep,
)

SETTINGS = {"seeds": 2, "hidden": (16,), "batch_size": 32, "lr": 0.03, "gamma": 0.5}
OFFLINE = Config(offline=True, total_steps=400, log_every=200, target_every=20, **SETTINGS)


class Lock(gymnasium.Env):
    """Three cells in a row. Action 1 advances, and earns 1 in the last cell; action 0 ends."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, {}

    def step(self, action):
        is_open = bool(action == 1 and self.cell == 2)
        self.cell = min(self.cell + int(action), 2)
        return self.cell, float(is_open), is_open or bool(action == 0), False, {}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return record("random", tmp_path_factory.mktemp("logs") / "lock.npz", env=Lock, steps=600)


@pytest.fixture(scope="module")
def unscored(logs, tmp_path_factory):
    """A finished run without an environment, whose data file has been deleted."""
    directory = tmp_path_factory.mktemp("unscored")
    path = shutil.copy(logs, directory / "deleted.npz")
    result = run(OFFLINE, dataset=path, out=directory / "run", progress=False)
    path.unlink()
    return result


def test_run_without_env_has_errors_and_no_score(unscored):
    result, summary = load_run(unscored.folder), read_strict_json(unscored.folder / "summary.json")
    assert np.isnan(result.eval_return).all() and not result.diverged.any()
    assert result.best_seed == result.held_out["held_out_loss"].argmin()
    assert (result.held_out["held_out_td_error"] < 0.1).all()
    assert (summary["mean"]["value"], summary["diverged"], summary["updates"]) == (None, [], 400)
    assert "held_out_loss" in result._repr_html_()
    with pytest.raises(InputError, match="no score"):
        _ = result.scores
    with pytest.raises(InputError, match="no environment to play in"):
        evaluate(unscored.folder)
    with pytest.raises(InputError, match="no `best` weights"):
        load_policy(unscored.folder, best=True)


def test_policy_of_random_data_is_optimal_without_the_file(unscored, command):
    assert load_policy(unscored.folder)(np.arange(3)).tolist() == [1, 1, 1]
    assert evaluate(unscored.folder, eval_env=Lock, episodes=2).eval_return.tolist() == [1, 1]
    assert command("export", unscored.folder, "--out", "policy.onnx")[0] == 0


def test_compare_lists_held_out_errors(unscored, finished, command, tmp_path):
    expected = unscored.held_out["held_out_td_error"].mean()
    assert compare(unscored).to_frame()["held_out_td_error"].tolist() == pytest.approx([expected])
    mixed = compare({"logs": unscored.folder, "online": finished})
    assert ([run.name for run in mixed.runs], list(mixed.unscored)) == (["online"], ["logs"])
    assert "Held-out errors" in report(unscored, out=tmp_path / "report.html").read_text()
    status, stdout, _ = command("compare", unscored.folder, "--json")
    assert (status, json.loads(stdout)["unscored"][0]["name"]) == (0, "run")


def test_resume_needs_same_rows_and_gives_same_weights(logs, unscored, tmp_path):
    arrays, out = dict(np.load(logs)), tmp_path / "run"
    run(OFFLINE, dataset=arrays, total_steps=200, out=out, keep_state=True, progress=False)
    with pytest.raises(InputError, match="pass it again as dataset="):
        resume(out, total_steps=400)
    with pytest.raises(InputError, match="`dataset` contradicts the run"):
        resume(out, total_steps=400, dataset=arrays | {"reward": arrays["reward"] * 2})
    resumed = resume(out, total_steps=400, dataset=logs, progress=False)
    assert_same((resumed.params, resumed.held_out), (unscored.params, unscored.held_out))


def test_sweep_without_env_has_no_winner(logs, unscored, tmp_path):
    result = sweep(OFFLINE, {"lr": [0.03, 0.01]}, dataset=logs, out=tmp_path, progress=False)
    frame = result.to_frame()
    assert (result.winner, frame["lr"].tolist()) == (None, [0.03, 0.01])
    assert frame["held_out_loss"][0] == pytest.approx(unscored.held_out["held_out_loss"].mean())


def test_command_trains_offline_and_scores_on_env(command, tmp_path):
    status, stdout, _ = command(
        "record", "random", "--env=CartPole-v1", "--steps=300", "--out=a.npz"
    )
    assert status == 0 and "Wrote 300 transitions" in stdout
    flags = [
        "--preset=offline",
        "--env=CartPole-v1",
        "--seeds=2",
        "--total-steps=20",
        "--eval-episodes=1",
    ]
    assert "--offline needs --dataset" in command("train", *flags)[2]
    flags.append("--dataset=a.npz")
    assert "does not explore" in command("train", *flags, "--eps-end=0.1")[2]
    status, stdout, stderr = command("train", *flags, "--hidden", "--no-layer-norm", "--out=run")
    assert status == 0 and "Greedy return" in stdout and "300 transitions" in stderr
    (tmp_path / "a.npz").unlink()
    result = load_run("run")
    assert (result.eval_return > 5).all() and np.isnan(result.metrics.episode_return).all()
    assert command("compare", "run")[0] == 0


def test_prefilled_run_learns_from_data_that_it_cannot_collect(logs):
    config = Config(total_steps=4, learning_starts=0, train_every=1, updates_per_round=100)
    config = config.replace(
        target_every=1, eval_every=0, eval_episodes=1, **SETTINGS | {"seeds": 1}
    )
    result = run(config, env=Lock, dataset=logs, progress=False)
    q_values = load_policy(result).q_values(np.arange(3))
    np.testing.assert_allclose(q_values, [[0, 0.25], [0, 0.5], [0, 1]], atol=0.05)
