"""`purejaxdqn sweep`: start a sweep, or resume one."""

import dataclasses
import re
from typing import Any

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
from purejaxdqn.config.declarations import ENV_SETTINGS
from purejaxdqn.config.env_params import join_inside_brackets
from purejaxdqn.config.formatting import ENV_PARAM_PREFIX, escape_unprintable, format_list
from purejaxdqn.config.parsing import parse_count, parse_env_value, parse_setting
from purejaxdqn.config.settings import SETTINGS, SaveOptions
from purejaxdqn.envs.registry import is_import_path
from purejaxdqn.errors import InputError
from purejaxdqn.storage.run_directory import SWEEP_RECORD, RunDirectory, make_run_path
from purejaxdqn.storage.sweep_directory import SweepPlan, read_plan
from purejaxdqn.sweeps.search_space import Range, SearchSpace, check_axis

# The only settings that can accompany --resume with no axis.
RESUME_SETTINGS = {*ENV_SETTINGS, "backend"}


def add_command(subparsers: Any) -> None:
    """Add `sweep` to the main parser's `subparsers`."""
    parser = subparsers.add_parser(
        "sweep",
        help="search over settings, rank the results, and retrain the winner",
        usage="%(prog)s [FLAG ...]",
        description="Train each point of a grid or a random search, rank the points, and train the "
        f"winner again on new seeds. An axis is a setting, or {ENV_PARAM_PREFIX}NAME.",
    )
    parser.set_defaults(command=run_sweep_command)
    search = parser.add_argument_group("search")
    repeatable = {"action": "extend", "nargs": "+", "default": []}
    search.add_argument(
        "--grid",
        metavar="AXIS=A,B",
        help="values to try: lr=1e-4,1e-3 or hidden=32x32,64",
        **repeatable,
    )
    search.add_argument(
        "--range",
        dest="ranges",
        metavar="AXIS=LOW:HIGH[:log]",
        help="interval to sample from",
        **repeatable,
    )
    search.add_argument(
        "--random", metavar="N", help="sample N points, instead of trying every combination"
    )
    common = add_training_flags(parser)
    common.add_argument(
        "--out", metavar="DIR", help="output directory (default: a new one under runs/)"
    )
    common.add_argument("--resume", metavar="DIR", help="resume the sweep in this directory")


def run_sweep_command(
    grid: list[str],
    ranges: list[str],
    random: str | None,
    out: str | None,
    resume: str | None,
    config_path: str | None,
    **flags: Any,
) -> None:
    """Train a sweep, and print its ranking and winner.

    Args:
        grid: the arguments of --grid, such as "lr=1e-4,1e-3".
        ranges: the arguments of --range, such as "lr=1e-4:1e-2:log".
        random: the number of points to sample, or None for the whole grid.
        out: the output directory. The default is a new one under runs/.
        resume: the directory of the sweep to resume, if any.
        config_path: the TOML file of settings, if any.
        **flags: the unparsed settings that were passed.

    Raises:
        InputError: if a flag, the file or any point is invalid.
    """
    check_paths_not_empty(out=out, resume=resume, config=config_path)
    directory = RunDirectory(resume or out or make_run_path()).path
    check_out_matches_resume(out, resume, "sweep")
    stored_plan = read_plan(directory) if resume else None
    has_new_settings = grid or ranges or random or config_path or flags.keys() - RESUME_SETTINGS
    if stored_plan is not None and not has_new_settings:
        plan = _override_stored_plan(stored_plan, read_overrides(None, flags))
        explicit_settings = []
    else:
        space = _parse_search_space(grid, ranges, random)
        if resume and not space.axes:
            raise InputError(
                "`resume` takes no other flag but `backend`: the sweep has stored its settings"
            )
        plan = _make_plan(space, config_path, flags)
        flag_names = [*flags, *space.axes]
        explicit_settings = list_explicit_settings(config_path, flag_names, plan.configs[0])

    env_sets = ({getattr(config, name) for config in plan.configs} for name in ENV_SETTINGS)
    shared_envs = [envs.pop() if len(envs) == 1 else None for envs in env_sets]
    set_resume_hint("sweep", directory / SWEEP_RECORD, *shared_envs)
    from purejaxdqn.cli.printing import print_sweep
    from purejaxdqn.sweeps.sweep import run_plan

    print_sweep(run_plan(plan, directory, explicit_settings))


