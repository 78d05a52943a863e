"""Saving and loading a `Result`, its curves, and each seed's best parameters."""

import dataclasses

import onnx
import pytest
from helpers import SMALL, assert_same, read_directory

from purejaxdqn import InputError, evaluate, load_policy, load_run, run


def test_save_writes_the_same_files_as_run(finished, tmp_path):
    saved = dataclasses.replace(finished, folder=None).save(tmp_path / "saved")
    for path, content in read_directory(saved.folder).items():
        if path.name != "run.json":  # `keep_state` differs
            assert content == (finished.folder / path.name).read_bytes(), path.name
    loaded = load_run(saved.folder)
    for name in ("params", "best_params", "best_step", "metrics", "initial_return"):
        assert_same(getattr(loaded, name), getattr(finished, name))
    with pytest.raises(InputError, match="already holds a run"):
        finished.save(saved.folder)


@pytest.mark.usefixtures("blank_learning_curve")
def test_best_params_are_from_the_last_highest_evaluation(command):
    result = run(SMALL, 8, eval_every=500, out="run", progress=False)
    returns = result.metrics.eval_return
    last_row = returns.shape[1] - 1
    best_rows = last_row - returns[:, ::-1].argmax(axis=1)
    assert result.best_step.tolist() == (500 * (best_rows + 1)).tolist()
    assert (best_rows < last_row).any()
    seed = int(best_rows.argmin())
    stopped_at_best = run(SMALL, 8, total_steps=int(result.best_step[seed]), progress=False)
    expected_policy = load_policy(stopped_at_best, seed)
    assert_same(load_policy("run", seed, best=True).params, expected_policy.params)

    new_returns = evaluate("run", best=True, episodes=4).eval_return
    assert new_returns[seed] == evaluate(stopped_at_best, episodes=4).eval_return[seed]
    assert (new_returns != returns.max(axis=1)).any()  # the episodes are new
    assert command("export", "run", "--best", "--seed", seed)[0] == 0
    exported = onnx.load("run/policy.onnx")
    assert exported.graph == onnx.load_from_string(expected_policy.to_onnx()).graph
    metadata = {entry.key: entry.value for entry in exported.metadata_props}
    assert metadata["step"] == str(result.best_step[seed])


def test_curves_start_with_evaluation_at_step_0(finished):
    steps, returns = finished.get_curve("eval_return", finished.scale)
    assert steps.tolist() == [0, 1_000, 2_000]
    assert ((returns[:, 0] >= 8) & (returns[:, 0] < 200)).all()
    assert finished.plot().axes[0].lines[0].get_xdata()[0] == 0
