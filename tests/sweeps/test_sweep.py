"""Training a sweep: shared programs, the winner, and resuming."""

import dataclasses
import re
import signal
from typing import NamedTuple

import numpy as np
import pytest
from helpers import SMALL, assert_same, read_directory, train_three_agents

from purejaxdqn import Config, InputError, SweepResult, compare, load_run, run, sweep
from purejaxdqn.config.parsing import format_flags, read_settings
from purejaxdqn.runtime import compilation, machine, scheduler
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.progress import ProgressDisplay
from purejaxdqn.storage.sweep_directory import read_plan, read_sweep
from purejaxdqn.sweeps import sweep as sweep_module

GRID = {"lr": [1e-5, SMALL.lr], "gamma": [0.9, SMALL.gamma]}  # the last point is `SMALL`
# The flags of `SMALL` without --lr, which may then be an axis.
SMALL_FLAGS = format_flags(SMALL.replace(lr=Config.lr))


class GridSweep(NamedTuple):
    result: SweepResult
    compilation_count: int


@pytest.fixture(scope="module")
def grid_sweep(tmp_path_factory):
    """The finished sweep of `GRID`. Tests must not change its directory."""
    compilation._compile.cache_clear()
    result = sweep(SMALL, GRID, out=tmp_path_factory.mktemp("grid"), progress=False)
    return GridSweep(result, compilation._compile.cache_info().misses)


def load_points(sweep_directory):
    return [load_run(path) for path in read_sweep(sweep_directory).points]


def test_traced_points_compile_once_and_match_separate_runs(grid_sweep, finished):
    assert grid_sweep.compilation_count == 1
    first, *_, last = load_points(grid_sweep.result.folder)
    assert last.folder.name == "4_lr=0.002_gamma=0.99"
    for name in ("metrics.csv", "policies.safetensors", "config.toml"):
        assert (last.folder / name).read_bytes() == (finished.folder / name).read_bytes()
    compilation._compile.cache_clear()
    assert_same(first.params, run(SMALL, lr=1e-5, gamma=0.9, progress=False).params)


def test_best_point_is_retrained_on_new_seeds(grid_sweep):
    result = grid_sweep.result
    means = [point.result.eval_return.mean() for point in result.ranking]
    assert means == sorted(means, reverse=True)
    expected = dataclasses.replace(result.ranking[0].result.config, seed=1)
    assert result.winner.config == expected
    assert Config(**read_settings(result.folder / "winner/config.toml")) == expected
    assert compare(result.folder).sweeps[0].winner_scores == result.winner.scores


def test_interrupted_sweep_resumes_to_identical_weights(grid_sweep, command, tmp_path, monkeypatch):
    monkeypatch.setattr("purejaxdqn.runtime.layout.MAX_CONCURRENT_RUNS", 2)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    grid_flags = "--grid", "lr=1e-5,", "2e-3", "--grid", "gamma=0.9,0.99"

    def interrupt_third_point(display, metrics):
        if list(tmp_path.glob("s/3_*/run.json")):
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "log", interrupt_third_point)
        status, _, stderr = command("sweep", *SMALL_FLAGS, *grid_flags, "--out", "s")
    assert status == 130
    assert re.search("4 points: 12 agents and 24,000 steps.*sweep --resume s", stderr, re.DOTALL)
    assert len(list(tmp_path.glob("s/*/checkpoints/1"))) == 2

    status, stdout, stderr = command("sweep", "--resume", "s")
    assert status == 0
    assert "2 points finished before" in stderr
    assert re.search(r"rank.*\n +1 .*The winner is lr=.*winner/config.toml", stdout, re.DOTALL)
    for path in grid_sweep.result.folder.glob("*/policies.safetensors"):
        assert (tmp_path / "s" / path.parent.name / path.name).read_bytes() == path.read_bytes()

    # On a finished sweep, the same flags print the result again, and other flags are rejected.
    files_before = read_directory(tmp_path)
    _, repeated_stdout, _ = command("sweep", *SMALL_FLAGS, *grid_flags, "--out", "s")
    assert repeated_stdout == stdout
    _, _, stderr = command("sweep", *SMALL_FLAGS, "--grid", "lr=1", "--out", "s")
    assert "other settings" in stderr
    assert read_directory(tmp_path) == files_before


def test_sweep_requires_empty_directory_or_resume(grid_sweep, run_copy):
    directory = grid_sweep.result.folder
    with pytest.raises(InputError, match="resume=True"):
        sweep(SMALL, GRID, out=directory)
    resumed = sweep(SMALL, GRID, out=directory, resume=True)
    assert resumed.winner.scores == grid_sweep.result.winner.scores
    with pytest.raises(InputError, match="not empty"):
        sweep(SMALL, GRID, out=run_copy)


def test_points_with_identical_weights_have_no_winner(tmp_path):
    grid = {"target_every": [5_000, 9_000]}  # both exceed `total_steps`
    assert sweep(SMALL, grid, out=tmp_path, progress=False).winner is None


def test_diverged_point_cannot_win(command):
    status, stdout, _ = command("sweep", *SMALL_FLAGS, "--grid", "lr=1e30")
    assert status == 0
    assert re.search(
        "rank.*diverged.*Every seed diverged, so there is no winner", stdout, re.DOTALL
    )


def test_different_environments_have_no_winner(command, tmp_path):
    flags = format_flags(SMALL)
    status, stdout, _ = command("sweep", *flags, "--grid", "env.length=0.5,2", "--out", "s")
    assert status == 0
    assert "no winner" in stdout
    assert not (tmp_path / "s/winner").exists()
    env_params = [config.env_params for config in read_plan("s").configs]
    assert env_params == [{"length": 0.5}, {"length": 2}]
    short_pole, long_pole = (point.metrics.episode_length[0, 0] for point in load_points("s"))
    assert long_pole > 1.3 * short_pole  # a longer pole falls more slowly


def test_accelerator_trains_all_points_in_one_vmap(grid_sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "get_free_device_bytes", lambda: 10**9)
    monkeypatch.setattr(sweep_module, "_retrain_winner", lambda *_: None)
    layouts = []
    monkeypatch.setattr(sweep_module, "describe_hardware", layouts.append)
    sweep(SMALL, GRID, out=tmp_path, progress=False)
    assert layouts == [Layout(width=12, worker_count=1, run_count=4)]
    expected_points = load_points(grid_sweep.result.folder)
    for actual, expected in zip(load_points(tmp_path), expected_points, strict=True):
        np.testing.assert_allclose(actual.metrics.loss, expected.metrics.loss, rtol=1e-2)


def test_vmap_over_hyper_matches_sweep_points(grid_sweep):
    trained = train_three_agents([0, 0, 0], lr=[*GRID["lr"], 1])  # the third agent is padding
    points = load_points(grid_sweep.result.folder)
    expected = [point.metrics.loss[0] for point in points if point.config.gamma == SMALL.gamma]
    np.testing.assert_allclose(trained.metrics.loss[:2], expected, rtol=1e-2)
