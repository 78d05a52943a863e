"""Which directories a run may write to."""

import pytest
from helpers import SMALL, assert_same, read_directory

from benchmarks.synthetic import save_sweep_record
from purejaxdqn import InputError, resume, run, sweep
from purejaxdqn.runtime import trainer
from purejaxdqn.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("blank_learning_curve")


def test_locked_directory_rejects_second_writer(run_copy):
    with RunDirectory(run_copy).lock(), pytest.raises(InputError, match="another process"):
        resume(run_copy)


def test_directory_is_reusable_after_failure_before_first_step(finished, tmp_path, monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("compilation failed")

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "compile_for_group", fail_to_compile)
        with pytest.raises(RuntimeError, match="compilation failed"):
            run(SMALL, lr=1, out=tmp_path / "run", progress=False)
        with pytest.raises(RuntimeError, match="compilation failed"):
            sweep(SMALL, {"lr": [1]}, out=tmp_path / "sweep", progress=False)
    assert_same(run(SMALL, out=tmp_path / "run", progress=False).params, finished.params)
    sweep(SMALL, {"lr": [SMALL.lr]}, out=tmp_path / "sweep", progress=False)
    assert [path.name for path in tmp_path.glob("sweep/1_*")] == ["1_lr=0.002"]


@pytest.mark.parametrize("out", ["sweep", "sweep/winner"])
def test_run_rejects_sweep_directory(command, tmp_path, out):
    save_sweep_record(tmp_path / "sweep", ["lr"], ["1_lr=1"])
    initial_files = read_directory(tmp_path)
    status, _, stderr = command("train", "--seeds", 1, "--total-steps", 10_100, "--out", out)
    assert status == 2
    assert "belongs to a sweep" in stderr
    assert read_directory(tmp_path) == initial_files
