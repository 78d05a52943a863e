"""`stop_when` and --stop-when-solved finish a run at one interval, and score fresh episodes."""

import shutil
import signal

import jax
import numpy as np
import pytest
from gym_envs import QUICK, Walk
from helpers import SMALL, assert_same, read_directory, read_strict_json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purejaxdqn import InputError, compare, load_run, resume, run
from purejaxdqn.config.parsing import format_toml
from purejaxdqn.plotting import learning_curve
from purejaxdqn.runtime import machine, scheduler, training
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.stopping import SolvedFraction

STOP_STEP = 1_000  # SMALL evaluates there
CONFIG = SMALL.replace(seeds=17)  # three groups
OUTPUT_NAMES = ("metrics.csv", "policies.safetensors", "best_policies.safetensors")


def has_reached_stop_step(metrics):
    return metrics.step >= STOP_STEP


def interrupt_at(step):
    def interrupt(metrics):
        if metrics.step == step:
            raise KeyboardInterrupt

    return interrupt


def read_outputs(directory):
    return [(directory / name).read_bytes() for name in OUTPUT_NAMES]


@pytest.fixture(scope="module", autouse=True)
def blank_learning_curve():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning_curve, "render_learning_curve", lambda result: b"")
        yield


@pytest.fixture(scope="module")
def unstopped():
    return run(CONFIG, progress=False)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    options = {"keep_state": True, "tensorboard": True, "progress": False}
    return run(CONFIG, out=out, stop_when=has_reached_stop_step, **options)


@pytest.fixture
def stopped_copy(stopped, tmp_path):
    return shutil.copytree(stopped.folder, tmp_path / "copy")


@pytest.mark.parametrize("stop_step", [500, 1_000])
def test_run_stops_with_weights_of_that_interval(stop_step):
    steps = []

    def stop_when(metrics):
        assert steps[-1] == metrics.step  # `callback` comes first
        return metrics.step == stop_step

    options = {"callback": lambda metrics: steps.append(metrics.step), "progress": False}
    result = run(CONFIG, stop_when=stop_when, **options)
    expected = run(CONFIG, total_steps=stop_step, progress=False)
    assert steps == expected.metrics.step[0].tolist()
    for name in ("params", "env_steps", "updates", "target_syncs", "initial_return"):
        assert_same(getattr(result, name), getattr(expected, name))
    for name in ("step", "episodes", "episode_return", "loss", "epsilon"):
        assert_same(getattr(result.metrics, name), getattr(expected.metrics, name))
    assert np.isfinite(result.eval_return).all()
    assert (result.stopped_early, expected.stopped_early) == (True, False)


def test_every_output_has_the_score_of_fresh_episodes(stopped, unstopped):
    deciding_returns = unstopped.metrics.eval_return[:, 1]
    assert np.mean(stopped.eval_return != deciding_returns) > 0.5
    loaded = load_run(stopped.folder)
    for returns in (
        loaded.eval_return,
        loaded.metrics.eval_return[:, -1],
        loaded.select_best_policies().eval_return,
    ):
        assert_same(returns, stopped.eval_return)
    events = EventAccumulator(str(stopped.folder / "tensorboard")).Reload()
    logged = [[x.value for x in events.Scalars(f"eval_return/seed_{seed}")] for seed in range(17)]
    assert logged == stopped.eval_return[:, None].tolist()
    summary = read_strict_json(stopped.folder / "summary.json")
    assert (summary["env_steps"], summary["stopped_early"]) == (STOP_STEP, True)


def test_best_weights_ignore_the_deciding_evaluation():
    config = CONFIG.replace(eval_every=10)  # no updates yet, so only noise decides
    result = run(config, stop_when=lambda metrics: metrics.step == 20, progress=False)
    first_returns, fresh_returns = result.metrics.eval_return.T
    assert_same(result.best_step, np.where(fresh_returns >= first_returns, 20, 10))


def test_compare_notes_shorter_training(stopped, unstopped):
    text = " ".join(str(compare(stopped.folder, unstopped)).split())
    assert "different numbers of steps" in text


