"""Resuming and extending a run, and the errors for a damaged or contradicted one."""

import dataclasses
import json
import shutil
import signal

import pytest
from helpers import SMALL, assert_same, flip_bit, read_directory
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purejaxdqn import InputError, compare, load_policy, resume, run
from purejaxdqn.runtime import machine, scheduler, training
from purejaxdqn.storage.outputs import write_outputs

pytestmark = pytest.mark.usefixtures("blank_learning_curve")


@pytest.fixture
def single_core_and_short_slices(monkeypatch):
    """Makes a run stop within a few blocks of the row whose callback interrupts it."""
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 1)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)


def raise_connection_error(row):
    raise ConnectionError("the experiment tracker is unreachable")


def send_interrupt(row):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("initial_steps", [1_000, 777])
def test_extended_run_matches_longer_run(finished, tmp_path, initial_steps):
    run(SMALL, total_steps=initial_steps, out=tmp_path, keep_state=True, progress=False)
    extended = resume(tmp_path, total_steps=2_000, progress=False)
    assert_same(extended.params, finished.params)
    assert extended.config == SMALL
    assert extended.metrics.step[0].tolist() == sorted({500, initial_steps, 1_000, 1_500, 2_000})
    if initial_steps == 1_000:
        assert_same(extended.metrics, finished.metrics)


@pytest.mark.usefixtures("single_core_and_short_slices")
def test_groups_at_different_steps_resume_on_more_cores(tmp_path, monkeypatch):
    config = dataclasses.replace(SMALL, seeds=25)  # four groups
    expected = run(config, out=tmp_path / "uninterrupted", progress=False)
    with pytest.raises(KeyboardInterrupt):
        run(config, out=tmp_path, callback=send_interrupt, tensorboard=True, progress=False)
    assert not (tmp_path / "summary.json").exists()

    monkeypatch.setattr(machine, "get_cpu_count", lambda: 3)
    logged_steps = []
    result = resume(tmp_path, callback=lambda row: logged_steps.append(row.step), progress=False)
    assert logged_steps == [1_000, 1_500, 2_000]
    assert_same((result.params, result.metrics), (expected.params, expected.metrics))
    assert (tmp_path / "metrics.csv").read_text() == (expected.folder / "metrics.csv").read_text()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("mean/loss")] == [500, 1_000, 1_500, 2_000]
    assert not (tmp_path / "checkpoints").exists()


def test_resuming_finished_run_returns_result_and_writes_nothing(finished, run_copy):
    initial_files = read_directory(run_copy)
    result = resume(run_copy, seeds=3)
    for field in dataclasses.fields(result):
        if field.name != "folder":
            assert_same(getattr(result, field.name), getattr(finished, field.name))
    assert read_directory(run_copy) == initial_files


def test_callback_exception_leaves_checkpoint(finished, tmp_path):
    with pytest.raises(ConnectionError):
        run(SMALL, out=tmp_path, callback=raise_connection_error, progress=False)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["1"]
    assert_same(resume(tmp_path, progress=False).params, finished.params)


def test_signal_is_deferred_while_outputs_are_written(finished, tmp_path, monkeypatch):
    def write_outputs_after_signal(*arguments):
        signal.raise_signal(signal.SIGINT)
        write_outputs(*arguments)

    monkeypatch.setattr(training, "write_outputs", write_outputs_after_signal)
    with pytest.raises(KeyboardInterrupt):
        run(SMALL, out=tmp_path, progress=False)
    assert_same(load_policy(tmp_path).params, load_policy(finished).params)


@pytest.mark.usefixtures("single_core_and_short_slices")
def test_unfinished_extension_keeps_previous_result_and_can_be_shortened(finished, run_copy):
    with pytest.raises(ConnectionError):
        resume(run_copy, total_steps=10**6, callback=raise_connection_error, progress=False)
    with (run_copy / "metrics.csv").open("a") as file:
        file.write("0,3")  # a line that a kill has truncated
    assert_same(load_policy(run_copy).params, load_policy(finished).params)
    assert_same(compare(run_copy).runs[0].result.metrics, finished.metrics)
    with pytest.raises(InputError, match="has reached"):
        resume(run_copy, total_steps=2_100)
    assert resume(run_copy, total_steps=9_000, progress=False).env_steps == 9_000


def test_disabling_keep_state_deletes_checkpoints(run_copy):
    resume(run_copy, keep_state=False)
    assert not (run_copy / "checkpoints").exists()


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def find_largest_array_file(directory):
    return max(directory.glob("checkpoints/**/d/*"), key=lambda path: path.stat().st_size)


def change_checkpoint_seed(directory):
    (path,) = directory.glob("checkpoints/*/about.json")
    metadata = json.loads(path.read_text())
    metadata["config"]["seed"] += 1
    path.write_text(json.dumps(metadata))


# From the expected message to a function that damages the run directory at `path`.
CORRUPTIONS = {
    "has no run.json": lambda path: (path / "run.json").unlink(),
    "run.json is damaged": lambda path: (path / "run.json").write_text("{"),
    "newer format 4": lambda path: replace_text(path / "run.json", 'version": 3', 'version": 4'),
    "unknown setting x": lambda path: replace_text(path / "run.json", '"lr"', '"x"'),
    "run.json is damaged: lr must": lambda path: replace_text(path / "run.json", "0.002", "-1"),
    "config.toml, gamma 0.5 contradicts": lambda path: replace_text(
        path / "config.toml", "0.99", "0.5"
    ),
    "summary.json is damaged": lambda path: (path / "summary.json").write_text("[]"),
    "does not match its checksum": lambda path: flip_bit(find_largest_array_file(path)),
    "restart from step 0": lambda path: find_largest_array_file(path).write_bytes(b"short"),
    "other settings": change_checkpoint_seed,
    "finished without --keep-state": lambda path: shutil.rmtree(path / "checkpoints"),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_damaged_directory_is_reported_and_unchanged(command, run_copy, message):
    CORRUPTIONS[message](run_copy)
    initial_files = read_directory(run_copy)
    status, _, stderr = command("train", "--resume", run_copy, "--total-steps", 3_000)
    assert status == 2
    assert message in stderr
    assert read_directory(run_copy) == initial_files


@pytest.mark.parametrize(
    ("flag", "value"), [("--lr", 0.1), ("--seeds", 4), ("--total-steps", 1999), ("--out", "other")]
)
def test_contradicting_flag_is_reported_and_writes_nothing(
    command, run_copy, tmp_path, flag, value
):
    initial_files = read_directory(tmp_path)
    status, _, stderr = command("train", "--resume", run_copy, flag, value)
    assert status == 2
    assert flag in stderr
    assert "contradicts" in stderr
    assert read_directory(tmp_path) == initial_files
