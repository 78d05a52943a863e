"""Diverged seeds on an environment whose lowest return is unknown."""

import json

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result, save_run, save_sweep_record
from purejaxdqn import compare, report


def make_scores(center, diverged_count=0, seed_count=16):
    finite = center + np.linspace(-5, 5, seed_count - diverged_count)
    return np.append(np.full(diverged_count, np.nan), finite)


def compare_scores(**scores):
    return compare({name: {"MyGame": values} for name, values in scores.items()})


@pytest.mark.parametrize(
    ("unstable_mean", "stable_mean", "diverged_count"),
    [(900, 815, 8), (900, 815, 3), (-100, -200, 8), (50, -50, 8), (0.9, 0.1, 12), (9000, 10, 8)],
)
def test_diverging_method_does_not_outrank_stable_method(
    unstable_mean, stable_mean, diverged_count
):
    comparison = compare_scores(
        unstable=make_scores(unstable_mean, diverged_count), stable=make_scores(stable_mean)
    )
    assert [run.name for run in comparison.runs] == ["stable", "unstable"]
    assert comparison.pairs[0].better != "unstable"


def test_one_diverged_seed_does_not_hide_large_difference():
    comparison = compare_scores(strong=make_scores(900, 1), weak=make_scores(100))
    assert comparison.pairs[0].better == "strong"
    assert "1 in strong (as a penalty of -715)" in " ".join(comparison.as_dict()["notes"])


def test_pair_is_undecided_if_result_depends_on_penalty():
    comparison = compare_scores(unstable=make_scores(900, 8), stable=make_scores(815))
    (pair,) = comparison.as_dict()["pairs"]
    assert (pair["better"], pair["depends_on_divergence"]) == (None, True)
    assert pair["difference"]["low"] < 0 < pair["difference"]["value"]
    assert "depends on the returns of the diverged seeds" in pair["verdict"]


def test_stable_method_with_higher_scores_is_better():
    comparison = compare_scores(unstable=make_scores(815, 8), stable=make_scores(900))
    assert comparison.pairs[0].better == "stable"


@pytest.mark.parametrize("normalize", [None, dict.fromkeys("XY", (800, 900))])
def test_aggregate_ranks_stable_method_first(normalize):
    scores = {"unstable": make_scores(900, 8), "stable": make_scores(815)}
    by_method = {name: dict.fromkeys("XY", values) for name, values in scores.items()}
    comparison = compare(by_method, normalize=normalize)
    aggregate = comparison.aggregate
    assert comparison.to_frame("aggregate")["diverged"][1] == 16
    assert [method.method for method in aggregate.methods] == ["stable", "unstable"]
    assert aggregate.pairs[0].probability.value == 0.5  # a diverged seed loses to every other


def test_sweep_table_and_report_rank_stable_point_first(tmp_path):
    directory = save_sweep_record(tmp_path / "sweep", ["lr"], ["unstable", "stable"])
    settings = {"env": "own:Costs", "total_steps": 12_000, "log_every": 4_000}
    save_run(
        make_synthetic_result(make_scores(-100, 8), lr=0.1, **settings), directory / "unstable"
    )
    save_run(make_synthetic_result(make_scores(-200), lr=0.01, **settings), directory / "stable")
    assert compare(directory).to_frame()["run"].tolist() == ["stable", "unstable"]
    page = report(directory, out=tmp_path / "report.html").read_text("utf-8")
    assert "unstable is better" not in page


def test_summary_of_one_run_counts_diverged_seeds_below_every_return(tmp_path):
    result = make_synthetic_result([-100, -110, np.nan, np.nan], env="own:Costs")
    summary = json.loads((save_run(result, tmp_path / "run") / "summary.json").read_text())
    assert summary["mean"]["value"] == pytest.approx((-100 - 110 - 2 * 220) / 4)


@pytest.mark.parametrize(
    "settings", [{"env": "own:Costs"}, {"env": "MetaMaze-misc", "env_params": {"punishment": -5}}]
)
def test_run_that_diverges_before_any_episode_has_no_score(settings, tmp_path):
    diverged = make_synthetic_result([np.nan] * 4, **settings)
    diverged.metrics.episode_return[:] = np.nan
    diverged.metrics.diverged[:] = True
    assert np.isnan(diverged.scores.mean.value)
    summary = json.loads((save_run(diverged, tmp_path / "run") / "summary.json").read_text())
    assert summary["mean"]["value"] is None
    assert "no score" in str(compare(diverged))
    comparison = compare(diverged, diverged)
    json.dumps(comparison.as_dict(), allow_nan=False)
    assert "nan" not in str(comparison)
    assert report(diverged, diverged, out=tmp_path / "report.html").exists()
    stable = make_synthetic_result([-30, -20, -25, -22], **settings)
    assert compare({"diverged": diverged, "stable": stable}).runs[0].name == "stable"
