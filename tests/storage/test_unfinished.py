"""An interrupted or running run loads from its latest checkpoint."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import SMALL, assert_same, flip_bit, read_directory

from purejaxdqn import InputError, compare, evaluate, load_policy, load_run, resume, run
from purejaxdqn.runtime import machine
from purejaxdqn.runtime.scheduler import Scheduler
from purejaxdqn.storage import checkpoint
from purejaxdqn.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("blank_learning_curve")

CONFIG = SMALL.replace(seeds=9)  # two groups
SEED_STEPS = [1_000] * 8 + [1_200]  # at an evaluation, and after it


def interrupt_run(directory, seed_steps):
    """Leave a checkpoint of CONFIG in `directory`, whose seeds are at `seed_steps`."""
    train_slice, train = Scheduler._train_slice, Scheduler.train

    def train_to_seed_step(self, group, end_step):
        return train_slice(self, group, seed_steps[group.seeds[0]])

    def train_and_interrupt(self, should_pause):
        train(self, lambda: all(group.step == seed_steps[group.seeds[0]] for group in self.groups))
        self.env_error = KeyboardInterrupt()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(machine, "get_cpu_count", lambda: 1)
        patch.setattr(Scheduler, "_train_slice", train_to_seed_step)
        patch.setattr(Scheduler, "train", train_and_interrupt)
        run(CONFIG, out=directory, progress=False)
    return directory


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    return interrupt_run(tmp_path_factory.mktemp("interrupted"), SEED_STEPS)


@pytest.fixture(scope="module")
def shorter_runs():
    return {step: run(CONFIG, total_steps=step, progress=False) for step in set(SEED_STEPS)}


def select_seed(tree, seed):
    return jax.tree.map(lambda x: x[seed], tree)


def test_load_run_has_each_seed_at_its_step_with_only_true_scores(
    interrupted, shorter_runs, caplog
):
    initial_files = read_directory(interrupted)
    with RunDirectory(interrupted).lock():
        result = load_run(interrupted)
    assert "steps 1,000 to 1,200 of 2,000" in caplog.text
    assert (result.is_finished, result.stopped_early) == (False, False)
    assert (result.env_steps, result.seed_steps.tolist()) == (1_000, SEED_STEPS)
    for seed, step in enumerate(SEED_STEPS):
        assert_same(select_seed(result.params, seed), select_seed(shorter_runs[step].params, seed))
    assert_same(result.metrics, shorter_runs[1_000].metrics)
    assert_same(result.eval_return, np.array([*shorter_runs[1_000].eval_return[:8], np.nan]))
    assert not result.diverged.any()
    with pytest.raises(InputError, match="call evaluate"):
        _ = result.scores
    assert result.plot().axes[1].get_title("left") == "Not finished"
    assert read_directory(interrupted) == initial_files


def test_replay_buffer_is_not_loaded(interrupted, monkeypatch):
    read_selected_arrays, names = checkpoint.read_selected_arrays, []

    def read_and_record(*arguments):
        arrays = read_selected_arrays(*arguments)
        names.extend(arrays)
        return arrays

    monkeypatch.setattr(checkpoint, "read_selected_arrays", read_and_record)
    load_policy(interrupted)
    assert names
    assert not [name for name in names if "memory" in name or "optimizer" in name]


def test_policy_and_evaluation_give_their_steps(interrupted, shorter_runs):
    latest, best = (load_policy(interrupted, 8, best=best) for best in (False, True))
    assert (latest.step, best.step) == (1_200, 1_000)
    assert_same(best.params, select_seed(shorter_runs[1_000].params, 8))
    assert load_policy(interrupted).seed == shorter_runs[1_000].best_seed
    evaluation = evaluate(interrupted, episodes=3)
    assert "at steps 1,000 to 1,200" in repr(evaluation)
    assert evaluation.eval_return[8] == evaluate(shorter_runs[1_200], episodes=3).eval_return[8]


def test_commands_print_the_step(command, interrupted, tmp_path):
    directory = shutil.copytree(interrupted, tmp_path / "copy")
    assert "steps 1,000 to 1,200" in command("evaluate", directory, "--episodes=3")[1]
    document = json.loads(command("evaluate", directory, "--episodes=3", "--json")[1])
    assert (document["seed_steps"], document["finished"]) == (SEED_STEPS, False)
    for name, file_name in (
        ("export", "policy_step_1200.onnx"),
        ("play", "cartpole_step_1200.gif"),
    ):
        assert "seed 8 at step 1,200" in command(name, directory, "--seed=8")[1]
        assert (directory / file_name).exists()


def test_unfinished_run_is_not_accepted_as_finished(interrupted, finished, tmp_path):
    result = load_run(interrupted)
    for call in (
        lambda: compare(finished, interrupted),
        lambda: compare(finished, result),
        lambda: result.save(tmp_path),
        lambda: run(SMALL, init_from=interrupted),
    ):
        with pytest.raises(InputError, match="has not finished"):
            call()


def test_checkpoint_before_first_interval_gives_policy(tmp_path):
    result = load_run(interrupt_run(tmp_path, [300] * 9))
    assert result.to_frame().empty
    assert np.isfinite(evaluate(result, episodes=3).eval_return).all()
    assert load_policy(result).step == 300
    with pytest.raises(InputError, match="needs an evaluation"):
        load_policy(result, best=True)


def test_damaged_checkpoint_is_reported(interrupted, tmp_path):
    directory = shutil.copytree(interrupted, tmp_path / "copy")
    flip_bit(max(directory.glob("checkpoints/**/d/*"), key=lambda path: path.stat().st_size))
    with pytest.raises(InputError, match=r"is damaged.*checksum"):
        load_run(directory)


@pytest.mark.parametrize("should_finish", [False, True])
def test_reader_follows_writer_that_deletes_checkpoint(
    interrupted, tmp_path, monkeypatch, should_finish
):
    directory = shutil.copytree(interrupted, tmp_path / "copy")
    read_selected_arrays = checkpoint.read_selected_arrays

    def read_after_writer(*arguments):
        monkeypatch.setattr(checkpoint, "read_selected_arrays", read_selected_arrays)
        if should_finish:
            resume(directory, progress=False)
        else:
            with pytest.raises(ZeroDivisionError):
                resume(directory, stop_when=lambda metrics: 1 / 0, progress=False)
        return read_selected_arrays(*arguments)

    monkeypatch.setattr(checkpoint, "read_selected_arrays", read_after_writer)
    assert load_run(directory).env_steps == (2_000 if should_finish else 1_500)


@pytest.mark.parametrize("name", ["format_1", "format_2_image", "format_3_frame_stack"])
def test_checkpoint_of_earlier_release_loads(tmp_path, name):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored_runs" / name, tmp_path / "[1]")
    expected = load_run(directory)
    (directory / "summary.json").unlink()
    result = load_run(directory)
    for field in ("params", "metrics", "eval_return"):
        assert_same(getattr(result, field), getattr(expected, field))
