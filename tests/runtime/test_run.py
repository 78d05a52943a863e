"""The results, files and live metrics of `run`."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL, assert_same, read_strict_json, train_three_agents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from purejaxdqn import Config, run
from purejaxdqn.plotting.learning_curve import render_learning_curve


def test_run_matches_make_train(finished):
    # The two are compiled separately, and may round differently.
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-4),
        train_three_agents().params,
        finished.params,
    )


def test_base_seed_changes_every_agent(finished):
    result = run(SMALL, seed=1, progress=False)
    assert set(result.metrics.loss[:, -1]).isdisjoint(finished.metrics.loss[:, -1])


def test_logging_and_evaluation_do_not_affect_training(finished):
    assert_same(run(SMALL, log_every=77, eval_every=130, progress=False).params, finished.params)


def test_summary_describes_the_result(finished):
    summary = read_strict_json(finished.folder / "summary.json")
    assert Config(**summary["config"]) == SMALL
    assert summary["eval_return"] == finished.eval_return.tolist()
    assert summary["mean"]["value"] == pytest.approx(finished.eval_return.mean())
    assert summary["format_version"] == 3
    assert (summary["env_steps"], summary["updates"], summary["target_syncs"]) == (2_000, 450, 20)
    assert min(summary["timing"]["compile_s"], summary["timing"]["train_s"]) > 0
    machines = read_strict_json(finished.folder / "run.json")["machines"]
    assert machines[0]["versions"]["jax"] == jax.__version__


def test_metrics_csv_equals_data_frame(finished):
    frame = finished.to_frame()
    assert frame[["step", "seed"]].values.tolist() == [
        [step, seed] for step in (500, 1_000, 1_500, 2_000) for seed in range(3)
    ]
    stored_frame = pd.read_csv(finished.folder / "metrics.csv").astype(frame.dtypes)
    pd.testing.assert_frame_equal(stored_frame, frame, check_exact=True)
    assert "nan" not in (finished.folder / "metrics.csv").read_text()


def test_learning_curve_shows_training_and_greedy_returns(finished):
    lines = {line.get_label(): line for line in finished.plot().axes[0].lines}
    training, greedy = lines["training, with exploration"], lines["greedy evaluation"]
    assert greedy.get_xdata().tolist() == [0, 1_000, 2_000]
    expected = finished.metrics.eval_return[:, 1::2].mean(axis=0)
    np.testing.assert_allclose(greedy.get_ydata()[1:], expected, rtol=1e-5)
    expected = finished.metrics.episode_return.mean(axis=0)
    np.testing.assert_allclose(training.get_ydata()[1:], expected, rtol=1e-5)
    assert (finished.folder / "learning_curve.png").read_bytes() == render_learning_curve(finished)


def test_callback_csv_and_tensorboard_receive_each_row(tmp_path):
    rows, csv_row_counts = [], []

    def record_row(row):
        rows.append(row)
        csv_row_counts.append(len(pd.read_csv(tmp_path / "metrics.csv")))

    result = run(SMALL, out=tmp_path, callback=record_row, tensorboard=True, progress=False)
    assert [row.step for row in rows] == [500, 1_000, 1_500, 2_000]
    assert csv_row_counts == [3, 6, 9, 12]
    assert_same(np.stack([row.loss for row in rows], axis=1), result.metrics.loss)
    assert not (tmp_path / "checkpoints").exists()

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged_losses = [event.value for event in events.Scalars("loss/seed_2")]
    assert logged_losses == result.metrics.loss[2].tolist()
    assert [event.step for event in events.Scalars("mean/eval_return")] == [1_000, 2_000]
