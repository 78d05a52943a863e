"""Check that all instances of an environment have the same dynamics, and share no state.

Training and evaluation use separate instances, so otherwise a score would not be the policy's.
"""

import contextlib
import functools
import itertools
import numbers
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

from purejaxdqn.envs.gymnasium.attributes import AttributePath, walk_attributes
from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.gymnasium.instance import Instance
from purejaxdqn.envs.gymnasium.loader import list_layers
from purejaxdqn.envs.gymnasium.trials import iterate_trial, run_trial
from purejaxdqn.envs.validation import ensure
from purejaxdqn.errors import EnvError

Summary = dict[AttributePath, Any]  # a comparable copy of an environment's attributes

MAX_INSTANCES = 12
TIME_BUDGET_SECONDS = 1.0  # after which no further instance is made
# Noise makes a value constant in one condition and different in the other with probability at
# most 1/4 for each repeat. The repeats stop as soon as no such value is left.
MAX_REPEATS = 16
MAX_COMPARED_ELEMENTS = 10_000  # of each attribute
MIN_IDENTIFIER = 1024  # larger integers that differ are ports, process ids, seeds or handles

SHARED_STATE_REMEDY = (
    "each seed and each evaluation steps a separate instance, so create everything that an "
    "instance changes inside the function or __init__"
)
LAYOUT_REMEDY = (
    "training and evaluation would use different layouts; sample it once, outside the environment "
    "or from a fixed seed, or sample it in reset from self.np_random"
)


def check_independence(make_instance: Callable[[], Instance]) -> None:
    """Raise `AssertionError` if instances share state, or keep a random layout across resets.

    A layout is any part of the dynamics that is sampled once for each instance, such as a map or a
    goal. The caller must close the instances that `make_instance` returns.
    """
    deadline = time.monotonic() + TIME_BUDGET_SECONDS
    instances: list[Instance] = []
    summaries: list[Summary] = []
    while len(instances) < 2 or (len(instances) < MAX_INSTANCES and time.monotonic() < deadline):
        instance, seed = make_instance(), len(instances)
        with wrap_env_errors(f"in reset(seed={seed})"):
            instance.reset(seed)  # seeds differ, in case the first reset samples the layout
        instances.append(instance)
        summaries.append(summarize_attributes(instance.env))
        if len(instances) == 2:
            _check_no_shared_env(*instances)
            _check_no_interference(*instances)
        if len(instances) >= 2:
            is_different = is_systematically_different(
                functools.partial(run_trial, instances[0], 0),
                functools.partial(run_trial, instance, 0),
            )
            ensure(
                not is_different,
                "two instances give different episodes for the same seed and actions, while each "
                f"is reproducible, as if __init__ sampled a layout: {LAYOUT_REMEDY}",
            )
    _check_no_sampled_attribute(instances, summaries)


def _check_no_shared_env(first: Instance, second: Instance) -> None:
    """Reject an inner environment that both instances hold, unless it is a read-only template."""

    def find_envs(env: Any) -> dict[int, Any]:
        values = [*list_layers(env), *(value for _, value in walk_attributes(env))]
        return {id(x.unwrapped): x.unwrapped for x in values if isinstance(x, gymnasium.Env)}

    envs = find_envs(first.env)
    for object_id in envs.keys() & find_envs(second.env).keys():
        shared_env = envs[object_id]
        initial_summary = summarize_attributes(shared_env)
        run_trial(second, 0)
        is_template = shared_env is not list_layers(first.env)[-1]
        ensure(
            is_template and summarize_attributes(shared_env) == initial_summary,
            f"its instances step one shared {type(shared_env).__name__}; {SHARED_STATE_REMEDY}",
        )


