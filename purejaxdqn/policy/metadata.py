"""The description of a policy that an exported model carries."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.observations import LeafSpec, format_path

STATE, NEXT_STATE = "state", "next_state"  # the input and the output of a stateful model


def make_metadata(
    spec: EnvSpec, config: Config, seed: int | None, step: int | None, is_stateful: bool
) -> dict[str, str]:
    """Return a model's `metadata_props`, each value as JSON.

    Args:
        spec: gives the observations and the actions.
        config: the run's settings. An absolute path in them is reduced to its last component.
        seed: the index of the agent in its run, if it is known.
        step: the training step of the weights, if it is known.
        is_stateful: whether the model has the input `STATE`.
    """
    leaves = spec.observations.by_path.items()
    values: dict[str, Any] = {
        "observations": {format_path(path): _describe_leaf(leaf) for path, leaf in leaves},
        "actions": spec.actions.table.tolist(),
        "config": _remove_directories(config.as_dict()),
        "seed": seed,
        "step": step,
    }
    if is_stateful:
        values["state"] = {"input": STATE, "output": NEXT_STATE, "initial_value": 0}
    if spec.stacks_frames or config.frame_stack > 1:
        values["frame_stack"] = {
            "frames": config.frame_stack,
            "stacked_by": "caller" if spec.stacks_frames else "model",
            "order": "oldest first",
            "padding": "zeros" if spec.stacks_frames else "first observation",
        }
    return {key: json.dumps(value, allow_nan=False) for key, value in values.items()}


def _describe_leaf(leaf: LeafSpec) -> dict[str, Any]:
    description: dict[str, Any] = {"shape": leaf.shape, "dtype": np.dtype(leaf.env_dtype).name}
    if leaf.counts is not None:
        description["start"] = np.broadcast_to(leaf.start, leaf.shape).tolist()
        description["counts"] = np.broadcast_to(leaf.counts, leaf.shape).tolist()
    return description


def _remove_directories(value: Any) -> Any:
    """Shorten each absolute path in `value`, because a model is shared with other machines."""
    if isinstance(value, Mapping):
        return {key: _remove_directories(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_directories(item) for item in value]
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) else value
