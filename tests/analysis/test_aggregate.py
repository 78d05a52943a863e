"""Comparisons over several environments: method inference and normalised scores."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks.synthetic import make_synthetic_result, save_run, save_sweep_record
from purejaxdqn import InputError, compare
from purejaxdqn.analysis.plots import make_plots

SHORT_SCHEDULE = {"total_steps": 12_000, "log_every": 4_000, "eval_every": 6_000}
OFFSETS = np.arange(6)


def make_result(returns, **settings):
    return make_synthetic_result(returns, **SHORT_SCHEDULE | settings)


# As with presets, `lr`, `hidden` and `gamma` depend on the environment, and `lr` on the method too.
RUNS = {
    "a": make_result(380 + OFFSETS, lr=0.1, munchausen=True),
    "b": make_result(475 + OFFSETS, lr=0.2),
    "c": make_result(-100 - OFFSETS, env="Acrobot-v1", lr=0.3, hidden=(8,), munchausen=True),
    "d": make_result(-300 - OFFSETS, env="Acrobot-v1", lr=0.4, hidden=(8,), total_steps=24_000),
    "e": make_result(-110 - OFFSETS, env="MountainCar-v0", gamma=0.9, munchausen=True),
    "f": make_result(-190 - OFFSETS, env="MountainCar-v0", gamma=0.9),
}


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """`RUNS` as a sweep over `env` and `munchausen`."""
    directory = tmp_path_factory.mktemp("sweep")
    point_names = [f"{index}_env=x_munchausen=y" for index in range(len(RUNS))]
    for point_name, result in zip(point_names, RUNS.values(), strict=True):
        save_run(result, directory / point_name)
    return save_sweep_record(directory, ["env", "munchausen"], point_names)


def get_method_names(runs):
    return {method.method for method in compare(runs).aggregate.methods}


def test_aggregate_infers_methods_and_normalizes_scores():
    comparison = compare(RUNS)
    aggregate = comparison.aggregate
    ranges = [(entry.low, entry.high) for entry in aggregate.normalization.values()]
    assert ranges == [(0, 475), (-500, -100), (-200, -110)]
    assert [method.method for method in aggregate.methods] == ["munchausen", "no munchausen"]
    np.testing.assert_allclose(aggregate.methods[1].scores[1], (200 - OFFSETS) / 400)
    expected_gap = np.mean([1 - 382.5 / 475, 2.5 / 400, 2.5 / 90])
    assert aggregate.methods[0].optimality_gap.value == pytest.approx(expected_gap)
    assert aggregate.pairs[0].probability.value == pytest.approx(2 / 3)
    assert "A seed of munchausen is likelier to beat one of no munchausen" in str(comparison)
    assert comparison.differing_settings.keys() == {"env", "lr", "munchausen", "total_steps"}
    serialized = json.loads(json.dumps(comparison.as_dict(), allow_nan=False))["aggregate"]
    assert serialized["methods"][0]["iqm"]["value"] == aggregate.methods[0].iqm.value


def test_normalize_overrides_default_range():
    ranges = {"CartPole-v1": (380, 390), "Acrobot-v1": (-500, -100), "MountainCar-v0": (-200, -110)}
    aggregate = compare(RUNS, normalize=ranges).aggregate
    np.testing.assert_allclose(aggregate.methods[1].scores[0], OFFSETS / 10)


def test_normalize_rejects_unknown_environment():
    with pytest.raises(InputError, match="did you mean CartPole-v1"):
        compare(RUNS["a"], normalize={"Cartpol-v1": (0, 1)})


def test_method_name_ignores_env_specific_setting_and_pools_base_seeds():
    runs = [
        make_result(OFFSETS, env=env, n_step=n_step, lr=lr * n_step)
        for env, lr in (("CartPole-v1", 0.1), ("Catch-bsuite", 0.7))
        for n_step in (1, 3)
    ]
    extra_run = make_result(OFFSETS, env="Catch-bsuite", n_step=3, lr=0.7 * 3, seed=1)
    methods = compare(runs, extra_run).aggregate.methods
    seed_counts = {method.method: list(map(len, method.scores)) for method in methods}
    assert seed_counts == {"n step 1": [6, 6], "n step 3": [6, 12]}
    # Runs with the same base seed are not independent, so they cannot be pooled.
    assert compare(runs, runs[0], runs[1]).aggregate is None


def test_methods_are_named_by_run_names_or_settings_and_not_pooled():
    n_steps = {"CartPole-v1": 16, "Acrobot-v1": 2}
    runs = {f"tuned-{env}": make_result(OFFSETS, env=env, n_step=n_steps[env]) for env in n_steps}
    runs |= {f"ablated {env}": make_result(OFFSETS, env=env, seed=1) for env in n_steps}
    assert get_method_names(runs) == {"tuned", "ablated"}
    assert get_method_names(list(runs.values())) == {"n step 1", "other n step"}
    assert compare({"all": list(runs.values())}).aggregate is None


def test_method_name_indicates_confounded_settings():
    runs = [
        make_result(OFFSETS, env=env, dueling=is_enabled, huber=is_enabled)
        for env in ("CartPole-v1", "Acrobot-v1")
        for is_enabled in (True, False)
    ]
    assert get_method_names(runs) == {"dueling, etc.", "no dueling, etc."}
    # One method with more environments does not displace two methods that share theirs.
    external = {"PPO": dict.fromkeys(["CartPole-v1", "Pong", "Qbert"], OFFSETS)}
    assert len(compare(runs, external).aggregate.methods) == 2


def test_command_aggregates_named_method_with_external_scores(command):
    for name in "ace":
        save_run(RUNS[name], Path(name))
    rows = [f"PPO,{env},{score}" for env in ("CartPole-v1", "Acrobot-v1") for score in (-1, 0)]
    Path("ppo.csv").write_text("\n".join(["method,env,score", *rows]))
    status, stdout, _ = command("compare", "M=a", "M=c", "M=e", "ppo.csv", "--json")
    assert status == 0
    comparison = json.loads(stdout)
    aggregate = comparison["aggregate"]
    assert list(aggregate["normalization"]) == ["CartPole-v1", "Acrobot-v1"]
    assert {method["method"] for method in aggregate["methods"]} == {"M", "PPO"}
    assert aggregate["left_out"] == ["e"]
    assert aggregate["pairs"][0]["better"] is None  # PPO has only two seeds
    assert not any(pair["paired"] for pair in comparison["pairs"])


def test_plots_use_readable_labels_and_one_color_per_method(sweep_directory):
    comparison = compare(sweep_directory)
    assert "no munchausen on Acrobot-v1 & " in comparison.to_latex()
    plots = [plot for section in make_plots(comparison).values() for plot in section]
    names = {plot.name for plot in plots}
    assert {"aggregate", "improvement", "profiles", "sample-efficiency"} < names
    assert {"final-returns-1-CartPole-v1", "final-returns-2-Acrobot-v1"} < names
    colors_by_method = {}
    for name, _, figure in plots:
        (legend,) = figure.legends
        texts = (*legend.texts, *figure.axes[0].get_yticklabels())
        assert not any("_" in text.get_text() for text in texts)
        for text, handle in zip(legend.texts, legend.legend_handles, strict=True):
            if "munchausen" in text.get_text():
                colors_by_method.setdefault(text.get_text(), set()).add(handle.get_color())
        if "curves" in name or "efficiency" in name:
            assert figure.axes[0].lines[0].get_xdata()[0] == 0
    (first_color,), (second_color,) = colors_by_method.values()
    assert first_color != second_color


def test_command_writes_aggregate_tables(sweep_directory, command):
    run_directories = sorted(path for path in sweep_directory.iterdir() if path.is_dir())
    assert command("compare", *run_directories, "--tables", "out")[0] == 0
    methods = pd.read_csv("out/table-aggregate.csv")["method"].tolist()
    assert methods == ["munchausen", "no munchausen"]
    assert r"\toprule" in Path("out/table-improvement.tex").read_text()


@pytest.mark.parametrize(
    ("env_ids", "expected"),
    [
        (["own:Inv#ad573668", "shop:Shop"], ["Inv", "Shop"]),
        (["own:Inv#1", "own:Inv#2"], ["Inv 1", "Inv 2"]),
    ],
)
def test_custom_env_name_omits_module_and_digest(env_ids, expected):
    comparison = compare(make_result(OFFSETS, env=env_id) for env_id in env_ids)
    assert [run.environment for run in comparison.runs] == expected


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "small-sample"), (["--interval", "percentile"], "percentile")]
)
def test_command_selects_interval_method(flags, expected, command):
    rows = [f"A,{env},{score}" for env in "XY" for score in OFFSETS]
    Path("scores.csv").write_text("\n".join(["method,env,score", *rows]))
    _, stdout, _ = command("compare", "scores.csv", "--json", *flags)
    assert json.loads(stdout)["aggregate"]["interval"] == expected