def _check_no_interference(first: Instance, second: Instance) -> None:
    """Check that stepping `second` does not change the episodes of `first`.

    Sharing a generator is allowed: it changes the episodes, but not their distribution.
    """
    seeds = itertools.count()

    def run_interleaved(seed: int, first_action: int) -> np.ndarray:
        second_steps = iterate_trial(second, seed + 1, first_action)

        def step_second() -> None:
            with seed_global_generators(seed):
                next(second_steps)

        with seed_global_generators(seed):
            return run_trial(first, seed, after_step=step_second)

    depends_on_actions = is_systematically_different(
        lambda: run_interleaved(0, first_action=0), lambda: run_interleaved(0, first_action=1)
    )
    is_interfering = depends_on_actions or is_systematically_different(
        lambda: run_trial(first, next(seeds)), lambda: run_interleaved(next(seeds), first_action=0)
    )
    ensure(
        not is_interfering,
        "stepping one instance changes the episode of another, so they share state, such as a "
        f"global, a class attribute or one simulator; {SHARED_STATE_REMEDY}",
    )


def is_systematically_different(
    sample_reference: Callable[[], np.ndarray], sample_other: Callable[[], np.ndarray]
) -> bool:
    """Return whether an element is constant in the reference, but always differs in the other."""
    reference = sample_reference()
    candidates = ~np.isnan(reference)
    for _ in range(MAX_REPEATS):
        candidates &= ~np.isclose(sample_other(), reference)
        if not candidates.any():
            return False
        candidates &= sample_reference() == reference
    return bool(candidates.any())


@contextlib.contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed NumPy's and Python's global generators in the block, and restore them afterwards."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        np.random.seed(seed)
        random.seed(seed)
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _check_no_sampled_attribute(instances: list[Instance], summaries: list[Summary]) -> None:
    """Reject a layout that a short trial does not reach, such as a distant goal.

    Args:
        instances: in order of creation.
        summaries: of each instance, after its first reset.
    """
    first, layers = instances[0], list_layers(instances[0].env)
    candidates = {}  # from a path to the index of an instance that differs from `first` there
    for path, value in summaries[0].items():
        values = [summary.get(path, value) for summary in summaries]
        if values.count(value) < len(values) and not _are_identifiers(values):
            candidates[path] = next(index for index, other in enumerate(values) if other != value)

    for seed in range(MAX_REPEATS):  # discard the attributes that `reset` or `step` changes
        if not candidates:
            return
        for index in {0, *candidates.values()}:
            run_trial(instances[index], seed)
            current = summarize_attributes(instances[index].env)
            candidates = {
                path: other_index
                for path, other_index in candidates.items()
                if index not in (0, other_index) or current.get(path) == summaries[index][path]
            }
    for layer_index, name in sorted({path[:2] for path in candidates}):
        ensure(
            not _is_read_in_trial(first, layers[layer_index], name),
            f"{type(layers[layer_index]).__name__}.{name} differs between instances, and reset "
            f"does not change it: {LAYOUT_REMEDY}",
        )


def summarize_attributes(env: Any) -> Summary:
    """Return a comparable copy of each number, array, set and row of text in `env`."""
    summary: Summary = {}
    for path, value in walk_attributes(env):
        if isinstance(value, numbers.Real):
            summary[path] = "nan" if value != value else value
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            summary[path] = value.flat[:MAX_COMPARED_ELEMENTS].tobytes()
        elif isinstance(value, set | frozenset) and len(value) <= MAX_COMPARED_ELEMENTS:
            summary[path] = frozenset(x for x in value if isinstance(x, numbers.Real | tuple))
        elif isinstance(value, str) and isinstance(path[-1], int):  # the rows of a map
            summary[path] = value
    return summary


def _are_identifiers(values: list[Any]) -> bool:
    """Return whether `values`, in order of creation, are counters, timestamps or handles."""
    if not all(isinstance(value, numbers.Real) for value in values):
        return False
    is_large = all(isinstance(x, int | np.integer) and x >= MIN_IDENTIFIER for x in values)
    return is_large or all(a < b for a, b in itertools.pairwise(values))


def _is_read_in_trial(instance: Instance, layer: Any, name: str) -> bool:
    """Return whether `reset` or `step` fails without the attribute `name` of `layer`."""
    value = vars(layer).pop(name)
    try:
        run_trial(instance, 0)
    except EnvError:
        return True
    finally:
        vars(layer)[name] = value
    return False
