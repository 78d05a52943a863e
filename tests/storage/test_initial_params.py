"""`init_from`: starting a run from the parameters of another."""

import dataclasses
import shutil
from pathlib import Path

import jax
import pytest
from helpers import SMALL, assert_same

from purejaxdqn import InputError, evaluate, load_run, make_train, run, sweep
from purejaxdqn.cli.init_from import make_config

pytestmark = pytest.mark.usefixtures("blank_learning_curve")

NEGLIGIBLE_LR = 1e-30  # updates leave the parameters bitwise unchanged


def test_each_seed_starts_from_the_same_seed_of_the_source(finished, tmp_path):
    result = run(SMALL, 2, init_from=finished, lr=NEGLIGIBLE_LR, env_params={}, progress=False)
    assert_same(result.params, jax.tree.map(lambda x: x[:2], finished.params))
    assert_same(result.initial_return, evaluate(finished, episodes=4).eval_return[:2])
    grid = {"lr": [NEGLIGIBLE_LR, 1e-3]}
    sweep(SMALL, grid, init_from=finished.folder, out=tmp_path, progress=False)
    assert_same(load_run(next(tmp_path.glob("1_*"))).params, finished.params)


def test_command_inherits_settings_and_resumes_without_source(run_copy, command):
    flags = "--env-param length=1 --total-steps 1000 --keep-state --out tuned"
    assert command("train", "--init-from", run_copy, *flags.split())[0] == 0
    overrides = {"total_steps": 1_000, "env_params": {"length": 1}, "eps_start": SMALL.eps_end}
    assert load_run("tuned").config == SMALL.replace(init_from=run_copy, **overrides)
    shutil.rmtree(run_copy)
    assert command("train", "--resume", "tuned", "--total-steps", 1_500)[0] == 0


def test_command_keeps_the_ratio_of_learning_rate_decay(finished, tmp_path):
    source = dataclasses.replace(finished, config=SMALL.replace(lr_end=2e-5), folder=None)
    assert make_config(init_from=source.save(tmp_path).folder, lr=1e-6).lr_end == 1e-8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 4", "has 3 seeds"),
        ("--hidden 8", "--hidden (16, 8), and this run has (8,)"),
        ("--dueling", "--dueling False"),
        ("--env Acrobot-v1", "other observations or actions"),
    ],
)
def test_incompatible_source_is_rejected_before_writing(flags, message, finished, command):
    status, _, stderr = command("train", "--init-from", finished.folder, *flags.split())
    assert status == 2
    assert message in stderr
    assert list(Path().iterdir()) == []


def test_make_train_rejects_init_from(finished):
    with pytest.raises(InputError, match="does no I/O"):
        make_train(SMALL.replace(init_from=finished))


def test_unsaved_source_is_rejected(finished):
    with pytest.raises(InputError, match=r"result\.save"):
        SMALL.replace(init_from=dataclasses.replace(finished, folder=None))
