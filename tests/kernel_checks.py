"""Run generated kernels: on the GPU if there is one, or else in Triton's interpreter."""

import contextlib
import dataclasses
import functools
import importlib.util
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from purejaxdqn import Config, Hyper
from purejaxdqn.algorithms.backends import find_triton_target
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.evaluation import evaluate_greedy
from purejaxdqn.algorithms.factory import make_algorithm
from purejaxdqn.ops.fused.call import fuse
from purejaxdqn.ops.fused.jaxprs import is_key_dtype

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

TOLERANCE = 1e-4
WARMUP_BLOCKS = 10

jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@functools.cache  # so that calls with the same shapes share a compilation
def fuse_for_this_machine(function):
    """Return `function` as a kernel for the GPU, or for the interpreter if there is none."""
    return fuse(function, find_triton_target())


def run_checked(function, *arguments):
    """Return `function(*arguments)`, with its kernels under a `MemoryChecker`."""
    with check_memory_accesses():
        return jax.block_until_ready(jit_unoptimized(function)(*arguments))


def assert_matches_xla(function, *arguments, tolerance=1e-5):
    """Compare `function(*arguments)` as a kernel with the same call under XLA."""
    actual = run_checked(fuse_for_this_machine(function), *arguments)
    assert_trees_close(actual, jit_unoptimized(function)(*arguments), tolerance)


def assert_backends_agree(custom=None, evaluates=True, **settings):
    """Warm up under XLA, then take the same rounds under each backend, and compare the states.

    Args:
        custom: the keyword arguments of `CustomComponents`.
        evaluates: whether to compare a greedy evaluation too.
        settings: for `Config.from_preset`.
    """
    components = CustomComponents(**custom or {})
    config = components.record_names(Config.from_preset(**settings, backend="triton"))
    hyper = Hyper.of(config)
    algorithm = make_algorithm(config, components)
    # Not `backends.fuse_algorithm`, whose validation would translate both loops a second time.
    fused_agent = dataclasses.replace(algorithm.agent, compile_loop=fuse_for_this_machine)
    fused_algorithm = dataclasses.replace(algorithm, agent=fused_agent)

    def advance(algorithm, state):
        """Take three rounds, in a block whose fourth round is inactive."""
        stop_step = state.step + 3 * config.update_schedule.round_length
        return algorithm.advance(4, hyper, state, stop_step)

    def evaluate(algorithm, state):
        agent = algorithm.agent
        return evaluate_greedy(
            agent.q_function,
            agent.env,
            state.learner.online,
            jax.random.key(1),
            config.eval_episodes,
            hyper.gamma,
            training_episode=jax.tree.map(lambda x: x[0], state.actors.episode),
            compile_loop=agent.compile_loop,
        )

    advance_xla = jit_unoptimized(functools.partial(advance, algorithm))
    initial = jit_unoptimized(algorithm.init)(jax.random.key(0))
    for _ in range(WARMUP_BLOCKS):
        initial = advance_xla(initial)
    expected = advance_xla(initial)
    actual = run_checked(functools.partial(advance, fused_algorithm), initial)
    assert expected.update_count > initial.update_count > 0
    assert_trees_close(actual, expected, TOLERANCE)

    # A few updates change the weights very little, so also bound the error relative to the change.
    error = np.linalg.norm(flatten_params(actual) - flatten_params(expected))
    assert error <= TOLERANCE * np.linalg.norm(flatten_params(expected) - flatten_params(initial))
    if evaluates:
        actual_scores = run_checked(functools.partial(evaluate, fused_algorithm), initial)
        expected_scores = jit_unoptimized(functools.partial(evaluate, algorithm))(initial)
        assert_trees_close(actual_scores, expected_scores, TOLERANCE)


def flatten_params(state):
    """Return the online parameters of `state` as one NumPy vector."""
    return np.concatenate([np.asarray(x).ravel() for x in jax.tree.leaves(state.learner.online)])


def assert_trees_close(actual, expected, tolerance):
    """Integers must be equal. A float's error is relative to its array's largest finite value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), b in pairs:
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if is_key_dtype(a.dtype):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if a.dtype.kind == "f":
            scale = np.abs(np.asarray(b)[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(a, b, err_msg=name)


class MemoryChecker:
    """Detect accesses that are out of bounds, or that would race on a GPU.

    The interpreter has one thread, so a missing barrier would not change its results.
    """

    def __init__(self):
        self.extents = []
        self.pass_barrier()

    def pass_barrier(self, *_):
        self.read_addresses, self.line_by_written_address = set(), {}

    def record_array(self, array):
        self.extents.append((array.ctypes.data, array.ctypes.data + array.nbytes))

    def record_load(self, pointers, mask):
        addresses = self.get_checked_addresses(pointers, mask)
        assert self.line_by_written_address.keys().isdisjoint(addresses), "race: load after store"
        self.read_addresses.update(addresses)

    def record_store(self, pointers, _, mask):
        addresses, frame = self.get_checked_addresses(pointers, mask), sys._getframe()
        while not frame.f_code.co_filename.startswith("<purejaxdqn kernel"):
            frame = frame.f_back
        assert self.read_addresses.isdisjoint(addresses), "race: store after load"
        earlier_lines = set(map(self.line_by_written_address.get, addresses))
        assert earlier_lines <= {None, frame.f_lineno}, "race: store after store"
        self.line_by_written_address.update(dict.fromkeys(addresses, frame.f_lineno))

    def get_checked_addresses(self, pointers, mask):
        addresses = pointers.data[mask.data].tolist()
        if addresses:
            low, high = min(addresses), max(addresses)
            assert any(start <= low and high < end for start, end in self.extents), "out of bounds"
        return addresses


@contextlib.contextmanager
def check_memory_accesses():
    """Report the interpreter's loads, stores and barriers to a `MemoryChecker`."""
    if find_triton_target() is not None:
        yield
        return
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    from purejaxdqn.ops.fused import interpreter

    checker = MemoryChecker()
    # As on the GPU. Outside debug mode Triton computes these checks, and then discards them.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    def spy_on(owner, name, record):
        original = getattr(owner, name)

        def call_both(*arguments):
            record(*arguments)
            return original(*arguments)

        return mock.patch.object(owner, name, call_both)

    with (
        mock.patch.object(interpreter_builder, "options", options),
        spy_on(interpreter, "make_pointer", checker.record_array),
        spy_on(InterpreterBuilder, "set_grid_idx", checker.pass_barrier),
        spy_on(InterpreterBuilder, "create_barrier", checker.pass_barrier),
        spy_on(InterpreterBuilder, "create_masked_load", lambda *x: checker.record_load(*x[1:3])),
        spy_on(InterpreterBuilder, "create_masked_store", lambda *x: checker.record_store(*x[1:4])),
    ):
        yield
