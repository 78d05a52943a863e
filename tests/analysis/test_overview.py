"""Comparisons on many environments: the order of the output, one table and one grid."""

import base64
import re

import numpy as np
import pytest
from scipy import stats

from benchmarks.synthetic import make_atari_scores, make_synthetic_result
from purejaxdqn import compare, report
from purejaxdqn.analysis.atari_games import REFERENCE_SCORES

METHODS = ["A", "B", "C", "D", "environment", "<b>$F$"]
GAME_COUNT = 8
SCORES = make_atari_scores(METHODS, GAME_COUNT, seed_count=5, step_count=3)
FINAL_SCORES = SCORES[SCORES["step"] == SCORES["step"].max()]


@pytest.fixture(scope="module")
def comparison():
    return compare(SCORES)


def test_aggregate_matches_published_definitions(comparison):
    points = FINAL_SCORES[FINAL_SCORES["method"] == "C"]["score"].to_numpy().reshape(GAME_COUNT, 5)
    random, human = np.array(list(REFERENCE_SCORES.values())[:GAME_COUNT]).T
    scores = (points.T - random) / (human - random)
    expected = [stats.trim_mean(scores, 0.25, None), np.median(scores.mean(axis=0)), scores.mean()]
    row = comparison.to_frame("aggregate").set_index("method").loc["C"]
    assert row[["interquartile mean", "median", "mean"]].tolist() == pytest.approx(expected)


def test_text_leads_with_aggregate_and_has_one_row_per_game(comparison):
    text = str(comparison)
    assert text.startswith("Human-normalised scores on 8 environments\n")
    first_screen = " ".join(text.splitlines()[:24])
    assert "<b>$F$ has the highest interquartile mean" in first_screen
    assert "likelier to win than to lose against" in first_screen
    assert "all 15 pairs of methods" in " ".join(text.split())
    assert text.count("\n  ALE/Amidar-v5 ") == 1
    assert "Final greedy return" not in text
    assert len(comparison.to_frame("finals")) == len(METHODS) * GAME_COUNT


def test_pairs_are_corrected_within_their_environment(comparison):
    one_game = compare(SCORES[SCORES["env"] == "ALE/Alien-v5"])
    expected = [pair.difference for pair in one_game.pairs]
    assert [pair.difference for pair in comparison.pairs[:5]] == expected
    assert comparison.corrected_for == 15
    assert one_game.pairs[-1].better


def test_table_has_means_and_marks_significant_differences(comparison):
    expected = FINAL_SCORES.pivot_table("score", "env", "method")
    frame = comparison.to_frame("environments")
    np.testing.assert_allclose(frame[METHODS], expected[METHODS])
    rows = [line for line in str(comparison).splitlines() if line.startswith("  ALE/")]
    for row, env in zip(rows, expected.index, strict=True):
        significant = [pair for pair in comparison.pairs if pair.better and pair.a.endswith(env)]
        assert row.count("<") == len(significant)
        assert re.findall(r"(\S+) \*", row) == [f"{expected.loc[env].max():,.1f}"]


def test_grid_has_panel_of_mean_curves_for_each_game(comparison):
    panels = comparison.plot("environments").axes
    assert [axes.get_title() for axes in panels] == list(REFERENCE_SCORES)[:GAME_COUNT]
    best_method = comparison.aggregate.methods[0].method
    rows = SCORES[(SCORES["method"] == best_method) & (SCORES["env"] == "ALE/Amidar-v5")]
    np.testing.assert_allclose(panels[1].lines[0].get_ydata(), rows.groupby("step")["score"].mean())


def test_plot_of_one_game_is_available_by_name(comparison):
    figure = comparison.plot("greedy-curves-2-ALE-Amidar-v5")
    assert figure.get_suptitle() == "Greedy return on ALE/Amidar-v5"


def test_grid_pools_training_curves_of_runs_without_periodic_evaluation():
    runs = [
        make_synthetic_result(
            [100 * (1 + seed)], env=f"own:Game{index}", seed=seed, total_steps=12_000, eval_every=0
        )
        for index in range(7)
        for seed in range(2)
    ]
    comparison = compare({"ours": runs})
    figure = comparison.plot("environments")
    assert figure.get_suptitle().startswith("Training return")
    expected = np.mean([run.metrics.episode_return[0, -1] for run in runs[:2]])
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(expected)
    assert comparison.to_frame("environments")["ours"].tolist() == [150] * 7


@pytest.mark.parametrize("scores", [[0.2, 60], [0.2, 1e6], [-300, 0.5]])
def test_profile_resolves_range_from_0_to_1(scores):
    comparison = compare({"A": {"X": scores, "Y": [0.4, 0.6]}}, normalized=True)
    axes = comparison.plot("profiles").axes[0]
    thresholds = axes.lines[0].get_xdata()
    assert np.sum((thresholds >= 0) & (thresholds <= 1)) >= 50
    left, zero, one, right = axes.xaxis.get_transform().transform(np.sort([0, 1, *axes.get_xlim()]))
    assert (one - zero) / (right - left) > 0.3


def test_report_has_four_plots_and_keeps_names_literal(tmp_path):
    page = report(FINAL_SCORES, out=tmp_path / "report.html").read_text("utf-8")
    svgs = [base64.b64decode(data).decode() for data in re.findall('base64,([^"]+)', page)]
    assert len(svgs) == 4
    assert all("&lt;b&gt;$F$" in text and "<b>" not in text for text in (page, *svgs))
    visible, details = page.split("<details>")
    assert visible.count("<td>ALE/Amidar-v5</td>") == 1
    assert "A on ALE/Amidar-v5" in details
