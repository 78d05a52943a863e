"""The points of a sweep: sampling, validation and grouping. No test here trains."""

import re

import numpy as np
import pytest

from purejaxdqn import Config, Range
from purejaxdqn.algorithms.custom.components import NO_CUSTOM_COMPONENTS
from purejaxdqn.config.settings import SaveOptions
from purejaxdqn.storage.sweep_directory import SweepPlan
from purejaxdqn.sweeps.search_space import SearchSpace
from purejaxdqn.sweeps.sweep import _make_point_groups


def test_random_points_are_reproducible_and_uniform():
    sample_count = 2_000
    ranges = {"lr": Range(1e-5, 1e-1, log=True), "gamma": Range(0.99, 0.999), "n_step": Range(1, 4)}
    space = SearchSpace({"dueling": [True, False]}, ranges, sample_count)
    configs = space.make_configs(Config, {})
    assert configs == space.make_configs(Config, {})

    samples = {axis: np.array([getattr(config, axis) for config in configs]) for axis in space.axes}
    lr_quantiles = np.quantile(np.log10(samples["lr"]), [0, 0.5, 1])
    np.testing.assert_allclose(lr_quantiles, [-5, -3, -1], atol=0.2)
    gamma_quantiles = np.quantile(samples["gamma"], [0, 0.5, 1])
    np.testing.assert_allclose(gamma_quantiles, [0.99, 0.9945, 0.999], atol=5e-4)
    n_step_frequencies = np.bincount(samples["n_step"]) / sample_count
    np.testing.assert_allclose(n_step_frequencies, [0, 0.25, 0.25, 0.25, 0.25], atol=0.04)
    assert samples["dueling"].mean() == pytest.approx(0.5, abs=0.05)


def test_c51_points_with_different_supports_get_separate_programs():
    configs = [Config(head="c51", gamma=gamma) for gamma in (0.9, 0.99)]
    plan = SweepPlan(["gamma"], False, configs, SaveOptions())
    groups = _make_point_groups(plan, NO_CUSTOM_COMPONENTS)
    assert [group.point_indices for group in groups] == [[0], [1]]
    assert [group.program.config.v_max for group in groups] == [10, 100]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs an axis"),
        ("--grid lr", "takes AXIS=VALUES"),
        ("--grid gama=0.9", "did you mean gamma"),
        ("--grid length=1,2", "written env_params.NAME"),
        ("--grid lr=1e-3,0.001", "none twice"),
        ("--grid lr=1 --grid lr=2", "set twice"),
        ("--grid lr=1,2 --lr 3", "cannot also have a flag"),
        ("--grid total-steps=100,000", "ambiguous"),
        ("--grid gamma=0.9,2", "--gamma must be at most 1"),
        ("--grid total_steps=2e4,5", "at total_steps=5: no update"),
        ("--grid env_params.length=1,-1", "at env_params.length=-1: .*above 0"),
        ("--grid hidden=[8,8],1e6x1e6", "at hidden=1,000,000 1,000,000: .* GB"),
        ("--range lr=1e-4:1e-2", "needs --random"),
        ("--range lr=1e-4 --random 2", "LOW:HIGH"),
        ("--range lr=1:0.1 --random 2", "lower number to a higher"),
        ("--range eps_end=0:1:log --random 2", "must start above 0"),
        ("--range double=true:false --random 2", "needs a number"),
        ("--range lr=0.1:1 --random 1e9", "from 1 to 10,000 points"),
        ("--grid priority_alpha=0.1,0.9", "change nothing without --prioritized"),
        ("--preset rainbow --grid eps_end=0,0.1", "change nothing with --noisy"),
        ("--grid env.max_steps_in_episode=1.000", "ambiguous"),
        ("--resume absent", "not a sweep"),
    ],
)
def test_invalid_sweep_fails_before_compiling(command, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("purejaxdqn.runtime.trainer.compile_for_group", pytest.fail)
    status, stdout, stderr = command("sweep", *flags.split())
    assert (status, stdout) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", stderr)
    assert list(tmp_path.iterdir()) == []
