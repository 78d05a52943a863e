"""`Metrics` with extras, and the steps at which metrics are measured."""

import copy
import pickle

import jax
import pytest

from purejaxdqn import Config
from purejaxdqn.algorithms.metrics import METRIC_NAMES, Metrics, make_log_schedule

# "count" and "index" are methods of a tuple, and must not be shadowed here.
VALUES = {name: index for index, name in enumerate([*METRIC_NAMES, "bonus", "count", "index"])}


@pytest.mark.parametrize(
    "copy_metrics",
    [
        copy.copy,
        copy.deepcopy,
        lambda metrics: pickle.loads(pickle.dumps(metrics)),
        lambda metrics: jax.tree.map(int, metrics),
    ],
    ids=["copy", "deepcopy", "pickle", "pytree"],
)
def test_copy_keeps_every_metric_as_an_attribute(copy_metrics):
    metrics = copy_metrics(Metrics.from_dict(VALUES))
    assert {name: getattr(metrics, name) for name in VALUES} == VALUES
    assert list(metrics.as_dict().items()) == list(VALUES.items())


def test_dir_lists_extras():
    assert set(VALUES) <= set(dir(Metrics.from_dict(VALUES)))


def test_unknown_metric_raises_attribute_error():
    with pytest.raises(AttributeError, match="there is no metric 'bonsu'"):
        _ = Metrics.from_dict(VALUES).bonsu


@pytest.mark.parametrize(
    ("settings", "expected_steps", "expected_evaluate"),
    [
        ({"log_every": 40, "eval_every": 50}, [40, 50, 80, 100], [0, 1, 0, 1]),
        ({"log_every": 50, "eval_every": 0}, [50, 100], [0, 1]),
        ({"log_every": 500}, [100], [1]),
        ({"log_every": 7, "num_envs": 30}, [30, 60, 90, 120], [0, 0, 0, 1]),
    ],
)
def test_log_schedule_follows_the_settings(settings, expected_steps, expected_evaluate):
    schedule = make_log_schedule(Config(total_steps=100, learning_starts=0, **settings))
    assert schedule.steps.tolist() == expected_steps
    assert schedule.evaluate.tolist() == expected_evaluate
