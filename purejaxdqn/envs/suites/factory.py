"""Build and validate the adapter for an id or an object of another JAX suite.

A suite's module defines `list_names()`, which returns its ids without the prefix, and
`make_adapter(source, overrides)`, whose `source` is one of those names or the user's object.
"""

import dataclasses
import importlib
from collections.abc import Collection
from typing import Any

import jax

from purejaxdqn.envs.gymnax.params import CONSTRAINTS, convert_value
from purejaxdqn.envs.registry import TIME_LIMIT, EnvParams
from purejaxdqn.envs.suite_registry import find_suite
from purejaxdqn.envs.suites.base import SuiteEnv
from purejaxdqn.envs.validation import (
    describe_shapes,
    ensure,
    ensure_same_shapes,
    report_invalid_component,
)
from purejaxdqn.errors import MAX_COUNT, InputError, require_package, suggest_name


def make_suite_env(source: Any, overrides: EnvParams) -> SuiteEnv:
    """Build the adapter for an id or an object that `find_suite` recognises.

    Args:
        source: an id such as "pgx/2048", or what the suite's `make` function returns.
        overrides: values for the suite's parameters, and for `max_steps_in_episode`.

    Raises:
        InputError: if the suite is not installed, the id is unknown, `overrides` is invalid, or
            the environment has several players or no discrete actions.
    """
    suite = find_suite(source)
    assert suite is not None
    require_package(suite, f"`env` {source if isinstance(source, str) else suite}")
    suite_overrides = {name: value for name, value in overrides.items() if name != TIME_LIMIT}
    with report_invalid_component("env"):
        # The arrays of an import or a constructor must be concrete, even under the caller's `jit`.
        with jax.core.eval_context():
            module = importlib.import_module(f"{__package__}.{suite}")
            if isinstance(source, str):
                source = source.partition("/")[2]
                _check_name(suite, source, module.list_names())
            adapter = module.make_adapter(source, suite_overrides)
        adapter = _apply_time_limit(adapter, overrides)
        _check_step(adapter)
    return adapter


def _check_name(suite: str, name: str, valid_names: Collection[str]) -> None:
    if name in valid_names:
        return
    # A prefix such as "Navix-", or the version, is often omitted.
    containing = [valid for valid in valid_names if name and name.lower() in valid.lower()]
    closest_id = f"{suite}/{containing[0] if len(containing) == 1 else name}"
    hint = suggest_name(closest_id, [f"{suite}/{valid}" for valid in valid_names]) or (
        f"; after {suite}/, write one of {', '.join(sorted(containing or valid_names))}"
    )
    raise InputError(f"`env` '{suite}/{name}' is unknown{hint}")


def _apply_time_limit(adapter: SuiteEnv, overrides: EnvParams) -> SuiteEnv:
    suite_limit, suite_name = adapter.suite_time_limit, adapter.time_limit_name
    ensure(
        suite_limit is None or 1 <= suite_limit <= MAX_COUNT,
        f"its {suite_name} must be from 1 to {MAX_COUNT:,}, not {suite_limit}",
    )
    if TIME_LIMIT not in overrides:
        return adapter
    limit = int(convert_value(TIME_LIMIT, overrides[TIME_LIMIT], int, CONSTRAINTS))
    if suite_limit is not None and limit > suite_limit:
        raise InputError(
            f"`env_params` {TIME_LIMIT} {limit:,} exceeds the environment's {suite_name} of "
            f"{suite_limit:,}; set {suite_name} instead"
        )
    return dataclasses.replace(adapter, requested_time_limit=limit)


def _check_step(adapter: SuiteEnv) -> None:
    """Check that the actions are discrete, and that a step traces and has consistent shapes."""
    _ = adapter.spec  # it converts the spaces
    key = jax.random.key(0)
    _, state = jax.eval_shape(adapter.reset_raw, key)
    action = jax.ShapeDtypeStruct((), "int32")
    step = jax.eval_shape(adapter.step_raw, key, state, action, True)
    ensure(
        not step.reward.shape, f"the reward must be a scalar, not {describe_shapes(step.reward)}"
    )
    ensure_same_shapes("state", after_reset=state, after_step=step.env_state)
