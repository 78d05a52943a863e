"""A comparison as JSON-compatible data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from purejaxdqn.analysis.aggregate import Aggregate
from purejaxdqn.analysis.comparison_data import ComparisonData, SweepSummary
from purejaxdqn.analysis.conclusions import describe_pair, list_conclusions
from purejaxdqn.analysis.notes import list_notes
from purejaxdqn.analysis.ranking import RankedRun
from purejaxdqn.statistics.intervals import CONFIDENCE

FORMAT_VERSION = 1


def serialize_comparison(comparison: ComparisonData) -> dict[str, Any]:
    """Return `comparison` in strict JSON's types, with None for NaN."""
    aggregate = comparison.aggregate
    content = {
        "format_version": FORMAT_VERSION,
        "confidence": CONFIDENCE,
        "runs": [_serialize_run(run) for run in comparison.runs],
        "pairs": [pair._asdict() | {"verdict": describe_pair(pair)} for pair in comparison.pairs],
        "corrected_for": comparison.corrected_for,
        "differing_settings": comparison.differing_settings,
        "sweeps": [_serialize_sweep(sweep) for sweep in comparison.sweeps],
        "aggregate": _serialize_aggregate(aggregate) if aggregate else None,
        "conclusions": list_conclusions(comparison),
        "notes": list_notes(comparison),
    }
    if comparison.unscored:
        content["unscored"] = [
            {
                "name": name,
                "held_out": {key: x.tolist() for key, x in result.held_out.items()},
                "config": result.config.as_dict(),
            }
            for name, result in comparison.unscored.items()
        ]
    return _to_json_types(content)


def _serialize_run(run: RankedRun) -> dict[str, Any]:
    directory = getattr(run.result, "folder", None)
    return {
        "name": run.name,
        "environment": run.environment,
        "method": run.method,
        "rank": run.rank,
        "scale": run.scale,
        "steps_to_solve": run.steps_to_solve,
        "area_under_curve": run.area_under_curve,
        **run.scores._asdict(),
        "folder": str(directory) if directory else None,
        "config": run.result.config.as_dict() if run.was_trained else None,
    }


def _serialize_sweep(sweep: SweepSummary) -> dict[str, Any]:
    return {name: value for name, value in sweep._asdict().items() if name != "winner"}


def _serialize_aggregate(aggregate: Aggregate) -> dict[str, Any]:
    methods = [
        {
            "method": method.method,
            "iqm": method.iqm,
            "median": method.median,
            "mean": method.mean,
            "optimality_gap": method.optimality_gap,
            "scores": {
                env: scores.tolist()
                for env, scores in zip(aggregate.normalization, method.scores, strict=True)
            },
        }
        for method in aggregate.methods
    ]
    return {
        "scale": aggregate.scale,
        "normalization": aggregate.normalization,
        "methods": methods,
        "pairs": aggregate.pairs,
        "corrected_for": aggregate.corrected_for,
        "left_out": aggregate.left_out,
        "unreferenced": aggregate.unreferenced,
        "interval": aggregate.interval,
    }


def _to_json_types(value: Any) -> Any:
    """Recursively convert named tuples to dicts, NumPy scalars to Python's, and NaN to None."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and math.isnan(value) else value
