"""Recognise the ids and objects of other JAX suites, without importing JAX or a suite."""

from typing import Any

# The base classes of each suite's environments. A key is the prefix of the suite's ids, and the
# name of its package, of its extra, and of its module in `envs.suites`.
SUITE_BASE_CLASSES = {
    "pgx": {"pgx.core.Env"},
    "jumanji": {"jumanji.env.Environment"},
    "craftax": {
        "craftax.environment_base.environment_bases.EnvironmentAutoReset",
        "craftax.environment_base.environment_bases.EnvironmentNoAutoReset",
    },
    "navix": {"navix.environments.environment.Environment"},
    "xminigrid": {"xminigrid.environment.Environment"},
}


def find_suite(source: Any) -> str | None:
    """Return the key in `SUITE_BASE_CLASSES` of `source`, or None if it is from no such suite.

    `source` is an id such as "pgx/2048", an environment, or an (environment, parameters) tuple.
    """
    if isinstance(source, str):
        prefix, separator, _ = source.partition("/")
        return prefix.lower() if separator and prefix.lower() in SUITE_BASE_CLASSES else None
    env, _ = split_source(source)
    class_names = {f"{base.__module__}.{base.__qualname__}" for base in type(env).__mro__}
    return next((suite for suite, bases in SUITE_BASE_CLASSES.items() if bases & class_names), None)


def split_source(source: Any) -> tuple[Any, Any]:
    """Return the environment of `source`, and its parameters or None."""
    return source if type(source) is tuple and len(source) == 2 else (source, None)


def list_suite_layers(env: Any) -> list[Any]:
    """Return the wrappers of a suite's `env`, outermost first, followed by the environment."""
    for value in vars(env).values():
        if not isinstance(value, str | tuple) and find_suite(value):
            return [env, *list_suite_layers(value)]
    return [env]
