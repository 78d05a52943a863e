"""`purejaxdqn train`: its help, its output and its input errors."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import read_directory, read_strict_json

from purejaxdqn import Config
from purejaxdqn.config.parsing import format_flag, format_toml
from purejaxdqn.config.settings import SETTINGS


@pytest.fixture(scope="module")
def help_process():
    """The finished process of `train --help`. Its stderr lists the imported modules."""
    arguments = [sys.executable, "-X", "importtime", "-m", "purejaxdqn.train", "--help"]
    return subprocess.run(arguments, capture_output=True, text=True, check=True)


def find_examples(help_text):
    """Return the arguments of each example command."""
    lines = re.findall(r"^  purejaxdqn (.*)$", help_text, re.MULTILINE)
    return [line.split() for line in lines]


def test_help_lists_every_setting_with_flag(help_process):
    missing = [name for name in SETTINGS if format_flag(name) not in help_process.stdout]
    assert missing == ["network", "loss"]
    assert "exploration:" in help_process.stdout


def test_help_imports_no_slow_library(help_process):
    assert not re.search(r"\| +(jax|scipy|matplotlib)$|Warning", help_process.stderr, re.MULTILINE)


def test_help_opens_with_examples_then_common_flags(help_process):
    _, *sections = re.split(r"^([\w ]+):$", help_process.stdout, flags=re.MULTILINE)
    titles, bodies = sections[::2], sections[1::2]
    assert titles[:2] == ["examples", "common flags"]
    assert 4 <= len(find_examples(bodies[0])) <= 6
    common_flags = set(re.findall(r"^  --([\w-]+)", bodies[1], re.MULTILINE))
    assert common_flags >= {"seeds", "env", "preset", "total-steps", "lr", "out", "resume"}


def test_help_examples_are_valid(help_process, command, finished, monkeypatch):
    def fake_run(config, out, **_):
        shutil.copytree(finished.folder, out)  # for the example that resumes it
        return finished

    monkeypatch.setattr("purejaxdqn.run", fake_run, raising=False)
    for arguments in find_examples(help_process.stdout):
        status, _, stderr = command(*arguments)
        assert status == 0, stderr


def test_stored_config_reproduces_run(command, finished, tmp_path):
    status, stdout, stderr = command("train", "--config", finished.folder / "config.toml")
    (directory,) = (tmp_path / "runs").iterdir()
    assert status == 0
    for name in ("metrics.csv", "policies.safetensors", "config.toml"):
        assert (directory / name).read_bytes() == (finished.folder / name).read_bytes()
    assert "3 seeds of 2,000 steps" in stderr
    assert re.search(r"100% +[\d,]+ steps/s +0:00:00 left +return \d", stderr)
    assert "\x1b" not in stdout + stderr
    assert re.search(rf"mean +{finished.eval_return.mean():.1f} +\(95% interval", stdout)
    assert re.search(r"interquartile mean.*\n.*solved.* 0 of 3.*\n.*worst +seed", stdout)


def test_flags_override_file_and_divergence_is_reported(command, finished, tmp_path):
    flags = "--lr=1e30", "--total_steps", "1e3", "--out", "run"
    status, stdout, _ = command("train", "--config", finished.folder / "config.toml", *flags)
    summary = read_strict_json(tmp_path / "run/summary.json")
    assert (status, summary["env_steps"], summary["config"]["hidden"]) == (0, 1_000, [16, 8])
    assert (summary["solved"], summary["diverged"]) == (0, [0, 1, 2])
    assert summary["eval_return"] == [None] * 3
    assert re.search("diverged +3 of 3", stdout)
    assert "nan" not in stdout
    _, _, stderr = command("export", "run")
    assert "diverged" in stderr


def test_terminal_shows_live_progress_bar(command, finished, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    config_path = finished.folder / "config.toml"
    status, stdout, stderr = command("train", "--config", config_path, "--seeds", 1)
    assert status == 0
    assert re.search("━.*100%.*steps/s", stderr)
    assert "one seed gives no interval" in stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0", "--seeds must be at least 1"),
        ("--total-steps -2e5", "--total-steps must be at least 1"),
        ("--lr -1e-3", "--lr must be at least 0"),
        ("--lr nan", "--lr must be a finite"),
        ("--gamma 1.5", "--gamma must be at most 1"),
        ("--hidden 64 -1", "--hidden must be at least 1"),
        ("--hidden -1 64", "--hidden must be at least 1"),
        ("--batch-size many", "--batch-size must be a number"),
        ("--total-steps 5000", "no update would ever happen.*--learning-starts"),
        ("--buffer-size 1e12", "--buffer-size.* GB"),
        ("--seeds 1e8", "GB of memory.*--seeds"),
        ("--hidden 1e6 1e6", "GB of memory.*--hidden"),
        ("--env acrobot", "did you mean Acrobot-v1"),
        ("--env FrozenLake", "did you mean FrozenLake-misc"),
        ("--env brekout-minatar", "did you mean Breakout-MinAtar"),
        ("--env pendulum-v1", "Pendulum-v1 cannot be used.*continuous"),
        ("--env Pong-misc", "cannot be used.*wall"),
        ("--env own:Mine", "it again as env="),
        ("--env-param length", "--env-param takes NAME=VALUE"),
        ("--env-param lenght=1", "did you mean length"),
        ("--env-param length=1 --env-param length=2", "twice"),
        ("--env-param length=nan", "length must be a finite"),
        ("--env Snake-misc --head c51 --env-param reward_apple=9", "needs --v-min and --v-max"),
        ("--head c51 --v-min 200", "--v-min 200 must be below --v-max 100"),
        ("--head c15", "--head must be scalar or c51 or quantile"),
        ("--preset rainbo", "did you mean rainbow"),
        ("--tau 0", "--tau must be above 0"),
        ("--lr-decay-steps 1e5", "learning rate would be 0 from --lr-decay-steps"),
        ("--updates-per-round 1e6", "--updates-per-round .* more than"),
        ("--checkpoint-seconds 0", "--checkpoint-seconds"),
        ("--learning-rate 1", "did you mean --lr"),
        ("--double false", "takes no value"),
        ("--config absent.toml", "absent.toml: No such file"),
        ("--resume absent", "no such (folder|directory)"),
        ("--out=", "--out is empty"),
        (f"--out {os.devnull}/run", "cannot write.*--out"),
    ],
)
def test_invalid_input_fails_before_compiling(command, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("purejaxdqn.runtime.trainer.compile_for_group", pytest.fail)
    status, stdout, stderr = command("train", *flags.split())
    assert (status, stdout) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", stderr)
    assert list(tmp_path.iterdir()) == []


def test_train_does_not_overwrite_files(command, run_copy, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.csv").write_text("unrelated data")
    files_before = read_directory(tmp_path)
    for directory, message in ((run_copy, "already holds a run"), ("other", "would overwrite")):
        status, _, stderr = command("train", "--out", directory)
        assert status == 2
        assert message in stderr
    assert read_directory(tmp_path) == files_before


@pytest.mark.parametrize(
    ("package", "line"), [("tensorboard", "train --tensorboard"), ("onnx", "export run")]
)
def test_missing_package_error_has_install_command(command, monkeypatch, package, line):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, stderr = command(*line.split())
    assert status == 2
    assert stderr.endswith(f" -m pip install {package}\n")
    assert sys.executable in stderr


def test_stored_config_without_decay_gets_none_from_default_preset(command, monkeypatch):
    configs, stored = [], Config(env="Acrobot-v1")
    monkeypatch.setattr("purejaxdqn.run", lambda config, **_: configs.append(config))
    monkeypatch.setattr("purejaxdqn.cli.printing.print_result", print)
    Path("config.toml").write_text(format_toml(stored), "utf-8")
    assert command("train", "--config", "config.toml")[0] == 0
    assert configs == [stored]
