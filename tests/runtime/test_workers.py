"""Runs on Gymnasium environments: with worker processes, interruptions, errors and sweeps."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gym_envs
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gym_envs import QUICK, Fragile, Unseeded, Walk
from helpers import assert_same, make_test_algorithm, make_test_program

from purejaxdqn import EnvError, InputError, compare, load_policy, load_run, resume, run, sweep
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.runtime import machine, scheduler
from purejaxdqn.storage.checkpoint import load_checkpoint

CONFIG = QUICK.replace(seeds=3, n_step=3, num_envs=2, normalize_obs=True)


@pytest.fixture(autouse=True)
def single_core_and_short_slices(monkeypatch):
    set_cpu_count(monkeypatch, 1)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)


def set_cpu_count(monkeypatch, cpu_count):
    monkeypatch.setattr(machine, "get_cpu_count", lambda: cpu_count)


def test_interrupted_run_with_workers_matches_single_process(monkeypatch, tmp_path, caplog):
    class PidRecorder(Walk):
        def reset(self, **options):
            print("This must not corrupt a worker's messages.")
            (tmp_path / f"{os.getpid()}.pid").touch()
            return super().reset(**options)

    def interrupt(row):
        raise KeyboardInterrupt

    expected = run(CONFIG, env=Walk, progress=False)
    set_cpu_count(monkeypatch, 2)
    initial_children = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        run(CONFIG, env=PidRecorder, out=tmp_path / "run", callback=interrupt, progress=False)
    assert len(list(tmp_path.glob("*.pid"))) == 2
    assert psutil.Process().children() == initial_children
    assert not (tmp_path / "run/summary.json").exists()
    resumed = resume(tmp_path / "run", env=PidRecorder, progress=False)
    assert_same((resumed.params, resumed.metrics), (expected.params, expected.metrics))
    assert not caplog.text


def test_resume_resets_irreproducible_episode_with_warning(tmp_path, caplog):
    config = CONFIG.replace(seeds=1, total_steps=200, buffer_size=300)
    run(config, env=Unseeded, out=tmp_path, keep_state=True, progress=False)
    config = resume(tmp_path, env=Unseeded, total_steps=260, progress=False).config
    assert caplog.text.count("new episode") == 1

    custom = CustomComponents(Unseeded)
    checkpoint = load_checkpoint(
        tmp_path / "checkpoints", make_test_program(config, custom), config
    )
    replay_state = jax.tree.map(lambda x: jnp.asarray(x[0]), checkpoint.state.replay)
    replay = make_test_algorithm(config, custom).agent.replay
    transitions = jax.device_get(jax.jit(replay.read)(replay_state, np.arange(260)))
    # The two environments alternate, and `obs[0]` is the episode's step count.
    assert transitions.obs[198:202, 0].tolist() == [1, 1, 0, 0]
    is_continued = (transitions.next_obs[:-2] == transitions.obs[2:]).all(axis=1)
    assert_same(is_continued, ~transitions.done[:-2])


def test_command_prints_env_traceback_and_resume_hint(command, tmp_path):
    marker_file = tmp_path / "broken"
    marker_file.touch()
    flags = (
        "--env gym_envs:Fragile --env-param file=broken --seeds 1 --total-steps 1500 "
        "--learning-starts 100 --hidden 8 --checkpoint-seconds 0.1 --out run"
    )
    status, _, stderr = command("train", *flags.split())
    assert status == 1
    assert 'gym_envs.py", line' in stderr and "KeyError: 'out of stock'" in stderr
    assert "jax" not in stderr.partition("failed")[2].replace("purejaxdqn", "")
    assert stderr.rstrip().endswith("--resume run --env gym_envs:Fragile")
    marker_file.unlink()
    assert command("train", "--resume", "run", "--env", "gym_envs:Fragile")[0] == 0


def test_worker_death_without_directory_raises_env_error(monkeypatch, tmp_path):
    set_cpu_count(monkeypatch, 2)
    with pytest.raises(EnvError, match="died: status 7"):
        run(QUICK, 2, env=Fragile, env_params={"file": str(tmp_path), "how": os.getpid()})


def test_unpicklable_env_trains_in_one_process_with_warning(monkeypatch, caplog):
    set_cpu_count(monkeypatch, 2)
    lock = threading.Lock()

    def make_env():
        with lock:
            return Walk()

    assert run(QUICK, 2, env=make_env).eval_return.tolist() == [7, 7]
    assert "its steps share one core" in caplog.text


def test_sweep_selects_and_retrains_winner(tmp_path):
    grid = {"lr": [1e-9, 1e-2]}
    winner = sweep(QUICK, grid, seeds=2, env=Walk, out=tmp_path, progress=False).winner
    assert (winner.config.lr, winner.eval_return.tolist()) == (1e-2, [7, 7])
    assert load_policy(winner)([0, 0.5, 0]) == 1


def test_resuming_sweep_requires_import_path_again(command):
    flags = (
        "--env gym_envs:Walk --grid lr=1e-9,1e-2 --seeds 1 --total-steps 1100 --hidden 4 --out s"
    )
    assert command("sweep", *flags.split())[0] == 0
    shutil.rmtree("s/winner")
    status, _, stderr = command("sweep", "--resume", "s")
    assert status == 2
    assert "--env gym_envs:Walk" in stderr
    assert command("sweep", "--resume", "s", "--env", "gym_envs:Walk")[0] == 0
    assert load_run("s/winner").config.seed == 1


def test_opening_a_run_does_not_import_its_env_module(command, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(
        "import gymnasium, gym_envs\ngymnasium.register('Shop-v0', gym_envs.Walk)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run(QUICK, env="shop:Shop-v0", out="run", keep_state=True, progress=False)
    shutil.copytree("run", "bare_id")  # the same run, stored without the module's name
    for file in tmp_path.glob("bare_id/*.*"):
        file.write_bytes(file.read_bytes().replace(b"shop:Shop", b"Shop"))
    del sys.modules["shop"], gymnasium.registry["Shop-v0"]

    for arguments in ("evaluate", "export", "play", "train --total-steps 1300 --resume"):
        status, _, stderr = command(*arguments.split(), "run")
        assert status == 2
        assert "again: --env shop:Shop-v0" in stderr
    assert command("train", "--config", "run/config.toml")[0] == 2
    with pytest.raises(InputError, match="module:Shop-v0"):
        load_policy("bare_id")
    with pytest.raises(InputError, match="again: `env` shop:Shop-v0"):
        run(load_run("run").config)
    assert len(compare("run", "bare_id").runs) == 2
    assert "shop" not in sys.modules

    assert command("export", "run", "--env", "shop:Other-v0")[0] == 2
    assert command("export", "bare_id", "--env", "shop:Shop-v0")[0] == 0
    # With -P, as in the installed command, the working directory is not on `sys.path`.
    script = "from purejaxdqn.cli.main import run_and_exit; run_and_exit()"
    tests_directory = Path(gym_envs.__file__).parent
    subprocess.run(
        [sys.executable, "-P", "-c", script, "export", "run", "--env", "shop:Shop-v0"],
        env=os.environ | {"PYTHONPATH": f"{tests_directory}{os.pathsep}{tests_directory.parent}"},
        check=True,
    )
