"""`purejaxdqn train`: start a run, or resume one."""

import argparse
import contextlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import purejaxdqn
from purejaxdqn.cli.distributed import ClusterFlags, add_cluster_flags
from purejaxdqn.cli.init_from import make_config
from purejaxdqn.cli.resume_hint import set_resume_hint
from purejaxdqn.cli.training_flags import (
    add_training_flags,
    check_out_matches_resume,
    check_paths_not_empty,
    list_explicit_settings,
    pop_save_options,
    read_overrides,
)
from purejaxdqn.config.presets import SCALED_SETTINGS, get_preset_settings, merge_preset_params
from purejaxdqn.errors import InputError
from purejaxdqn.storage.run_directory import RunDirectory, make_run_path

if TYPE_CHECKING:
    from purejaxdqn.runtime.stopping import StopWhen
    from purejaxdqn.storage.result import Result

DEFAULT_SOLVED_FRACTION = 0.5
# The stored settings that select the preset's variant, if `--resume` has `--preset`.
PRESET_SELECTORS = ("env", "env_params", "eval_env", "dataset")

DESCRIPTION = """\
examples:
  # 16 seeds of double DQN on CartPole
  purejaxdqn train
  # another environment, with its tuned settings
  purejaxdqn train --env Acrobot-v1 --seeds 8
  # Rainbow, with its schedules scaled to 100,000 steps
  purejaxdqn train --preset rainbow --total-steps 1e5
  # custom hyperparameters and output directory
  purejaxdqn train --lr 1e-3 --hidden 64 64 --out runs/small
  # resume that run after an interruption
  purejaxdqn train --resume runs/small

Train many independent DQN agents, and report statistics over them. Steps are
counted per agent, summed over its environments. A count may be written 200000,
200_000 or 2e5."""


class _Job(NamedTuple):
    """A run whose flags are valid, and the function that trains it."""

    directory: RunDirectory
    train: Callable[[StopWhen], Result]


def add_command(subparsers: Any) -> None:
    """Add `train` to the main parser's `subparsers`."""
    parser = subparsers.add_parser(
        "train",
        help="train many independent agents",
        usage="%(prog)s [FLAG ...]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,  # argparse would list --help in a group before the common flags
    )
    parser.set_defaults(command=run_train_command)
    common = add_training_flags(parser)
    common.add_argument(
        "--out", metavar="DIR", help="output directory (default: a new one under runs/)"
    )
    common.add_argument(
        "--resume",
        metavar="RUN",
        help="resume the run in this directory; a larger --total-steps extends it",
    )
    common.add_argument(
        "--stop-when-solved",
        metavar="FRACTION",
        nargs="?",
        const=str(DEFAULT_SOLVED_FRACTION),
        help="finish at the first evaluation that solves this fraction of the seeds "
        f"({DEFAULT_SOLVED_FRACTION} without a value), and score them on fresh episodes",
    )
    common.add_argument("-h", "--help", action="help", help="show this help message and exit")
    add_cluster_flags(parser)


def run_train_command(
    out: str | None,
    resume: str | None,
    config_path: str | None,
    stop_when_solved: str | None,
    **flags: Any,
) -> None:
    """Train a run, and print its result.

    Args:
        out: the output directory. The default is a new one under runs/.
        resume: the directory of the run to resume, if any.
        config_path: the TOML file of settings, if any.
        stop_when_solved: the unparsed fraction of solved seeds that finishes the run, if any.
        **flags: the fields of `ClusterFlags`, and the unparsed settings that were passed.

    Raises:
        InputError: if a flag or the file is invalid.
    """
    check_paths_not_empty(out=out, resume=resume, config=config_path)
    cluster_flags = ClusterFlags(*(flags.pop(name) for name in ClusterFlags._fields))
    overrides = read_overrides(config_path, flags)
    fraction = None if stop_when_solved is None else _parse_solved_fraction(stop_when_solved)
    # Validate the input first, because joining a cluster waits for the other processes.
    if resume:
        check_out_matches_resume(out, resume, "run")
        job = _prepare_resumed_run(RunDirectory(resume), overrides)
    else:
        job = _prepare_new_run(out, overrides, config_path, flags)
    is_leader = cluster_flags.join_cluster()
    set_resume_hint("train", job.directory.record, overrides.get("env"), overrides.get("eval_env"))
    from purejaxdqn.runtime.stopping import SolvedFraction

    result = job.train(None if fraction is None else SolvedFraction(fraction))
    if is_leader:
        from purejaxdqn.cli.printing import print_result

        print_result(result)


def _parse_solved_fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise InputError(
        "--stop-when-solved takes a fraction of the seeds, above 0 and at most 1, not "
        f"{text.strip()!r}; set the return that counts as solved with `solved_at`"
    )


def _prepare_new_run(
    out: str | None, overrides: dict[str, Any], config_path: str | None, flag_names: Collection[str]
) -> _Job:
    save_options = pop_save_options(overrides)
    config = make_config(**overrides)
    directory = RunDirectory(out or make_run_path())
    directory.require_unused()
    # `run` rejects a keyword that has no effect, so the explicit settings are passed as keywords.
    explicit_names = list_explicit_settings(config_path, flag_names, config)
    keywords = save_options | {name: getattr(config, name) for name in explicit_names}
    return _Job(
        directory,
        lambda stop_when: purejaxdqn.run(
            config, out=directory.path, stop_when=stop_when, **keywords
        ),
    )


def _prepare_resumed_run(directory: RunDirectory, overrides: dict[str, Any]) -> _Job:
    stored = directory.read_record().config
    if "preset" in overrides:
        # `resume` checks the preset against the run, which keeps its length and schedules.
        selectors = {name: getattr(stored, name) for name in PRESET_SELECTORS}
        selectors = {name: value for name, value in selectors.items() if value is not None}
        preset = get_preset_settings(overrides.pop("preset"), selectors)
        compared_names = preset.keys() - {"total_steps", *SCALED_SETTINGS}
        overrides = {name: preset[name] for name in compared_names} | merge_preset_params(
            preset, overrides
        )
    return _Job(
        directory,
        lambda stop_when: purejaxdqn.resume(directory.path, stop_when=stop_when, **overrides),
    )
