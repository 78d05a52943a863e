"""The files that receive a run's metrics during training: `metrics.csv` and TensorBoard events."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from purejaxdqn.algorithms.metrics import METRIC_NAMES, Metrics
from purejaxdqn.storage.files import write_atomically
from purejaxdqn.storage.history import History, get_metric_dtype
from purejaxdqn.storage.migrations import upgrade_metrics_frame

Logger = Callable[[Metrics], None]  # receives the rows of `History.iterate_rows`, in order


def write_csv_log(path: Path, history: History) -> None:
    """Replace the file at `path` with a header and the complete rows of `history`."""
    header = ",".join(["seed", *history.columns]) + "\n"
    # Atomically, so that a kill during an extension cannot lose the finished run's rows.
    write_atomically(path, header + "".join(map(_format_csv_lines, history.iterate_rows())))


@contextlib.contextmanager
def open_csv_log(path: Path, history: History) -> Iterator[Logger]:
    """Write the rows of `history` to `path`, and yield a logger that appends further rows."""
    write_csv_log(path, history)
    with path.open("a", encoding="utf-8", newline="") as file:

        def append_row(row: Metrics) -> None:
            # One write for each interval, so that a concurrent reader sees only whole lines.
            file.write(_format_csv_lines(row))
            file.flush()

        yield append_row
        os.fsync(file.fileno())


def read_csv_log(
    path: Path, seed_count: int, last_step: int, extra_metric_names: Sequence[str]
) -> Metrics:
    """Read the metrics of a finished run.

    Args:
        path: the run's `metrics.csv`.
        seed_count: the number of seeds in the run.
        last_step: the step at which the run finished. Later rows belong to an unfinished
            extension, and are ignored.
        extra_metric_names: the columns that a custom loss added.

    Returns:
        Metrics of shape (seeds, intervals).
    """
    whole_lines = path.read_bytes().rpartition(b"\n")[0]  # a kill may have truncated the last line
    frame = upgrade_metrics_frame(pd.read_csv(io.BytesIO(whole_lines)))
    frame = frame[frame["step"] <= last_step].sort_values(["seed", "step"])
    columns = {
        name: frame[name].to_numpy(get_metric_dtype(name)).reshape(seed_count, -1)
        for name in (*METRIC_NAMES, *extra_metric_names)
    }
    return Metrics.from_dict(columns)


@contextlib.contextmanager
def open_tensorboard_log(directory: Path) -> Iterator[Logger]:
    """Delete the event files in `directory`, and yield a logger that writes a new one."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    # A resumed run logs its earlier rows again, so the old events would be duplicates.
    for event_file in directory.glob("events.out.tfevents.*"):
        event_file.unlink()
    writer = EventFileWriter(str(directory.absolute()))

    def write_event(row: Metrics) -> None:
        event = Event(step=row.step, wall_time=time.time())
        add_scalar = event.summary.value.add
        for name, values in _get_per_seed_metrics(row).items():
            measured_seeds = np.flatnonzero(~np.isnan(values))
            if measured_seeds.size:
                add_scalar(tag=f"mean/{name}", simple_value=values[measured_seeds].mean())
            for seed in measured_seeds:
                add_scalar(tag=f"{name}/seed_{seed}", simple_value=float(values[seed]))
        writer.add_event(event)
        writer.flush()

    with contextlib.closing(writer):
        yield write_event


def _format_csv_lines(row: Metrics) -> str:
    """Return one line for each seed, with NaN as an empty cell."""
    seeds = np.arange(len(row.diverged))
    columns = [seeds, np.full_like(seeds, row.step), *_get_per_seed_metrics(row).values()]
    cells = np.column_stack([column.astype(str) for column in columns])
    cells[cells == "nan"] = ""
    return "".join(",".join(line) + "\n" for line in cells.tolist())


def _get_per_seed_metrics(row: Metrics) -> dict[str, np.ndarray]:
    metrics = row.as_dict()
    del metrics["step"]
    return metrics
