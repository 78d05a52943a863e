"""`purejaxdqn compare` and `purejaxdqn report`: the commands that analyse several runs."""

import argparse
import json
import os
from typing import Any

import purejaxdqn
from purejaxdqn.analysis.report import check_output_directory
from purejaxdqn.analysis.sources import load_runs
from purejaxdqn.errors import InputError


def add_commands(subparsers: Any) -> None:
    """Add `compare` and `report` to the main parser's `subparsers`."""
    parser = _add_parser(subparsers, "compare", "rank runs, with intervals for their differences")
    parser.set_defaults(command=run_compare_command)
    parser.add_argument(
        "--json", action="store_true", dest="as_json", help="print JSON instead of tables"
    )

    parser = _add_parser(
        subparsers, "report", "write learning curves, statistics and commands to one HTML file"
    )
    parser.set_defaults(command=run_report_command)
    parser.add_argument(
        "--out", metavar="FILE", default="report.html", help="output file (default: report.html)"
    )
    parser.add_argument(
        "--figures", metavar="DIR", help="also save each figure in this directory, as PNG and PDF"
    )


def run_compare_command(
    runs: list[str],
    tables: str | None,
    normalize: list[str],
    normalized: bool | None,
    interval: str,
    as_json: bool,
) -> None:
    """Print a comparison of `runs`. Each argument is the value of a flag in `add_commands`.

    Raises:
        InputError: if a flag is invalid, or a run cannot be read.
    """
    tables_directory = None if tables is None else check_output_directory(tables, "tables")
    bounds = _parse_normalization_bounds(normalize)
    loaded_runs = load_runs(map(_parse_source, runs))
    from purejaxdqn.analysis.comparison import Comparison
    from purejaxdqn.analysis.table_files import write_tables

    comparison = Comparison.from_runs(loaded_runs, bounds, interval, normalized)
    if tables_directory:
        write_tables(comparison, tables_directory)
    print(json.dumps(comparison.as_dict(), allow_nan=False) if as_json else comparison)


def run_report_command(
    runs: list[str],
    tables: str | None,
    normalize: list[str],
    normalized: bool | None,
    interval: str,
    out: str,
    figures: str | None,
) -> None:
    """Write the HTML report of `runs`. Each argument is the value of a flag in `add_commands`.

    Raises:
        InputError: if a flag is invalid, or a run cannot be read.
    """
    sources, bounds = map(_parse_source, runs), _parse_normalization_bounds(normalize)
    report_path = purejaxdqn.report(
        *sources,
        out=out,
        figures=figures,
        tables=tables,
        normalize=bounds,
        normalized=normalized,
        interval=interval,
    )
    message = f"Wrote {report_path}"
    if figures:
        message += f", and its figures to {figures}"
    if tables:
        message += f", and its tables to {tables}"
    print(message)


def _add_parser(subparsers: Any, name: str, description: str) -> Any:
    """Add the command `name` with the flags that both commands share, and return its parser."""
    parser = subparsers.add_parser(name, help=description, description=description)
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="directory of a run or sweep, or a CSV file of scores; NAME=RUN names its method",
    )
    parser.add_argument(
        "--tables", metavar="DIR", help="also save each table in this directory, as CSV and LaTeX"
    )
    parser.add_argument(
        "--normalize",
        metavar="ENV=LOW:HIGH",
        action="append",
        default=[],
        help="the returns that map to 0 and 1 in an aggregate over several environments "
        "(default for Atari games: the published random and human scores)",
    )
    parser.add_argument(
        "--normalized",
        action=argparse.BooleanOptionalAction,
        help="whether the scores in CSV files are already normalised (default: they are returns)",
    )
    parser.add_argument(
        "--interval",
        choices=("small-sample", "percentile"),
        default="small-sample",
        help="the aggregate's interval method; papers report percentile (default: small-sample)",
    )
    return parser


def _parse_source(argument: str) -> Any:
    """Return {NAME: [RUN]} for NAME=RUN, and otherwise the path `argument`.

    An existing path takes precedence, because the directories of a sweep's points contain "=".
    """
    name, separator, path = argument.partition("=")
    if not (name and separator) or os.path.lexists(argument):
        return argument
    return {name: [path]} if os.path.lexists(os.path.expanduser(path)) else argument


def _parse_normalization_bounds(arguments: list[str]) -> dict[str, tuple[float, float]]:
    bounds = {}
    for argument in arguments:
        env, _, bounds_text = argument.rpartition("=")
        try:
            low, high = map(float, bounds_text.split(":"))
        except ValueError:
            raise InputError(f"`normalize` takes ENV=LOW:HIGH, not {argument!r}") from None
        bounds[env.strip()] = low, high
    return bounds
