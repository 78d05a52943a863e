"""Measure whether an environment is slow, and test which concurrency leaves its results unchanged.

Each check raises `AssertionError`, whose message completes a warning.
"""

import contextlib
import gc
import itertools
import pickle
import random
import sys
import tempfile
import time
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from purejaxdqn.envs.generators import GENERATOR_TYPES
from purejaxdqn.envs.gymnasium.independence import (
    SHARED_STATE_REMEDY,
    Summary,
    is_systematically_different,
    seed_global_generators,
    summarize_attributes,
)
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.loader import InstanceFactory, list_layers
from purejaxdqn.envs.gymnasium.threaded_pool import ThreadedInstance
from purejaxdqn.envs.gymnasium.trials import TRIAL_STEPS, iterate_episode, run_trial
from purejaxdqn.envs.validation import ensure

# A step is slow from either of these on. Passing it to a thread takes about 50 µs.
MIN_WAIT_SECONDS = 5e-4
MIN_CPU_SECONDS = 1e-3
MAX_PROBE_STEPS = 1_000
DEADLOCK_TIMEOUT_SECONDS = 10  # in addition to ten times a trial's expected duration


class Concurrency(NamedTuple):
    """How the instances of one seed step. The default is one after another."""

    uses_threads: bool = False
    uses_processes: bool = False  # if there are spare cores
    overlaps_episodes: bool = False  # whether an evaluation may use several instances


class _Probe(NamedTuple):
    """The measurements of one episode. Times are per step, and include a share of the reset."""

    wait_seconds: float
    cpu_seconds: float
    checksum: int  # of the rewards and the observations
    has_ended: bool  # within `MAX_PROBE_STEPS`
    attributes: Summary  # of the instance, afterwards
    shared_variables: Summary  # of its classes and their modules, afterwards


def plan_concurrency(
    factory: InstanceFactory,
    config: InstanceConfig,
    modules: tuple[str, ...],
    warn: Callable[[str], None],
) -> Concurrency:
    """Play two episodes and a few trials on temporary instances, and select the concurrency.

    Args:
        factory: constructs the environments.
        config: the settings of the instances.
        modules: the names of the modules that define the environment.
        warn: receives the reason why a slow environment cannot use some kind of concurrency.
    """
    with seed_global_generators(0), contextlib.ExitStack() as stack:

        def make_instance() -> ThreadedInstance:
            return stack.enter_context(contextlib.closing(ThreadedInstance(factory, config)))

        try:
            generators = _list_generators()  # those that precede an instance are not its own
            instance = make_instance()
            initial_states = list(map(_get_generator_state, generators))
            first, second = (instance.submit(_probe, instance, modules).result() for _ in range(2))
            wait_seconds = min(first.wait_seconds, second.wait_seconds)
            cpu_seconds = min(first.cpu_seconds, second.cpu_seconds)
            if wait_seconds < MIN_WAIT_SECONDS and cpu_seconds < MIN_CPU_SECONDS:
                return Concurrency()
            ensure(
                list(map(_get_generator_state, generators)) == initial_states,
                "they share a random generator, such as np.random or random, whose samples would "
                "go to them in no fixed order; use self.np_random",
            )
            _check_thread_safety(instance, make_instance(), wait_seconds + cpu_seconds)
        except Exception as error:  # training reports the environment's errors, if they recur
            summary = str(error).rpartition("\n")[2] or type(error).__name__
            warn(f"The environment is slow, but its instances step one at a time: {summary}.")
            return Concurrency()

    uses_processes = cpu_seconds >= MIN_CPU_SECONDS and not config.shared_generators
    if uses_processes and first.shared_variables != second.shared_variables:
        uses_processes = False
        warn(
            "The environment is slow, but a seed's instances stay in one process, because they "
            "change a global or a class attribute."
        )
    if cause := _find_carried_state(first, second, config):
        warn(f"The environment is slow, but evaluation plays one episode at a time: {cause}.")
    return Concurrency(True, uses_processes, overlaps_episodes=cause is None)


def _probe(instance: Instance, modules: tuple[str, ...]) -> _Probe:
    """Play an episode from a fixed seed."""
    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    checksum, has_ended = 0, False
    steps = itertools.islice(iterate_episode(instance, 1), MAX_PROBE_STEPS)
    for reward, terminated, truncated in steps:
        has_ended = terminated or truncated
        for value in [reward] if terminated else [reward, *instance.get_arrays()]:
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.thread_time() - start_cpu_time

    layers = list_layers(instance.env)
    # Gymnasium's wrappers carry only statistics between episodes.
    attributes = {
        (f"{type(layers[index]).__name__}.{name}", index, *keys): value
        for (index, name, *keys), value in summarize_attributes(instance.env).items()
        if not type(layers[index]).__module__.startswith("gymnasium.")
    }
    owners = [base for layer in layers for base in type(layer).__mro__]
    variables = {
        f"{index}.{name}": value
        for index, owner in enumerate([*owners, *map(sys.modules.get, modules)])
        for name, value in getattr(owner, "__dict__", {}).items()
        if not name.startswith("__")
    }
    return _Probe(
        wait_seconds=(seconds - cpu_seconds) / instance.episode_length,
        cpu_seconds=cpu_seconds / instance.episode_length,
        checksum=checksum,
        has_ended=has_ended,
        attributes=attributes,
        shared_variables=summarize_attributes(types.SimpleNamespace(**variables)),
    )


def _find_carried_state(first: _Probe, second: _Probe, config: InstanceConfig) -> str | None:
    """Return why an episode may depend on those before it on its instance, or None if it cannot."""
    if config.shared_generators is not None or first.checksum != second.checksum:
        return "the seed of reset does not determine an episode"
    if not first.has_ended:
        return f"a trial episode did not end within {MAX_PROBE_STEPS:,} steps"
    for path, value in second.attributes.items():
        if path not in first.attributes or first.attributes[path] != value:
            return f"reset does not restore {path[0]}"
    return None


def _check_thread_safety(
    first: ThreadedInstance, second: ThreadedInstance, step_seconds: float
) -> None:
    """Check that trials on the two instances give the same results concurrently as in sequence."""
    timeout = DEADLOCK_TIMEOUT_SECONDS + 10 * TRIAL_STEPS * step_seconds

    def run_trials(is_concurrent: bool) -> np.ndarray:
        futures = []
        for index, instance in enumerate((first, second)):  # with different seeds and actions
            futures.append(instance.submit(run_trial, instance, index, index))
            if not is_concurrent:
                futures[-1].result()
        return np.concatenate([future.result(timeout).ravel() for future in futures])

    reference = run_trials(is_concurrent=False)
    if np.array_equal(run_trials(is_concurrent=True), reference, equal_nan=True):
        return
    is_noisy = not np.array_equal(run_trials(is_concurrent=False), reference, equal_nan=True)
    ensure(
        is_noisy
        and not is_systematically_different(lambda: run_trials(False), lambda: run_trials(True)),
        f"concurrent steps gave different results, so they share state; {SHARED_STATE_REMEDY}",
    )


def _list_generators() -> list[Any]:
    """Return the random generators of this process, except the one that names temporary files."""
    # `isinstance` would evaluate the `__class__` of a lazy proxy.
    generators = [x for x in gc.get_objects() if issubclass(type(x), GENERATOR_TYPES)]
    states = list(map(_get_generator_state, generators))
    tempfile.mktemp()  # it samples a name, and creates no file
    return [
        x for x, state in zip(generators, states, strict=True) if _get_generator_state(x) == state
    ]


def _get_generator_state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(random.Random.getstate(generator))  # `SystemRandom` overrides it
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)
