"""Test a property of a custom environment on concrete values, even while a program is traced."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TRIAL_COUNT = 8


class TrialResult(NamedTuple):
    """The result of `run_trials`."""

    is_ever_true: Any  # for each boolean that a trial returns, whether any trial returned True
    is_exact: bool  # False if a traced value had to be replaced

    @property
    def is_confirmed(self) -> bool:
        """Whether a trial's single boolean was true with the environment's actual parameters."""
        return self.is_exact and bool(self.is_ever_true)


def run_trials(trial: Callable[[Array], Any]) -> TrialResult:
    """Evaluate `trial(key)`, which returns a pytree of boolean arrays, on `TRIAL_COUNT` keys.

    The evaluation is immediate. If `trial` captures a tracer, such as an environment parameter
    under `vmap`, an array of ones replaces it.
    """

    def run_all() -> Any:
        keys = jax.random.split(jax.random.key(0), TRIAL_COUNT)
        return jax.tree.map(lambda flags: flags.any(axis=0), jax.vmap(trial)(keys))

    traced, result_shapes = jax.make_jaxpr(run_all, return_shape=True)()
    is_tracer = [isinstance(constant, jax.core.Tracer) for constant in traced.consts]
    with jax.core.eval_context():
        constants = [
            jnp.ones(constant.shape, constant.dtype) if is_tracer[index] else constant
            for index, constant in enumerate(traced.consts)
        ]
        leaves = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))(constants)
    is_ever_true = jax.tree.unflatten(jax.tree.structure(result_shapes), map(np.asarray, leaves))
    return TrialResult(is_ever_true, is_exact=not any(is_tracer))


def is_different(first: Any, second: Any) -> Array:
    """Return whether any element differs between the pytrees `first` and `second`."""
    flags = jax.tree.map(lambda a, b: jnp.any(a != b), first, second)
    return jnp.any(jnp.array(jax.tree.leaves(flags)))
