"""The points of a sweep: a whole grid, or random samples. This module does not import JAX."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from purejaxdqn.config.aliases import suggest_setting
from purejaxdqn.config.env_params import validate_env_params
from purejaxdqn.config.fields import is_float, validate_setting
from purejaxdqn.config.formatting import ENV_PARAM_PREFIX, Point, format_point
from purejaxdqn.config.settings import SETTINGS, Config
from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.errors import InputError

MAX_POINTS = 10_000
SIGNIFICANT_DIGITS = 3  # of a sampled float, so that it is easy to read and to retype


class Range(NamedTuple):
    """An interval from which a random search samples uniformly.

    A count, or an environment's parameter whose bounds are both ints, is sampled as an int.

    Attributes:
        low: the inclusive lower bound.
        high: the inclusive upper bound.
        log: whether to sample on a logarithmic scale, which needs `low` above 0.
    """

    low: float
    high: float
    log: bool = False


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The axes of a sweep, not yet validated. An axis is a setting, or "env_params.NAME"."""

    grid: Mapping[str, Iterable[Any]]
    ranges: Mapping[str, Range]
    sample_count: float | None  # None for every combination of the grid

    @property
    def axes(self) -> list[str]:
        """The names of the grid's axes, then of the ranges."""
        return [*self.grid, *self.ranges]

    def make_configs(
        self, make_config: Callable[..., Config], fixed_settings: dict[str, Any]
    ) -> list[Config]:
        """Return the `Config` of each distinct point.

        Args:
            make_config: creates a `Config` from settings passed as keywords.
            fixed_settings: the settings that all points share. Its "seed" seeds a random search.

        Raises:
            InputError: if an axis or any point is invalid.
        """
        configs: dict[tuple[Any, ...], Config] = {}
        for point in self._list_points(fixed_settings.get("seed", Config.seed)):
            try:
                config = make_config(**_merge_point(fixed_settings, point))
            except InputError as error:
                raise InputError(f"at {format_point(point)}: {error}") from None
            # Two samples can coincide, and so can PQN points that differ only in replay settings.
            configs.setdefault(tuple(config.effective_values.values()), config)
        return list(configs.values())

    def _list_points(self, seed: int) -> list[Point]:
        if not self.axes:
            raise InputError("a sweep needs an axis: set `grid`, or `range` and `random`")
        if duplicates := self.grid.keys() & self.ranges.keys():
            raise InputError(f"{duplicates.pop()} has both a `grid` and a `range`")
        if self.ranges and self.sample_count is None:
            raise InputError("`range` needs `random`, the number of points to sample")
        grid = {axis: _validate_grid(axis, values) for axis, values in self.grid.items()}
        if self.sample_count is None:
            _check_point_count(math.prod(map(len, grid.values())))
            combinations = itertools.product(*grid.values())
            return [dict(zip(grid, values, strict=True)) for values in combinations]

        _check_point_count(self.sample_count)
        ranges = {axis: _validate_range(axis, bounds) for axis, bounds in self.ranges.items()}
        rng = random.Random(seed)
        return [
            {axis: rng.choice(values) for axis, values in grid.items()}
            | {axis: _sample_range(rng, bounds) for axis, bounds in ranges.items()}
            for _ in range(int(self.sample_count))
        ]


def check_axis(axis: str) -> None:
    """Raise an `InputError` unless `axis` is a setting with a flag, or "env_params.NAME"."""
    names = [
        name
        for name in SETTINGS
        if SETTINGS[name].metadata["group"] and SETTINGS[name].type is not EnvParams
    ]
    if axis not in names and not axis.startswith(ENV_PARAM_PREFIX):
        hint = suggest_setting(axis, names) or "."
        raise InputError(
            f"{axis!r} is not a setting that can be swept{hint} "
            f"An environment's parameter is written {ENV_PARAM_PREFIX}NAME"
        )


def _check_point_count(count: float) -> None:
    if not (1 <= count <= MAX_POINTS and count == int(count)):
        raise InputError(f"a sweep takes from 1 to {MAX_POINTS:,} points, not {count:,}")


def _validate_value(axis: str, value: Any) -> Any:
    check_axis(axis)
    if axis in SETTINGS:
        return validate_setting(SETTINGS[axis], value)
    name = axis.removeprefix(ENV_PARAM_PREFIX)
    return validate_env_params({name: value})[name]


def _validate_grid(axis: str, values: Any) -> list[Any]:
    if isinstance(values, str | Range) or not isinstance(values, Iterable):
        raise InputError(f"`grid` {axis} must be a list of values, not {values!r}")
    # The iterable may be infinite. One value over the limit is enough to reject it.
    values = [_validate_value(axis, value) for value in itertools.islice(values, MAX_POINTS + 1)]
    if not values or len(set(values)) < len(values):
        raise InputError(f"`grid` {axis} must list at least one value, and none twice")
    return values


def _validate_range(axis: str, bounds: Any) -> Range:
    """Return `bounds` as a `Range`, converted to the setting's type if `axis` is a setting."""
    if not (isinstance(bounds, tuple | list) and len(bounds) in (2, 3)):
        raise InputError(f"`range` {axis} must be a Range(low, high), not {bounds!r}")
    check_axis(axis)
    if axis in SETTINGS and not (SETTINGS[axis].type is int or is_float(SETTINGS[axis])):
        raise InputError(f"`range` needs a number, and {axis} is not one; use `grid`")
    low, high, log = Range(*bounds)
    low, high = _validate_value(axis, low), _validate_value(axis, high)
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise InputError(
            f"`range` {axis} must go from a lower number to a higher one, not {low!r} to {high!r}"
        )
    if log and low <= 0:
        raise InputError(f"`range` {axis} is logarithmic, so it must start above 0, not at {low:g}")
    return Range(low, high, log)


def _sample_range(rng: random.Random, bounds: Range) -> float:
    low, high, log = bounds
    is_integer = isinstance(low, int) and isinstance(high, int)
    end = high + 1 if is_integer else high  # so that rounding down can give `high`
    value = low * (end / low) ** rng.random() if log else rng.uniform(low, end)
    if is_integer:
        return min(math.floor(value), high)
    # In a narrow range, such as 0.99 to 0.999, the significant digits are those of its width.
    magnitude = min(abs(value), high - low) if log else high - low
    decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude))
    return min(max(round(value, decimals), low), high)


def _merge_point(fixed_settings: dict[str, Any], point: Point) -> dict[str, Any]:
    """Return `fixed_settings` overridden by `point`, with its "env_params.NAME" axes nested."""
    settings = dict(fixed_settings, env_params=dict(fixed_settings.get("env_params", {})))
    for axis, value in point.items():
        if axis in SETTINGS:
            settings[axis] = value
        else:
            settings["env_params"][axis.removeprefix(ENV_PARAM_PREFIX)] = value
    return settings
