"""Start trainers in worker processes, so that Python environments can step on several cores.

A worker holds the states and environments of its seeds, so no message is sent during a step.
"""

import contextlib
import functools
from typing import Any

from purejaxdqn.algorithms.metrics import LogSchedule
from purejaxdqn.algorithms.program import Program
from purejaxdqn.runtime.layout import Layout
from purejaxdqn.runtime.machine import get_default_device
from purejaxdqn.runtime.trainer import Trainer
from purejaxdqn.runtime.worker_process import launch_workers
from purejaxdqn.runtime.worker_protocol import TrainerSpec


def start_trainers(program: Program, layout: Layout, schedule: LogSchedule) -> list[Any]:
    """Return one `Trainer`, or a `WorkerProcess` with one, for each process of `layout`.

    They are compiled and ready. The arguments are those of `Trainer`. If a worker cannot rebuild
    the environment, this logs a warning and returns only a local `Trainer`.
    """
    make_trainer = functools.partial(make_local_trainer, program, layout, schedule)
    if not layout.uses_processes:
        return [make_trainer()]
    # Workers train on the CPU, so this process can be one of them only if it does too.
    local_count = 1 if get_default_device().platform == "cpu" else 0
    lifecycle, spec = program.env.lifecycle, _make_trainer_spec(program, layout, schedule)
    with contextlib.ExitStack() as stack:
        stack.callback(lifecycle.close)  # after an exception, for the local trainer's workers
        with launch_workers(lifecycle, spec, layout.worker_count - local_count) as workers:
            # This process compiles while the workers do.
            local_trainers = [make_trainer() for _ in range(local_count)]
        stack.pop_all()
    return [*local_trainers, *workers] or [make_trainer()]


def make_local_trainer(program: Program, layout: Layout, schedule: LogSchedule) -> Trainer:
    """Return a `Trainer` in this process, whose slow environments step concurrently.

    The arguments are those of `Trainer`. Any workers for the instances start while it compiles.
    """
    lifecycle = program.env.lifecycle
    lifecycle.enable_concurrency(program.config.num_envs)
    launch = functools.partial(launch_workers, lifecycle)
    with lifecycle.start_workers(launch, layout.spare_process_count):
        return Trainer(program, layout, schedule)


def _make_trainer_spec(program: Program, layout: Layout, schedule: LogSchedule) -> TrainerSpec:
    lifecycle = program.env.lifecycle
    # An environment without a source does not step in Python, and keeps its component.
    sources = {"env": lifecycle.source, "eval_env": lifecycle.eval_source}
    sources = {name: source for name, source in sources.items() if source is not None}
    return TrainerSpec(
        settings=program.config.as_dict(),
        custom=program.custom._replace(**sources, dataset=program.dataset),
        merges_frames=program.env.spec.merges_frames,
        layout=layout,
        schedule=schedule,
        trial_sums=lifecycle.trial_sums,
    )
