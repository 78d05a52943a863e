"""Upgrade the files of an older run to the current format, in memory, as they are loaded.

Each reader passes what it has read through one `upgrade_*` function, and then handles only the
current format. These functions leave current data unchanged. They detect an old format from the
data, because a resumed run rewrites `format_version` in `run.json` before its next checkpoint.

`run.json` itself needs no upgrade: an absent setting or `fingerprints` has its default value. The
exception is `iqn_late_merge`, which `Config.from_stored` adds wherever settings are stored.
"""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from purejaxdqn.algorithms.program import Program
from purejaxdqn.config.encoders import Encoder
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.gymnax import seaquest
from purejaxdqn.envs.registry import is_custom

Arrays = dict[str, np.ndarray]  # of a checkpoint, by stored name, with a leading axis of seeds

METRICS_ADDED_IN_FORMAT_2 = ("predicted_value", "true_value")
MAX_KERNEL_SIZE_IN_FORMAT_2 = 3
ONLINE_PREFIX = "state.learner.online."
TARGET_PREFIX = "state.learner.target."
GAME_PREFIX = "state.actors.episode.env_state.game."
# For each of Seaquest's entity tables, the gymnax lists that it replaces: (list, length, kind).
SEAQUEST_LISTS = {
    "bullets": [("f_bullets", "f_bullet_count", seaquest.BULLET)],
    "divers": [("divers", "divers_count", seaquest.DIVER)],
    "enemies": [
        ("e_subs", "e_subs_count", seaquest.SUBMARINE),
        ("e_fish", "e_fish_count", seaquest.FISH),
    ],
}


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `summary.json`, with the keys that format 3 added."""
    seed_count = len(summary["eval_return"])
    defaults = {
        "initial_return": [None] * seed_count,
        "best_step": [0] * seed_count,
        "loss_metrics": [],
        "best_policies_sha256": None,  # there is no such file
    }
    return defaults | summary


def upgrade_metrics_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the `frame` of a `metrics.csv`, with NaN in the columns that format 1 lacks."""
    return frame.assign(**{name: np.nan for name in METRICS_ADDED_IN_FORMAT_2 if name not in frame})


def upgrade_checkpoint_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the `metadata` of an `about.json`. Up to 0.3.0, networks flattened a frame stack."""
    return {"merges_frames": False} | metadata


@contextlib.contextmanager
def upgrade_orbax_directory(directory: Path) -> Iterator[Path]:
    """Yield a directory from which Orbax can restore the arrays stored in `directory`.

    If the path had brackets, release 0.2.0 left the manifest in a subdirectory. The result is then
    a temporary directory with symlinks to the entries of both.
    """
    if (directory / "manifest.ocdbt").exists():
        yield directory
        return
    with tempfile.TemporaryDirectory() as merged_directory:
        for entry in [*directory.iterdir(), *(directory / "ocdbt.process_0").iterdir()]:
            Path(merged_directory, entry.name).symlink_to(entry.resolve())
        yield Path(merged_directory)


def upgrade_partial_checkpoint(arrays: Arrays) -> Arrays:
    """Return `arrays` with the metrics and the best parameters, which need no program to add."""
    if "state.best.score" not in arrays:
        arrays = arrays | _make_initial_best(arrays)
    unmeasured = np.full_like(arrays["metrics.loss"], np.nan)
    return {f"metrics.{name}": unmeasured for name in METRICS_ADDED_IN_FORMAT_2} | arrays


def upgrade_checkpoint(arrays: Arrays, program: Program, config: Config) -> Arrays:
    """Return a checkpoint's `arrays` as `program` stores them now, for a run with `config`."""
    arrays = upgrade_partial_checkpoint(arrays)
    if config.env == "Seaquest-MinAtar" and f"{GAME_PREFIX}e_fish" in arrays:
        arrays = arrays | _convert_seaquest_state(arrays, program)
    if "state.streams.acting" in arrays:
        arrays = _upgrade_formats_1_and_2(arrays, program, config)
    return arrays


def upgrade_params(config: Config, spec: EnvSpec, tree: Any) -> Any:
    """Zero-pad the convolution kernels of formats 1 and 2, which were at most 3 × 3.

    The padding does not change the network's outputs.

    Args:
        config: the run's settings, which give the current kernel sizes.
        spec: the run's environment.
        tree: parameters or an optimiser's state, nested or flat, with a leading axis of seeds.

    Returns:
        `tree` with those kernels padded. A kernel of any other shape is unchanged, so that the
        caller's shape check rejects it.
    """
    # Those formats had no observation with several arrays, which has no `shape`.
    obs_shape: Any = getattr(spec.get_input_shapes(1), "shape", ())[1:]
    encoder = Encoder(config.encoder, config.channels)
    layers = () if is_custom(config.network) else encoder.get_convolutions(obs_shape)
    kernel_shapes = {}
    for index, layer in enumerate(layers):
        input_channels = layers[index - 1].channels if index else obs_shape[-1]
        kernel_shapes[f"conv_{index}.kernel"] = (*layer.kernel_size, input_channels, layer.channels)

    def upgrade_leaf(path: Any, leaf: Any) -> Any:
        keys = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        name = ".".join(keys[-2:])
        return _pad_kernel(leaf, kernel_shapes[name]) if name in kernel_shapes else leaf

    return jax.tree.map_with_path(upgrade_leaf, tree)


