"""Validation of a custom network and optimiser, by their shapes and before any compilation."""

from typing import Any

import jax
from flax import linen
from jax import Array

from purejaxdqn.algorithms.agent import OptimizerFactory
from purejaxdqn.envs.base import EnvSpec
from purejaxdqn.envs.validation import (
    describe_shapes,
    ensure,
    ensure_no_prng_keys,
    report_invalid_component,
)
from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_network import Params


def wrap_custom_network(network: Any) -> Any:
    """Return `network` with Linen's `init` and `apply`.

    Args:
        network: a Linen module, or a class or function from `nnx.Rngs` to an NNX module.

    Raises:
        InputError: if it is neither.
    """
    if isinstance(network, linen.Module):
        return network
    from flax import nnx  # deferred, because a Linen network does not need it

    from purejaxdqn.networks.nnx_network import NnxNetwork

    with report_invalid_component("network"):
        ensure(
            not isinstance(network, nnx.Module),
            "an NNX instance has one set of weights, but each seed needs its own; pass a function "
            f"that builds it: lambda rngs: {type(network).__name__}(..., rngs=rngs)",
        )
        if hasattr(network, "apply"):
            ensure(not isinstance(network, type), "pass an instance, not the class")
            return network
        ensure(callable(network), "it must be a flax.linen.Module, or build a flax.nnx.Module")
    return NnxNetwork(network)


def derive_network_name(network: Any) -> str:
    """Return the name of the class of the module that `network` is or builds."""
    module = wrap_custom_network(network)
    if module is not network:
        with report_invalid_component("network"):
            module = module.make_abstract_module()
    return type(module).__name__


def check_custom_network(
    module: Any, spec: EnvSpec, head_shape: tuple[int, ...], reserved_names: set[str]
) -> None:
    """Raise `InputError` unless `module` is a stateless Flax module with the expected output.

    Args:
        module: a result of `wrap_custom_network`.
        spec: the source of its input shapes and its number of actions.
        head_shape: the shape of one action's prediction.
        reserved_names: the keys that its parameters must not have.
    """
    batch_size = spec.num_actions + 1  # so that a transposed output is detected
    expected_shape = (batch_size, spec.num_actions, *head_shape)
    with report_invalid_component("network"):
        variables = jax.eval_shape(module.init, jax.random.key(0), spec.get_input_shapes(1))
        ensure(
            set(variables) == {"params"},
            f"its only collection must be params, but it has {sorted(variables)}",
        )
        for name in reserved_names & variables["params"].keys():
            raise AssertionError(
                f"the name {name} is reserved with these settings; rename the layer"
            )
        output = jax.eval_shape(module.apply, variables, spec.get_input_shapes(batch_size))
        ensure(
            getattr(output, "shape", None) == expected_shape,
            f"for a batch of {batch_size} it must return shape {expected_shape}, "
            f"not {describe_shapes(output)}",
        )


def wrap_custom_optimizer(
    optimizer: Any, param_shapes: Params, learning_rate: float, has_decay: bool
) -> OptimizerFactory:
    """Return `optimizer` as a function of the learning rate.

    Args:
        optimizer: such a function, as `optax.rmsprop` is, or a `GradientTransformation`.
        param_shapes: the shapes of the network's parameters.
        learning_rate: the initial learning rate.
        has_decay: whether the learning rate has a schedule.

    Raises:
        InputError: if `optimizer` fails on those shapes, or cannot follow the schedule.
    """
    has_fixed_rate = hasattr(optimizer, "update")
    if has_fixed_rate and has_decay:
        raise InputError(
            "`lr_decay_steps` cannot change an optimiser whose learning rate is already set; "
            "pass a function of the learning rate, such as optax.rmsprop"
        )
    make_optimizer: OptimizerFactory = (lambda _: optimizer) if has_fixed_rate else optimizer

    def check_update(traced_rate: Array, params: Params) -> None:
        opt_state = make_optimizer(learning_rate).init(params)
        ensure_no_prng_keys(make_optimizer(traced_rate).update(params, opt_state, params))

    with report_invalid_component("optimizer"):
        ensure(
            has_fixed_rate or callable(optimizer),
            "it must be an Optax optimiser, or a function that makes one",
        )
        jax.eval_shape(check_update, learning_rate, param_shapes)
    return make_optimizer
