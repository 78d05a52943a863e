"""A run's outputs are replaced together or not at all."""

import dataclasses
import errno
import itertools
import os
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_same, read_directory

from purejaxdqn import load_run, resume
from purejaxdqn.storage.outputs import write_outputs
from purejaxdqn.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("blank_learning_curve")

EXPORT_NAMES = ("policy.onnx", "episode.gif", "cartpole.gif")


@pytest.fixture(scope="module")
def extended(finished, tmp_path_factory):
    directory = shutil.copytree(finished.folder, tmp_path_factory.mktemp("extended") / "run")
    return resume(directory, total_steps=2_500, progress=False)


@pytest.fixture
def pending_directory(run_copy, extended):
    """The finished run with exports, just before its extension writes the outputs."""
    shutil.copy(extended.folder / "metrics.csv", run_copy)
    for name in EXPORT_NAMES:
        (run_copy / name).write_text(name)
    return run_copy


def patch_file_operations(monkeypatch, hook):
    """Call `hook` before each operation that changes a directory or flushes a file."""
    for name in ("replace", "rename", "unlink", "mkdir", "rmdir", "fsync"):

        def call_with_hook(*args, operation=getattr(os, name), **kwargs):  # noqa: B008
            hook()
            return operation(*args, **kwargs)

        monkeypatch.setattr(os, name, call_with_hook)


def assert_consistent(directory, finished, extended):
    """Assert that one complete result loads, with no stale export. Return its step count."""
    loaded = load_run(directory)
    expected = finished if loaded.env_steps == finished.env_steps else extended
    for field in ("params", "best_params", "eval_return", "metrics"):
        assert_same(getattr(loaded, field), getattr(expected, field))
    if expected is extended:
        assert not any((directory / name).exists() for name in EXPORT_NAMES)
    return loaded.env_steps


def test_failure_at_any_operation_keeps_a_consistent_result(
    pending_directory, finished, extended, tmp_path, monkeypatch
):
    rollback_count = 0
    for failing_index in itertools.count():
        directory = shutil.copytree(pending_directory, tmp_path / str(failing_index))
        initial_files, indices = read_directory(directory), itertools.count()

        def fail_once(indices=indices, failing_index=failing_index):
            if next(indices) == failing_index:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with monkeypatch.context() as patch:
                patch_file_operations(patch, fail_once)
                write_outputs(RunDirectory(directory), extended)
            break
        except OSError:
            if assert_consistent(directory, finished, extended) == finished.env_steps:
                assert read_directory(directory) == initial_files
                rollback_count += 1
    assert rollback_count > 10
    assert assert_consistent(directory, finished, extended) == extended.env_steps


def test_kill_at_any_operation_keeps_a_consistent_result(
    pending_directory, finished, extended, tmp_path, monkeypatch
):
    snapshots, is_copying = [], False

    def take_snapshot():
        """A kill leaves the directory as it is now, and runs no exception handler."""
        nonlocal is_copying
        if not is_copying:
            is_copying = True
            snapshots.append(shutil.copytree(pending_directory, tmp_path / str(len(snapshots))))
            is_copying = False

    with monkeypatch.context() as patch:
        patch_file_operations(patch, take_snapshot)
        write_outputs(RunDirectory(pending_directory), extended)

    expected_names, step_counts = sorted(os.listdir(pending_directory)), set()
    for directory in snapshots:
        step_count = assert_consistent(directory, finished, extended)
        step_counts.add(step_count)
        with RunDirectory(directory).lock():
            assert assert_consistent(directory, finished, extended) == step_count
            if step_count == finished.env_steps:
                write_outputs(RunDirectory(directory), extended)
        assert sorted(os.listdir(directory)) == expected_names
        assert sorted(os.listdir(directory / "exports_step_2000")) == sorted(EXPORT_NAMES)
    assert step_counts == {finished.env_steps, extended.env_steps}


def test_extension_archives_default_exports_and_keeps_other_files(command, run_copy):
    assert command("export", run_copy)[0] == 0
    assert command("export", run_copy, "--out", run_copy / "baseline.onnx")[0] == 0
    model = (run_copy / "policy.onnx").read_bytes()
    (run_copy / "cartpole.gif").write_bytes(b"GIF89a")
    (run_copy / "exports_step_2000").write_text("a user's file")

    resume(run_copy, progress=False)  # the weights do not change
    assert (run_copy / "policy.onnx").exists()
    resume(run_copy, total_steps=2_500, progress=False)

    assert not any((run_copy / name).exists() for name in EXPORT_NAMES)
    assert (run_copy / "exports_step_2000_2/policy.onnx").read_bytes() == model
    assert (run_copy / "exports_step_2000_2/cartpole.gif").read_bytes() == b"GIF89a"
    assert (run_copy / "baseline.onnx").read_bytes() == model
    assert (run_copy / "exports_step_2000").read_text() == "a user's file"


@pytest.mark.parametrize(
    "make_view",
    [
        np.asfortranarray,
        lambda x: x[::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
    ],
    ids=["fortran", "reversed", "strided", "broadcast"],
)
def test_save_preserves_non_contiguous_arrays(finished, tmp_path, make_view):
    params, best_params = jax.tree.map(make_view, (finished.params, finished.best_params))
    dataclasses.replace(finished, params=params, best_params=best_params).save(tmp_path)
    loaded = load_run(tmp_path)
    assert_same((loaded.params, loaded.best_params), (params, best_params))


def test_failed_save_can_be_retried(finished, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("purejaxdqn.storage.outputs.write_json", raise_disk_full)
        finished.save(tmp_path)
    assert_same(load_run(finished.save(tmp_path).folder).params, finished.params)
