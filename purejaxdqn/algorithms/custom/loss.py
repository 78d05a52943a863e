"""The adapter from a custom `loss(online, target, batch)` to a `LossFunction`."""

import keyword
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.algorithms.losses import (
    LossFunction,
    Networks,
    gather_action_values,
    mask_illegal_actions,
)
from purejaxdqn.algorithms.metrics import RESERVED_NAMES
from purejaxdqn.envs.observations import Observation
from purejaxdqn.envs.validation import describe_shapes, ensure, report_invalid_component
from purejaxdqn.errors import InputError
from purejaxdqn.networks.heads import Head, Loss, ScalarHead
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.recurrent import Features
from purejaxdqn.replay.uniform import Batch

MAX_EXTRA_METRICS = 100
DEFAULT_MASK: Any = object()  # the default of mask=, because None disables masking

Predict = Callable[[Observation], Array]


def wrap_custom_loss(
    user_loss: Any, q_function: QFunction, batch_size: int, is_noisy: bool
) -> tuple[LossFunction, tuple[str, ...]]:
    """Validate `user_loss` on the shapes of a batch, and adapt it.

    Args:
        user_loss: returns one loss for each transition, and optionally a dict of scalars to log.
        q_function: the source of a transition's shapes.
        batch_size: the number of transitions in an update.
        is_noisy: whether the online network has separate noise for `obs` and `next_obs`.

    Returns:
        The loss function, and the sorted names of the scalars that it logs.

    Raises:
        InputError: if `user_loss` raises, or returns other shapes.
    """

    def compute_loss(networks: Networks, batch: Batch, head: Head) -> Loss:
        q = networks.online(batch.obs)  # computed once, for `user_loss` and for `mean_q`
        selector = networks.selector if is_noisy else None
        online = _wrap_network(batch, networks.online, predict_next=selector, obs_q=q)
        result = user_loss(online, _wrap_network(batch, networks.target), batch)
        losses, metrics = _validate_result(result, len(batch.action))
        # If the loss is a squared error, its root is the usual error of prioritised replay.
        errors = jnp.sqrt(jnp.abs(jax.lax.stop_gradient(losses)))
        return Loss(losses, errors, gather_action_values(q, batch.action), metrics)

    def trace_gradient(q: Array, batch: Batch) -> Mapping[str, Array]:
        def compute_mean_loss(q: Array) -> tuple[Array, Loss]:
            def predict(obs: Observation) -> Array:
                return jnp.tile(q, (1, len(jax.tree.leaves(obs)[0])))

            loss = compute_loss(Networks(predict, predict, predict), batch, ScalarHead(jnp.square))
            return loss.losses.mean(), loss

        return jax.grad(compute_mean_loss, has_aux=True)(q)[1].metrics

    with report_invalid_component("loss"):
        ensure(callable(user_loss), "it must be a function of (online, target, batch)")
        q_shape = jax.ShapeDtypeStruct((q_function.spec.num_actions, 1), jnp.float32)
        metrics = jax.eval_shape(trace_gradient, q_shape, get_batch_shapes(q_function, batch_size))
    return compute_loss, tuple(metrics)


def get_batch_shapes(q_function: QFunction, batch_size: int) -> Batch:
    """Return the shapes and dtypes of the `Batch` that a loss of `q_function` receives."""
    shapes = q_function.spec.transition_shapes
    if q_function.carry_shape is not None:
        carry: Any = jax.ShapeDtypeStruct(q_function.carry_shape[-1:], jnp.float32)
        shapes = shapes._replace(obs=Features(carry, carry), next_obs=Features(carry, carry))
    example = Batch(
        obs=shapes.obs,
        action=shapes.action,
        reward=shapes.reward,
        discount=shapes.reward,
        next_obs=shapes.next_obs,
        weight=shapes.reward,
        row_index=shapes.action,
        mask=shapes.mask,
        next_mask=shapes.next_mask,
    )
    return jax.tree.map(lambda x: x.update(shape=(batch_size, *x.shape)), example)


