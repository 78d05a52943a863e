"""`purejaxdqn record`: write a policy's transitions as a dataset."""

from typing import Any

import purejaxdqn
from purejaxdqn.cli.flags import add_setting_flag
from purejaxdqn.config.formatting import format_count
from purejaxdqn.config.parsing import parse_setting
from purejaxdqn.config.recording import RECORD_OPTIONS
from purejaxdqn.config.settings import SETTINGS
from purejaxdqn.storage.files import check_new_file

FIELDS = RECORD_OPTIONS | {name: SETTINGS[name] for name in ("env", "env_params")}


def add_command(subparsers: Any) -> None:
    """Add `record` to the main parser's `subparsers`."""
    description = "write a policy's transitions to a file for --dataset"
    parser = subparsers.add_parser("record", help=description, description=description)
    parser.set_defaults(command=run_record_command)
    parser.add_argument(
        "run", metavar="RUN|random", help="directory of a run, whose best seed plays, or random"
    )
    parser.add_argument("--out", metavar="FILE", required=True, help="new .npz file")
    parser.add_argument("--env", metavar="NAME", help="environment (default: the run's)")
    for name in ("env_params", *RECORD_OPTIONS):
        add_setting_flag(parser, FIELDS[name])


def run_record_command(run: str, out: str, **flags: Any) -> None:
    """Record `run` to the file `out`, with the unparsed `flags` of `add_command`.

    Raises:
        InputError: if a flag is invalid, `run` cannot be loaded, or `out` exists.
    """
    options = {
        name: parse_setting(FIELDS[name], text) for name, text in flags.items() if text is not None
    }
    check_new_file(out, ".npz")  # raises before JAX is imported
    path, returns = purejaxdqn.record(run, out, **options)
    steps = format_count(options.get("steps", RECORD_OPTIONS["steps"].default), "transition")
    summary = "No episode ended."
    if len(returns):
        summary = (
            f"The mean return of {format_count(len(returns), 'episode')} was {returns.mean():,.5g}."
        )
    print(f"Wrote {steps} to {path}. {summary}")
