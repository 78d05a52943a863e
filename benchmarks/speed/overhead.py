"""Measure the fractions of a default run's time that go to the runtime, and not to training.

These costs are smaller than the variation between two runs, so they are timed inside one run.
"""

import argparse
import collections
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np

from purejaxdqn import Config, Hyper, run
from purejaxdqn.algorithms.program import Program
from purejaxdqn.runtime import trainer
from purejaxdqn.runtime.compilation import Compiled, compile_for_group, stack_trees
from purejaxdqn.runtime.machine import get_cpu_count
from purejaxdqn.runtime.scheduler import Scheduler
from purejaxdqn.runtime.training import Training

EMPTY_CALL_COUNT = 200

durations = collections.defaultdict[str, list[float]](list)  # of each call, in seconds, by label


def add_timer(
    label: str, function: Callable[..., Any], clock: Callable[[], float] = time.perf_counter
) -> Callable[..., Any]:
    """Wrap `function`, so that each call appends its time on `clock` to `durations[label]`."""

    def call_timed(*arguments: Any) -> Any:
        start_time = clock()
        result = jax.block_until_ready(function(*arguments))
        durations[label].append(clock() - start_time)
        return result

    return call_timed


def compile_with_timers(
    program: Program, width: int, device_count: int, round_count: int
) -> Compiled:
    """Call `compile_for_group` with these arguments, and add timers to its functions.

    It also times calls of `advance` that take no step, which is the fixed cost of a call.
    """
    compiled = compile_for_group(program, width, device_count, round_count)
    seed_count = width * device_count
    state = compiled.init(np.zeros(seed_count, np.uint32), np.zeros(seed_count, np.uint32))
    hyper = compiled.to_device(stack_trees([Hyper.of(program.config)] * seed_count))
    for _ in range(EMPTY_CALL_COUNT):
        state = add_timer("empty call", compiled.advance)(hyper, state, np.int32(0))

    def measure(hyper: Hyper, state: Any, should_evaluate: np.bool_) -> Any:
        label = "evaluate" if should_evaluate else "measure"
        return add_timer(label, compiled.measure)(hyper, state, should_evaluate)

    return compiled._replace(advance=add_timer("advance", compiled.advance), measure=measure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=64)
    seed_count = parser.parse_args().seeds

    timed_train = add_timer("main thread", Scheduler.train, time.thread_time)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(trainer, "compile_for_group", compile_with_timers),
        mock.patch.object(Scheduler, "train", timed_train),
        mock.patch.object(Scheduler, "_train_slice", add_timer("slice", Scheduler._train_slice)),
        mock.patch.object(Training, "_save", add_timer("save", Training._save)),
    ):
        train_seconds = run(Config(), seed_count, out=directory).timing.train_s

    totals = collections.defaultdict(float, {label: sum(x) for label, x in durations.items()})
    core_count = min(get_cpu_count(), seed_count)
    call_seconds = len(durations["advance"]) * np.median(durations["empty call"])
    python_seconds = totals["slice"] - totals["advance"] - totals["evaluate"]
    core_seconds_by_cause = {
        "calls, precomputed inputs, logging": call_seconds + python_seconds + totals["main thread"],
        "evaluations": totals["evaluate"],
        "checkpoints": core_count * totals["save"],
        "idle between slices": core_count * (train_seconds - totals["save"]) - totals["slice"],
    }
    print(f"{seed_count} seeds on {core_count} cores trained in {train_seconds:.1f} s, of which")
    for cause, core_seconds in core_seconds_by_cause.items():
        print(f"  {cause:36}{core_seconds / (core_count * train_seconds):6.1%}")
