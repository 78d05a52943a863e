"""Print rliable's aggregates of two methods' scores as one JSON line of [value, low, high].

usage, in rliable's virtual environment: python rliable_estimates.py FILE

FILE has a JSON array of shape (2, seeds, environments).
"""

import json
import sys
from pathlib import Path

import numpy as np
from rliable import library, metrics

RESAMPLE_COUNT = 4_000
THRESHOLDS = np.linspace(0, 1, 11)

a, b = np.array(json.loads(Path(sys.argv[1]).read_text()))
np.random.seed(0)
estimates = {}
for name, statistic, scores in (
    ("iqm", metrics.aggregate_iqm, a),
    ("median", metrics.aggregate_median, a),
    ("mean", metrics.aggregate_mean, a),
    ("optimality gap", metrics.aggregate_optimality_gap, a),
    ("improvement", metrics.probability_of_improvement, (a, b)),
):
    values, bounds = library.get_interval_estimates({"a": scores}, statistic, reps=RESAMPLE_COUNT)
    estimates[name] = [values["a"], *bounds["a"].ravel()]
values, bounds = library.create_performance_profile({"a": a}, THRESHOLDS, reps=RESAMPLE_COUNT)
estimates["profile"] = [values["a"].tolist(), *bounds["a"].tolist()]
print(json.dumps(estimates))