def test_stop_at_step_1_keeps_initial_evaluation(unstopped):
    config = CONFIG.replace(log_every=1)
    result = run(config, stop_when=lambda metrics: True, progress=False)
    assert result.env_steps == 1
    assert_same(result.initial_return, unstopped.initial_return)


def test_unmet_condition_changes_nothing(unstopped):
    steps = []
    result = run(CONFIG, stop_when=lambda metrics: steps.append(metrics.step), progress=False)
    assert steps == [500, 1_000, 1_500, 2_000]
    for name in ("params", "metrics", "best_params"):
        assert_same(getattr(result, name), getattr(unstopped, name))


@pytest.mark.parametrize("cpu_count", [1, 3])
def test_result_is_independent_of_cores_and_checkpoints(stopped, tmp_path, monkeypatch, cpu_count):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)
    checkpoints = []
    monkeypatch.setattr(training, "save_checkpoint", lambda *args: checkpoints.append(args))
    monkeypatch.setattr(training, "compute_checkpoint_period", lambda *_: 0)
    run(CONFIG, out=tmp_path, stop_when=has_reached_stop_step, progress=False)
    assert checkpoints
    assert read_outputs(tmp_path) == read_outputs(stopped.folder)


def test_resume_from_checkpoints_near_the_stop_gives_same_result(stopped, tmp_path, monkeypatch):
    """Each copy is the directory as a kill would leave it, including just before the outputs."""
    save_checkpoint, copies = training.save_checkpoint, {}

    def save_and_copy(directory, program, config, checkpoint):
        steps = checkpoint.history.seed_steps
        key = steps.min(), steps.max(), len(checkpoint.history.schedule.steps)
        if steps.max() >= STOP_STEP - 1 and key not in copies:
            save_checkpoint(directory, program, config, checkpoint)
            copies[key] = shutil.copytree(directory.parent, tmp_path / str(len(copies)))

    options = {"stop_when": has_reached_stop_step, "progress": False}
    with monkeypatch.context() as patch:
        patch.setattr(machine, "get_cpu_count", lambda: 1)
        patch.setattr(training, "save_checkpoint", save_and_copy)
        patch.setattr(training, "compute_checkpoint_period", lambda *_: 0)
        run(CONFIG, out=tmp_path / "run", keep_state=True, **options)
    assert len(copies) >= 3
    for directory in copies.values():
        resume(directory, keep_state=False, **options)
        assert read_outputs(directory) == read_outputs(stopped.folder)


