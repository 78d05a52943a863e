"""The public `report` function, and the validation of its output paths."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from purejaxdqn.analysis.sources import Sources, load_runs
from purejaxdqn.errors import InputError
from purejaxdqn.storage.files import check_output_file, check_writable, write_atomically
from purejaxdqn.storage.run_directory import PathLike


def report(
    *runs: Sources,
    out: PathLike = "report.html",
    figures: PathLike | None = None,
    tables: PathLike | None = None,
    normalize: Mapping[str, tuple[float, float]] | None = None,
    normalized: bool | None = None,
    interval: str = "small-sample",
) -> Path:
    """Write a comparison of runs, with its figures, as one self-contained HTML file.

    Args:
        *runs: as in `compare`.
        out: the path of the HTML file.
        figures: a directory in which to save each figure as PNG and PDF.
        tables: a directory in which to save each table as CSV and LaTeX.
        normalize: as in `compare`.
        normalized: as in `compare`.
        interval: as in `compare`.

    Returns:
        The path of the HTML file.

    Raises:
        InputError: if an output path is not writable, or `compare` would raise it.
    """
    report_path = check_output_file(out, ".html", ".htm")
    figure_directory = table_directory = None
    if figures is not None:
        figure_directory = check_output_directory(figures, "figures", report_path)
    if tables is not None:
        table_directory = check_output_directory(tables, "tables", report_path)
    loaded = load_runs(runs)
    # These imports take seconds, so validate the arguments first.
    from purejaxdqn.analysis.comparison import Comparison
    from purejaxdqn.analysis.plots import make_plots
    from purejaxdqn.analysis.report_html import render_report
    from purejaxdqn.analysis.table_files import write_tables

    comparison = Comparison.from_runs(loaded, normalize, interval, normalized)
    plots = make_plots(comparison)
    write_atomically(report_path, render_report(comparison, plots))
    if figure_directory:
        figure_directory.mkdir(parents=True, exist_ok=True)
        for plot in itertools.chain(*plots.values()):
            for file_format in ("png", "pdf"):
                path = figure_directory / f"{plot.name}.{file_format}"
                write_atomically(path, plot.render(file_format))
    if table_directory:
        write_tables(comparison, table_directory)
    return report_path


def check_output_directory(
    directory: PathLike, parameter: str, report_path: Path | None = None
) -> Path:
    """Check that `directory` is writable or can be created, without creating it.

    Args:
        directory: the path that the user specified.
        parameter: its parameter, "figures" or "tables", for error messages.
        report_path: the path of the HTML file, if one is written too.

    Returns:
        `directory`, with "~" expanded.

    Raises:
        InputError: if `directory` is an empty string, is not writable, or is under `report_path`.
    """
    if directory == "":
        raise InputError(f"`{parameter}` must name a directory, but it is empty")
    path = Path(directory).expanduser()
    if report_path and path.resolve().is_relative_to(report_path.resolve()):
        raise InputError(
            f"`{parameter}` must name a directory, but {report_path} is the report itself"
        )
    nearest_existing = next(filter(os.path.lexists, (path, *path.absolute().parents)))
    check_writable(nearest_existing, f"the {parameter} to {path}")
    return path