def _wrap_network(
    batch: Batch, predict: Predict, predict_next: Predict | None = None, obs_q: Array | None = None
) -> Callable[..., Array]:
    """Return the network as a custom loss calls it: with masked Q-values of shape (batch, actions).

    Only `batch.obs` and `batch.next_obs` have a default mask and noise. No other observation's
    can be inferred: an augmentation may reorder the rows or mirror the actions.

    Args:
        batch: the source of the default masks.
        predict: the network. If it is noisy, it has the noise of `obs`.
        predict_next: the network with the noise of `next_obs`, if it is noisy.
        obs_q: `predict(batch.obs)`, if it has been computed.
    """
    find_field = _make_field_lookup(batch)
    masks = {"obs": batch.mask, "next_obs": batch.next_mask}

    def compute_q(obs: Observation, *, mask: Any = DEFAULT_MASK, noise: str | None = None) -> Array:
        field = find_field(obs)
        if mask is DEFAULT_MASK:
            if field is None and batch.mask is not None:
                raise InputError(
                    "the loss calls a network on an observation other than batch.obs or "
                    "batch.next_obs, so its action mask is unknown; pass mask=batch.mask or "
                    "mask=batch.next_mask, transformed like the observation, or mask=None for "
                    "unmasked Q-values"
                )
            mask = masks[field] if field else None
        noise_field = field if noise is None else noise
        if predict_next is not None or noise is not None:
            _check_noise_field(noise_field)
        if predict_next is not None and noise_field == "next_obs":
            q = predict_next(obs)
        elif obs_q is not None and field == "obs" and obs is batch.obs:
            q = obs_q
        else:
            q = predict(obs)
        return mask_illegal_actions(q, _validate_mask(mask, q.shape[::-1])).T

    return compute_q


def _make_field_lookup(batch: Batch) -> Callable[[Observation], str | None]:
    """Return a function from an observation to "obs" or "next_obs", or None for any other.

    It compares the arrays that `batch` holds now, so a copy of a dict matches, and a dict that
    was modified in place does not.
    """
    fields = {"obs": jax.tree.flatten(batch.obs), "next_obs": jax.tree.flatten(batch.next_obs)}

    def find_field(obs: Observation) -> str | None:
        leaves = jax.tree.leaves(obs)
        structure: object = jax.tree.structure(obs)
        for field, (field_leaves, field_structure) in fields.items():
            if structure == field_structure and all(
                map(operator.is_, leaves, field_leaves, strict=True)
            ):
                return field
        return None

    return find_field


def _check_noise_field(field: object) -> None:
    if field is None:
        raise InputError(
            "the loss calls online() on an observation other than batch.obs or batch.next_obs, "
            'so its noise sample is unknown; pass noise="obs" for the prediction, or '
            'noise="next_obs" to select the next action'
        )
    if not (isinstance(field, str) and field in ("obs", "next_obs")):
        raise InputError(f'noise= in a loss must be "obs" or "next_obs", not {field!r}')


def _validate_mask(mask: Any, expected_shape: tuple[int, ...]) -> Array | None:
    """Return `mask` as an array, or None. Broadcasting could hide a transposed mask."""
    if mask is None:
        return None
    array = jnp.asarray(mask)
    ensure(
        array.shape == expected_shape and array.dtype == jnp.bool_,
        f"mask= must be bool{list(expected_shape)}, one row for each observation, "
        f"not {describe_shapes(array)}",
    )
    return array


def _validate_result(result: Any, batch_size: int) -> tuple[Array, dict[str, Array]]:
    """Return a custom loss's losses and metrics, as float32."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    losses, metrics = result if is_pair else (result, {})
    ensure(
        getattr(losses, "shape", None) == (batch_size,),
        f"it must return one loss for each transition, of shape ({batch_size},), and a dict of "
        f"scalars to log, but it returned {describe_shapes(result)}",
    )
    ensure(
        isinstance(metrics, Mapping) and len(metrics) <= MAX_EXTRA_METRICS,
        f"its second result must be a dict of up to {MAX_EXTRA_METRICS} scalars to log",
    )
    for name, value in metrics.items():
        is_identifier = isinstance(name, str) and name.isidentifier()
        ensure(
            is_identifier and not (keyword.iskeyword(name) or name.startswith("_")),
            f"a metric's name becomes an attribute, such as action_gap, so it cannot be {name!r}",
        )
        ensure(name not in RESERVED_NAMES, f"the metric name {name} is reserved; choose another")
        ensure(jnp.ndim(value) == 0, f"{name} must be a scalar, not {describe_shapes(value)}")
    return jnp.float32(losses), {name: jnp.float32(metrics[name]) for name in sorted(metrics)}
