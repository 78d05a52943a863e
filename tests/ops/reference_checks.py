"""Compare a fast form with its plain JAX reference."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np

from purejaxdqn.ops.tracing import tracing_kernel

FORMS = ["cpu", "gpu", "kernel"]

jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextlib.contextmanager
def select_form(form):
    """Trace the code for a CPU, a GPU or a Triton kernel, and let XLA run it on this machine."""

    def select_branch(*, cpu, default):
        return cpu() if form == "cpu" else default()

    with (
        mock.patch.object(jax.lax, "platform_dependent", select_branch),
        tracing_kernel(form == "kernel"),
    ):
        yield


def sample_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_values_and_gradients_match(function, reference, *arguments, atol=1e-5):
    """Compare the results, and the VJPs of a random cotangent with respect to every argument."""

    def compute_value_and_vjp(function, arguments):
        result, vjp = jax.vjp(function, *arguments)
        return result, vjp(jax.tree.map(lambda x: sample_floats(*x.shape, seed=1), result))

    @jit_unoptimized
    def compute_both(*arguments):
        return [compute_value_and_vjp(f, arguments) for f in (function, reference)]

    assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=atol, strict=True)
    jax.tree.map(assert_close, *compute_both(*arguments))
