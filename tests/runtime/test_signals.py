"""SIGINT and SIGTERM stop a run at any point. A benchmark measures how quickly."""

import contextlib
import dataclasses
import signal
import subprocess
import sys

import pytest
from helpers import SMALL, assert_same, make_test_program

from purejaxdqn import resume, run
from purejaxdqn.algorithms.program import make_program
from purejaxdqn.runtime import trainer
from purejaxdqn.runtime.compilation import compile_for_group
from purejaxdqn.storage.checkpoint import load_checkpoint

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# Starts a run that would take hours. `setup` sends the signal from a context in which a
# `KeyboardInterrupt` would be lost or delayed.
SCRIPT_TEMPLATE = """
import gc, os, runpy, sys, threading, time

def send_signal():
    os.kill(os.getpid(), {signal_number})
    time.sleep(0.5)

def call_on_import(module_name, function):
    class Finder:
        def find_spec(self, name, *_):
            if name == module_name:
                sys.meta_path.remove(self)
                function()
    sys.meta_path.insert(0, Finder())

def send_in_gc_callback():
    def send_once(phase, info):
        gc.callbacks.remove(send_once)
        send_signal()
    gc.callbacks.append(send_once)
    gc.collect()

def send_as_import_error():
    try:
        send_signal()
    except KeyboardInterrupt as error:
        raise ImportError("initialization failed") from error

def send_during_compilation():
    import jax
    compile_lowered = jax.stages.Lowered.compile
    def compile_with_signal(*arguments, **options):
        threading.Timer(0.01, send_signal).start()
        return compile_lowered(*arguments, **options)
    jax.stages.Lowered.compile = compile_with_signal

{setup}
sys.argv[1:] = "train --seeds 1 --total-steps 1e9 --out run".split()
runpy.run_module("purejaxdqn", run_name="__main__")
"""
SETUPS = {
    "before the commands load": 'call_on_import("purejaxdqn.config.settings", send_signal)',
    "in garbage collection": 'call_on_import("jax", send_in_gc_callback)',
    "in an extension's import": 'call_on_import("jax", send_as_import_error)',
    "during compilation": 'call_on_import("gymnax", send_during_compilation)',
}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_signal_during_startup_stops_the_command(tmp_path, setup, signal_number):
    script = SCRIPT_TEMPLATE.format(signal_number=int(signal_number), setup=setup)
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 130, process.stderr
    assert "Interrupted." in process.stderr
    assert "Traceback" not in process.stderr


class PendingArray:
    """Imitates the result of an evaluation that never finishes."""

    def is_ready(self):
        return False

    def __array__(self, *_, **__):
        pytest.fail("the run waited for its evaluation")


@pytest.mark.parametrize(("total_steps", "pending_step"), [(500, 0), (500, 500), (1_500, 1_000)])
def test_interrupted_evaluation_is_repeated_after_resume(
    tmp_path, monkeypatch, total_steps, pending_step
):
    config = dataclasses.replace(SMALL, total_steps=total_steps, eval_every=500)
    program = make_test_program(config)

    def compile_with_endless_evaluation(*arguments):
        compiled = compile_for_group(*arguments)

        def measure(*inputs):
            state, metrics = compiled.measure(*inputs)
            if program.get_step(state)[0] != pending_step:
                return state, metrics
            signal.raise_signal(signal.SIGINT)
            return state, dataclasses.replace(metrics, eval_return=PendingArray())

        return compiled._replace(measure=measure)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "compile_for_group", compile_with_endless_evaluation)
        run(config, out=tmp_path, progress=False)
    checkpoint = load_checkpoint(tmp_path / "checkpoints", program, config)
    assert program.get_step(checkpoint.state).tolist() == [pending_step] * config.seeds
    assert pending_step == 0 or pending_step not in checkpoint.history.metrics.step
    resumed, expected = resume(tmp_path, progress=False), run(config, progress=False)
    assert_same((resumed.params, resumed.metrics), (expected.params, expected.metrics))


def test_suppressed_keyboard_interrupt_still_stops_run(monkeypatch):
    def make_program_with_interrupt(*arguments, **options):
        with contextlib.suppress(KeyboardInterrupt):  # as a garbage collector's callback does
            signal.raise_signal(signal.SIGINT)
        return make_program(*arguments, **options)

    monkeypatch.setattr("purejaxdqn.runtime.run.make_program", make_program_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(SMALL, progress=False)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