def test_offloaded_seeds_stop_at_same_interval_after_merge(stopped, tmp_path, monkeypatch):
    """One of two single seeds waits at the stop step, and the resume merges them into a group."""
    train_slice = scheduler.Scheduler._train_slice

    def train_unevenly(self, group, end_step):
        result = train_slice(self, group, min(end_step, 700) if group.seeds[0] else end_step)
        if result.step == 700:
            signal.raise_signal(signal.SIGINT)
        return result

    options = {"stop_when": has_reached_stop_step, "progress": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        layout = Layout(width=1, worker_count=1, offloads_groups=True)
        patch.setattr("purejaxdqn.runtime.run.plan_layout", lambda *_: layout)
        patch.setattr(scheduler.Scheduler, "_train_slice", train_unevenly)
        run(SMALL, 2, out=tmp_path, **options)
    result = resume(tmp_path, **options)
    assert_same(result.eval_return, stopped.eval_return[:2])
    # Groups of different widths round differently.
    np.testing.assert_allclose(result.metrics.loss, stopped.metrics.loss[:2], rtol=1e-3)


def test_invalid_result_saves_checkpoint_and_is_asked_again(stopped, tmp_path):
    def compare_each_seed(metrics):
        return metrics.step == STOP_STEP and metrics.eval_return > 0

    with pytest.raises(InputError, match=r"shape \(17,\) at step 1,000.*\.all\(\)"):
        run(CONFIG, out=tmp_path, stop_when=compare_each_seed, progress=False)
    steps = []
    options = {"callback": lambda metrics: steps.append(metrics.step), "progress": False}
    resume(tmp_path, stop_when=has_reached_stop_step, **options)
    assert steps == [STOP_STEP]
    assert read_outputs(tmp_path) == read_outputs(stopped.folder)


@pytest.mark.parametrize(
    ("stop_when", "message"),
    [
        (True, "must be a function"),
        (lambda metrics: metrics.loss.mean(), "must return True or False"),
        (lambda metrics: [False] * 3, r"returned \[False, False, False\]"),
    ],
)
def test_run_rejects_invalid_stop_when(stop_when, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, stop_when=stop_when, progress=False)


def test_resume_of_stopped_run_returns_its_result(stopped, stopped_copy):
    initial_files = read_directory(stopped_copy)
    assert_same(resume(stopped_copy).params, stopped.params)
    assert read_directory(stopped_copy) == initial_files
    resume(stopped_copy, keep_state=False)
    with pytest.raises(InputError, match="finished without `keep_state`"):
        resume(stopped_copy, total_steps=CONFIG.total_steps)


def test_interrupted_continuation_resumes_to_unstopped_result(unstopped, stopped_copy):
    (stopped_copy / "policy.onnx").write_text("an export")
    with pytest.raises(KeyboardInterrupt):
        resume(stopped_copy, total_steps=2_000, callback=interrupt_at(1_500), progress=False)
    assert load_run(stopped_copy).env_steps == STOP_STEP
    result = resume(stopped_copy, progress=False)
    assert_same((result.params, result.eval_return), (unstopped.params, unstopped.eval_return))
    assert (stopped_copy / "exports_step_1000/policy.onnx").exists()


def test_worker_processes_stop_at_same_interval(monkeypatch):
    results = []
    for cpu_count in (1, 2):
        monkeypatch.setattr(machine, "get_cpu_count", lambda count=cpu_count: count)
        options = {"env": Walk, "log_every": QUICK.total_steps // 2, "progress": False}
        results.append(run(QUICK, 2, stop_when=lambda metrics: True, **options))
    assert results[0].stopped_early
    assert_same(*(jax.tree.leaves((result.params, result.metrics)) for result in results))


def test_resume_keeps_stop_when_solved(command, stopped, unstopped, tmp_path):
    median_return = float(np.median(unstopped.metrics.eval_return[:, 1]))
    config, directory = CONFIG.replace(solved_at=median_return), tmp_path / "run"
    options = {"out": directory, "keep_state": True, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        run(config, stop_when=SolvedFraction(0.5), callback=interrupt_at(500), **options)
    status, stdout, _ = command("train", "--resume", directory)
    assert status == 0
    assert "4 fresh episodes" in stdout
    assert "at step 1,000 of 2,000" in stdout
    assert read_outputs(directory) == read_outputs(stopped.folder)

    assert command("train", "--resume", directory, "--total-steps", 3_000)[0] == 0
    assert load_run(directory).env_steps == 3_000


@pytest.mark.parametrize(("fraction", "expected_steps"), [([], 1_000), (["1"], 2_000)])
def test_command_stops_at_solved_fraction(command, unstopped, tmp_path, fraction, expected_steps):
    median_return = float(np.median(unstopped.metrics.eval_return[:, 1]))
    (tmp_path / "a.toml").write_text(format_toml(CONFIG.replace(solved_at=median_return)))
    assert command("train", "--config=a.toml", "--out=run", "--stop-when-solved", *fraction)[0] == 0
    assert load_run("run").env_steps == expected_steps


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("475", "at most 1, not '475'"),
        ("half", "at most 1, not 'half'"),
        ("--eval-every 0", "--eval-every is 0"),
        ("--env-param max_steps_in_episode=50", "set --solved-at"),
    ],
)
def test_command_rejects_unusable_stop_when_solved(command, tmp_path, flags, message):
    status, _, stderr = command("train", "--stop-when-solved", *flags.split())
    assert status == 2
    assert message in stderr
    assert not list(tmp_path.iterdir())
