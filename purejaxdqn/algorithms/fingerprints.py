"""Fingerprints: a custom component's outputs on fixed inputs, which its name does not determine.

A run stores them, to detect another component with the same name. Outputs are compared, and not
code, so that a run still opens under other versions of JAX.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from purejaxdqn.algorithms.agent import Agent
from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.algorithms.custom.loss import get_batch_shapes
from purejaxdqn.algorithms.losses import Networks
from purejaxdqn.datasets.dataset import Dataset
from purejaxdqn.envs.base import Env, Episode
from purejaxdqn.errors import InputError
from purejaxdqn.networks.ensemble import Ensemble
from purejaxdqn.networks.heads import Loss
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params

Fingerprints = dict[str, list[float]]

RELATIVE_TOLERANCE = 2e-3  # other hardware rounds differently
ENV_STEP_COUNT = 8
# The zero gradient exposes weight decay, the tiny one Adam's ε, the huge one clipping, and the
# repeated ones gradient accumulation. The large step counts expose a schedule.
GRADIENT_SCALES = (0, 1e-8, 1, 1e4, *[1] * 68)
STEP_COUNTS = (*range(69), 1_000, 30_000, 1_000_000)


def compute_fingerprints(
    agent: Agent, custom: CustomComponents, learning_rate: float, dataset: Dataset | None = None
) -> Fingerprints:
    """Return a fingerprint for each custom component, keyed as a run stores it.

    Args:
        agent: the agent that was built from `custom`.
        custom: selects the components, by its fields that are not None.
        learning_rate: the rate at which the optimiser is probed.
        dataset: the agent's logged transitions, if it has any.
    """
    fingerprints: Fingerprints = {}
    if custom.env is not None:
        fingerprints |= _compute_env_fingerprint("env", agent.env)
    if custom.eval_env is not None:
        fingerprints |= _compute_env_fingerprint("eval_env", agent.eval_env)
    if custom.network is not None:
        fingerprints |= compute_network_fingerprint(agent.q_function)
    if custom.optimizer is not None:
        fingerprints["optimizer"] = _run_probe(_probe_optimizer, agent, learning_rate)
    if custom.loss is not None:
        fingerprints["loss"] = _run_probe(_probe_loss, agent)
    if dataset is not None:  # two different bytes differ by more than `RELATIVE_TOLERANCE`
        fingerprints["dataset"] = list(dataset.digest)
    return fingerprints


def compute_network_fingerprint(q_function: QFunction) -> Fingerprints:
    """Return the entry of `compute_fingerprints` for the network of `q_function`."""
    return {"network": _run_probe(_probe_network, q_function)}


def check_same_components(actual: Fingerprints, stored: Fingerprints) -> None:
    """Raise `InputError` if `actual` and `stored` have different fingerprints for the same key."""
    for name in actual.keys() & stored.keys():
        has_same_length = len(actual[name]) == len(stored[name])
        if not (has_same_length and np.allclose(actual[name], stored[name], RELATIVE_TOLERANCE, 0)):
            if name == "dataset":
                raise InputError(
                    "`dataset` contradicts the run: its rows are not those that the run was "
                    "started with; pass the original data, or start a new run with `init_from`"
                )
            raise InputError(
                f"{name.split()[0]}= contradicts the run: it has the same name as the run's, but "
                "different outputs; pass the one that the run was trained with"
            )


def _compute_env_fingerprint(setting: str, env: Env) -> Fingerprints:
    # An environment's random samples may differ in another version of their library.
    if not env.spec.is_on_host:
        return {f"{setting} under JAX {jax.__version__}": _run_probe(_probe_env, env)}
    trial_sums = env.lifecycle.trial_sums
    return {f"{setting} under NumPy {np.__version__}": list(trial_sums)} if trial_sums else {}


def _run_probe(probe: Callable[..., Array], *arguments: Any) -> list[float]:
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(functools.partial(probe, *arguments))()
    return list(np.nan_to_num(np.ravel(outputs)).astype(float).tolist())


def _probe_env(env: Env) -> Array:
    def step(episode: Episode, index: Array) -> tuple[Episode, Array]:
        key = jax.random.key(index)
        episode, transition = env.step(key, episode, (index + 1) % env.spec.num_actions)
        obs_norm = sum(jnp.abs(jnp.float32(x)).sum() for x in jax.tree.leaves(transition.next_obs))
        outputs = jnp.array([transition.reward, obs_norm, transition.terminated], jnp.float32)
        return optax.tree.where(transition.done, env.reset(key), episode), outputs

    indices = jnp.arange(ENV_STEP_COUNT, dtype=jnp.int32)
    return jax.lax.scan(step, env.reset(jax.random.key(0)), indices)[1].sum(axis=0)


def _probe_network(q_function: QFunction) -> Array:
    params = _make_probe_params(q_function)
    if isinstance(q_function, Ensemble):
        params = q_function.select_member(params, 0)
    inputs = jax.tree.map(_make_probe_array, q_function.spec.get_input_shapes(4))
    inputs = jax.tree.map(lambda x: jnp.concatenate([x, 100 * x]), inputs)  # to expose saturation
    outputs = q_function.network.apply({"params": params}, inputs).astype(jnp.float32)
    return jnp.linalg.norm(outputs.reshape(len(outputs), -1), axis=1)


def _probe_optimizer(agent: Agent, learning_rate: float) -> Array:
    """Return the signed norm of the update, for each of `GRADIENT_SCALES`."""
    params, optimizer = _make_probe_params(agent.q_function), agent.make_optimizer(learning_rate)

    def step(opt_state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
        scale, count = inputs
        opt_state = jax.tree.map_with_path(
            lambda path, x: jnp.full_like(x, count) if keystr(path[-1:]) == ".count" else x,
            opt_state,
        )
        grads = jax.tree.map(lambda x: (scale * (2 + jnp.cos(x + count))).astype(x.dtype), params)
        for name in agent.q_function.frozen_names:
            grads[name] = optax.tree.zeros_like(grads[name])
        updates, opt_state = optimizer.update(grads, opt_state, params)
        sign = jnp.where(scale > 0, jnp.sign(optax.tree.sum(updates)), 1)
        return opt_state, sign * optax.tree.norm(updates)

    inputs = jnp.float32(GRADIENT_SCALES), jnp.int32(STEP_COUNTS)
    return jax.lax.scan(step, optimizer.init(params), inputs)[1]


def _probe_loss(agent: Agent) -> Array:
    """Return L1 norms of the losses and their gradient, and the number of extra metrics."""
    spec, batch_size = agent.env.spec, agent.schedule.batch_size
    batch = jax.tree.map(_make_probe_array, get_batch_shapes(agent.q_function, batch_size))
    indices = jnp.arange(batch_size, dtype=jnp.int32)
    batch = batch._replace(
        action=indices % spec.num_actions,
        discount=0.9 * (indices % 3 > 0),
        mask=jax.tree.map(jnp.ones_like, batch.mask),
        next_mask=jax.tree.map(jnp.ones_like, batch.next_mask),
    )
    # Q-values for (network, observation). Four magnitudes expose a temperature or a clip.
    q_shape = jax.ShapeDtypeStruct((2, 2, spec.num_actions, batch_size), jnp.float32)
    online_q, target_q = _make_probe_array(q_shape) * 10.0 ** (indices % 4 - 2)

    def make_network(q: Array) -> Callable[[Any], Array]:
        def predict(obs: Any) -> Array:
            columns = jnp.arange(len(jax.tree.leaves(obs)[0])) % batch_size
            return q[int(obs is batch.obs)][:, columns]

        return predict

    def sum_losses(online_q: Array) -> tuple[Array, Loss]:
        online = make_network(online_q)
        networks = Networks(online, online, make_network(target_q))
        loss = agent.loss(networks, batch, agent.q_function.head)
        return loss.losses.sum(), loss

    grads, loss = jax.grad(sum_losses, has_aux=True)(online_q)
    norms = [jnp.abs(x[..., start::4]).sum() for x in (loss.losses, grads) for start in range(4)]
    return jnp.array([*norms, len(loss.metrics)])


def _make_probe_params(q_function: QFunction) -> Params:
    return jax.tree.map(
        lambda x: _make_probe_array(x) / max(x.shape[:1] or [1]) ** 0.5, q_function.param_shapes
    )


def _make_probe_array(like: Any) -> Array:
    """Return pseudo-random values in [-1, 1), by arithmetic that is exact on every platform."""
    indices = jnp.arange(like.size, dtype=jnp.uint32) + 1
    hashes = (indices * indices * jnp.uint32(2654435761) + like.size) >> 16
    return (hashes / 2**15 - 1).reshape(like.shape).astype(like.dtype)
