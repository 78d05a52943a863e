"""`compare` on one environment: ranking, pairs, run names and invalid input."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.synthetic import make_synthetic_result, save_run, save_sweep_record
from purejaxdqn import InputError, compare
from purejaxdqn.storage.sweep_directory import read_sweep

OFFSETS = np.linspace(-20, 20, 16)
GOOD = make_synthetic_result(478 + OFFSETS)
POOR = make_synthetic_result(200 - OFFSETS, double=False, seed=1)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare") / "sweep"
    save_sweep_record(directory, ["double"], ["good", "poor", "unfinished"])
    save_run(GOOD, directory / "good")
    save_run(POOR, directory / "poor")
    save_run(make_synthetic_result(450 + OFFSETS, seed=7), directory / "winner")
    return directory


def collapse_whitespace(value):
    return " ".join(str(value).split())


def test_command_prints_differing_settings_and_better_run(sweep_directory, command):
    status, stdout, _ = command("compare", sweep_directory / "poor", sweep_directory / "good")
    assert status == 0
    assert "run seed double good 0 true poor 1 false Final" in collapse_whitespace(stdout)
    assert "good is better than poor: its mean return is higher by 278.0" in stdout
    assert stdout == f"{compare({'poor': POOR, 'good': GOOD})}\n"


def test_json_describes_finished_points_of_sweep(sweep_directory, command):
    comparison = json.loads(command("compare", sweep_directory, "--json")[1])
    good, poor = comparison["runs"]
    assert (good["name"], good["rank"], good["solved"], poor["rank"]) == ("good", 1, 9, 2)
    assert good["mean"]["low"] < 478 == pytest.approx(good["iqm"]["value"])
    assert good["area_under_curve"]["low"] > poor["area_under_curve"]["high"]
    assert poor["steps_to_solve"] == {"median": None, "low": None, "high": None, "seeds": 0}
    (pair,) = comparison["pairs"]
    assert (pair["better"], pair["paired"]) == ("good", False)
    assert pair["probability_of_improvement"]["value"] == 1
    (sweep,) = comparison["sweeps"]
    assert (sweep["unfinished"], sweep["winner_settings"]) == (1, {"double": True})
    assert "scored 450.0" in comparison["conclusions"][-1]


def test_pairing_requires_equal_base_seeds():
    paired = compare(GOOD, make_synthetic_result(476 + OFFSETS, seed=0))
    unpaired = compare(GOOD, make_synthetic_result(476 + OFFSETS, seed=1))
    assert paired.pairs[0].better == "run 1"
    assert unpaired.pairs[0].better is None
    assert "Cannot tell with this many seeds" in str(unpaired)


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        ([500], [9], "no result from so few"),
        ([500, 499], [9, 10, 11], "no result from so few"),
        ([500] * 16, [500] * 16, "identical, seed for seed"),
        ([np.nan] * 16, [np.nan] * 16, "identical, seed for seed"),
        ([500] * 16, [500] * 20, "could be anything from -"),
    ],
)
def test_pair_is_undecided_with_few_seeds_or_equal_scores(a, b, reason):
    comparison = compare(make_synthetic_result(a), make_synthetic_result(b))
    json.dumps(comparison.as_dict(), allow_nan=False)
    text = collapse_whitespace(comparison)
    assert reason in text
    assert "nan" not in text.lower()
    assert "is better" not in text


def test_notes_name_runs_with_wide_intervals():
    runs = {
        "few": make_synthetic_result([500, 495, 448, 500]),
        "many": make_synthetic_result(250 + 12 * OFFSETS),
    }
    (note,) = [note for note in compare(runs).as_dict()["notes"] if "well beyond" in note]
    assert note.endswith(": few.")


def test_diverged_seed_counts_below_every_return():
    returns = {"all": [np.nan] * 2, "half": [-1, np.nan], "none": [-2, -8]}
    comparison = compare(
        {name: make_synthetic_result(returns[name], env="own:Maze") for name in returns}
    )
    means = [(run.name, run.scores.mean.value) for run in comparison.runs]
    assert means == [("none", -5), ("half", -8.5), ("all", -16)]
    assert "solved" not in str(comparison).replace("unsolved", "")


def test_diverged_seed_does_not_count_as_ever_solved():
    diverged = dataclasses.replace(GOOD, eval_return=np.full(16, np.nan, np.float32))
    assert [run.steps_to_solve.seeds for run in compare(GOOD, diverged).runs] == [9, 0]


@pytest.mark.parametrize(
    "settings", [{"env": "Acrobot-v1"}, {"env_params": {"gravity": 5.0}}, {"eval_epsilon": 0.05}]
)
def test_different_environments_are_not_ranked(settings):
    comparison = compare(make_synthetic_result(OFFSETS + 30, **settings), POOR, GOOD)
    assert [(pair.a, pair.b) for pair in comparison.pairs] == [("run 3", "run 2")]
    assert [run.rank for run in comparison.runs] == [1, 1, 2]
    assert "different environments are not ranked" in str(comparison)


def test_eval_epsilon_appears_in_settings_and_titles():
    comparison = compare(GOOD, make_synthetic_result(OFFSETS + 30, eval_epsilon=0.05))
    assert comparison.differing_settings == {"eval_epsilon": {"run 1": 0, "run 2": 0.05}}
    assert "Final ε-greedy return" in str(comparison)


def test_many_runs_are_paired_with_best_and_corrected_for_all_pairs():
    runs = [make_synthetic_result(100 + 5 * index + OFFSETS, seed=index) for index in range(8)]
    comparison = compare(runs)
    assert [pair.a for pair in comparison.pairs] == ["run 8"] * 7
    assert comparison.corrected_for == 28
    assert comparison.pairs[1].better is None
    assert compare(runs[7], runs[5]).pairs[0].better  # the same pair, without the correction
    assert "whether it is better than run 7, run 6 and run 5." in collapse_whitespace(comparison)


def test_run_names_are_unique(sweep_directory, tmp_path):
    original = sweep_directory / "good"
    copy = shutil.copytree(original, tmp_path / "good")
    names = [run.name for run in compare(original, copy, copy).runs]
    assert names == [str(original), str(copy), f"{copy} (2)"]


def test_control_characters_in_run_name_are_escaped():
    assert r"[red]\x1b[2J\n has a mean" in str(compare({"[red]\x1b[2J\n": GOOD}))


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "at least one run"), ("", "empty"), (3, "not int"), ("missing", "no such directory")],
)
def test_compare_rejects_invalid_source(source, message):
    with pytest.raises(InputError, match=message):
        compare(source)


def test_compare_rejects_sweep_without_finished_points(tmp_path):
    with pytest.raises(InputError, match="no point of the sweep"):
        compare(save_sweep_record(tmp_path, ["lr"], ["a"]))


@pytest.mark.parametrize(
    "points", [["../a"], ["/a"], ["a\\b"], [".."], ["."], [""], ["winner"], ["a", "a"], [1], "a"]
)
def test_read_sweep_rejects_points_that_are_not_distinct_subdirectories(points, tmp_path):
    with pytest.raises(InputError, match=r"sweep\.json is damaged"):
        read_sweep(save_sweep_record(tmp_path, ["lr"], points))


@pytest.mark.parametrize("subcommand", ["compare", "report"])
def test_missing_run_is_reported_before_importing_jax(subcommand, tmp_path):
    argv = [sys.executable, "-X", "importtime", "-m", "purejaxdqn", subcommand]
    process = subprocess.run([*argv, tmp_path / "missing"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "no such directory" in process.stderr
    assert " jax" not in process.stderr