def _make_plan(space: SearchSpace, config_path: str | None, flags: dict[str, Any]) -> SweepPlan:
    env_params = read_overrides(None, flags).get("env_params", ())
    fixed_names = {*flags, *(ENV_PARAM_PREFIX + name for name in env_params)}
    for axis in space.axes:
        if axis in fixed_names:
            raise InputError(f"{axis} is an axis of the sweep, so it cannot also have a flag")
    overrides = read_overrides(config_path, flags)
    save_options = SaveOptions(**pop_save_options(overrides))
    configs = space.make_configs(make_config, overrides)
    return SweepPlan(space.axes, space.sample_count is not None, configs, save_options)


def _override_stored_plan(plan: SweepPlan, overrides: dict[str, Any]) -> SweepPlan:
    """Apply the `RESUME_SETTINGS` in `overrides` to every point of `plan`.

    A stored `env` never causes an import. If it is an import path, `overrides` must repeat it.
    """
    for name in ENV_SETTINGS:
        stored_envs = sorted({getattr(config, name) or "none" for config in plan.configs})
        _check_stored_envs(name, overrides.get(name), stored_envs)
    return dataclasses.replace(
        plan, configs=[config.replace(**overrides) for config in plan.configs]
    )


def _check_stored_envs(setting: str, env: str | None, stored_envs: list[str]) -> None:
    if env and [env] != stored_envs:
        env_list = escape_unprintable(format_list(stored_envs))
        raise InputError(f"`{setting}` {env} contradicts the sweep, which is on {env_list}")
    if not env and any(map(is_import_path, stored_envs)):
        if len(stored_envs) == 1:
            missing_flags = f"`{setting}` {escape_unprintable(stored_envs[0])}"
        else:
            missing_flags = "the sweep's original flags"
        raise InputError(
            "this sweep's environment comes from a module, and opening a sweep imports nothing; "
            f"if you trust it, add {missing_flags} to `resume`"
        )


def _parse_search_space(grid: list[str], ranges: list[str], random: str | None) -> SearchSpace:
    return SearchSpace(
        {axis: _parse_grid(axis, text) for axis, text in _split_axes("grid", grid).items()},
        {axis: _parse_range(axis, text) for axis, text in _split_axes("range", ranges).items()},
        None if random is None else parse_count("random", random),
    )


def _split_axes(flag_name: str, arguments: list[str]) -> dict[str, str]:
    """Convert `arguments` of the form AXIS=VALUES to the unparsed VALUES by axis."""
    texts: dict[str, str] = {}
    axis = ""
    for argument in join_inside_brackets(arguments, " "):
        name, separator, text = argument.partition("=")
        if not separator and axis and (texts[axis].endswith(",") or argument.startswith(",")):
            texts[axis] += argument  # the shell split the previous list at a space beside a comma
            continue
        if not separator:
            raise InputError(f"`{flag_name}` takes AXIS=VALUES, not {argument!r}")
        name = name.strip().lstrip("-").replace("-", "_")
        axis = re.sub(r"^env(_param)?\.", ENV_PARAM_PREFIX, name)  # accept the shorter prefixes
        check_axis(axis)
        if axis in texts:
            raise InputError(f"`{flag_name}` {axis} is set twice")
        texts[axis] = text
    return texts


def _parse_grid(axis: str, text: str) -> list[Any]:
    if re.search(r"\d,0\d", text):  # as in 100,000
        raise InputError(f"`grid` {axis}={text} is ambiguous: here a comma separates two values")
    # Split at commas, except inside brackets: hidden=[64,64],[128] has two values.
    items = join_inside_brackets(text.split(","), ",")
    return [_parse_value(axis, item) for item in items if item.strip()]


def _parse_range(axis: str, text: str) -> Range:
    tokens = [token.strip() for token in text.split(":")]
    if len(tokens) < 2 or tokens[2:] not in ([], ["log"], ["linear"]):
        raise InputError(f"`range` takes AXIS=LOW:HIGH or AXIS=LOW:HIGH:log, not {axis}={text}")
    low, high, *scale = tokens
    return Range(_parse_value(axis, low), _parse_value(axis, high), log=scale == ["log"])


def _parse_value(axis: str, text: str) -> Any:
    if axis in SETTINGS:
        return parse_setting(SETTINGS[axis], text)
    return parse_env_value(axis.removeprefix(ENV_PARAM_PREFIX), text)