def _pad_kernel(kernel: Any, shape: tuple[int, ...]) -> Any:
    """Pad a `kernel` of shape (seeds, rows × columns × inputs, outputs), if it has the old size.

    `shape` is the current (rows, columns, inputs, outputs).
    """
    rows, columns, inputs, outputs = shape
    old_rows = min(rows, MAX_KERNEL_SIZE_IN_FORMAT_2)
    old_columns = min(columns, MAX_KERNEL_SIZE_IN_FORMAT_2)
    old_shape = old_rows, old_columns, inputs, outputs
    if old_shape == shape or kernel.shape[1:] != (math.prod(old_shape[:3]), outputs):
        return kernel
    padding = [(0, 0), (0, rows - old_rows), (0, columns - old_columns), (0, 0), (0, 0)]
    padded = np.pad(kernel.reshape(-1, *old_shape), padding)
    return padded.reshape(-1, rows * columns * inputs, outputs)


def _make_initial_best(arrays: Arrays) -> Arrays:
    """Return the arrays that track evaluations, as they are before the first evaluation."""
    steps = arrays["state.step"]
    best_params = {
        "state.best.params." + name.removeprefix(ONLINE_PREFIX): np.array(array)
        for name, array in arrays.items()
        if name.startswith(ONLINE_PREFIX)
    }
    return best_params | {
        "state.best.score": np.full(steps.shape, -np.inf, np.float32),
        "state.best.step": np.zeros_like(steps),
        "state.initial_return": np.full(steps.shape, np.nan, np.float32),
    }


def _upgrade_formats_1_and_2(arrays: Arrays, program: Program, config: Config) -> Arrays:
    acting_stream = arrays["state.streams.acting"]
    upgraded = {
        **arrays,
        **_advance_target(arrays, config),
        "state.actors.left_space": np.zeros(arrays["state.actors.tally"].shape[:2], bool),
        "state.streams.starts": arrays["state.streams.first_starts"],
        # Exploration and the environment shared one stream. Its bitwise complement is a second.
        "state.streams.exploration": acting_stream,
        "state.streams.dynamics": ~acting_stream,
    }
    return dict(upgrade_params(config, program.env.spec, upgraded))


def _advance_target(arrays: Arrays, config: Config) -> Arrays:
    """Return the target parameters after the syncs that precede the next update.

    Formats 1 and 2 stored them as of the checkpoint's step.
    """
    next_update_step = config.update_schedule.get_update_step(arrays["state.updates"])
    completed_syncs = arrays["state.step"] // config.target_every
    pending_syncs = (next_update_step - 1) // config.target_every - completed_syncs
    target_weight = (1 - config.tau) ** pending_syncs  # shape (seeds,)
    targets = {}
    for name, target in arrays.items():
        if name.startswith(TARGET_PREFIX):
            online = arrays[ONLINE_PREFIX + name.removeprefix(TARGET_PREFIX)]
            weight = target_weight.reshape(-1, *[1] * (target.ndim - 1))
            targets[name] = (weight * target + (1 - weight) * online).astype(target.dtype)
    return targets


def _convert_seaquest_state(arrays: Arrays, program: Program) -> Arrays:
    """Convert gymnax's entity lists, which format 2 stored, to the state of `seaquest`."""
    stored_shapes = program.flatten_checkpoint(program.checkpoint_shapes)
    shapes = {f"state.{name}": leaf.shape for name, leaf in stored_shapes.items()}
    batch_shape = arrays[f"{GAME_PREFIX}time"].shape  # (seeds, environments)
    fields = seaquest.Entities._fields

    def read_entities(
        game_index: tuple[int, ...], list_name: str, length_name: str
    ) -> list[list[int]]:
        """Return one game's rows of (x, y, moves right, timers...), the newest first."""
        length = arrays[GAME_PREFIX + length_name][game_index]
        return list(reversed(arrays[GAME_PREFIX + list_name][game_index][:length].tolist()))

    converted = {}
    for table_name, lists in SEAQUEST_LISTS.items():
        capacity = shapes[f"{GAME_PREFIX}{table_name}.kind"][-1]
        table = np.zeros((*batch_shape, capacity, len(fields)), np.int32)
        table[..., 0] = seaquest.GAP  # the kind of an unused row
        for game_index in np.ndindex(batch_shape):
            rows = [
                [kind, *entity][: len(fields)]
                for list_name, length_name, kind in lists
                for entity in read_entities(game_index, list_name, length_name)
            ]
            for row_index, row in enumerate(rows):
                table[game_index][row_index, : len(row)] = row  # absent timers stay 0
        for column_index, field in enumerate(fields):
            converted[f"{GAME_PREFIX}{table_name}.{field}"] = table[..., column_index]

    bullet_grid = np.zeros((*batch_shape, *shapes[f"{GAME_PREFIX}enemy_bullets"][1:]), bool)
    for game_index in np.ndindex(batch_shape):
        for x, y, moves_right, *_ in read_entities(game_index, "e_bullets", "e_bullet_count"):
            bullet_grid[game_index][moves_right, y, x] = True
    return converted | {f"{GAME_PREFIX}enemy_bullets": bullet_grid}
