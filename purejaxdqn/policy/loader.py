"""`Policy`, a trained agent as a function from observations to actions, and its constructors."""

import copy
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxdqn.algorithms.custom.components import CustomComponents
from purejaxdqn.config.settings import Config
from purejaxdqn.envs.actions import MASK_KEY, check_boolean_mask
from purejaxdqn.envs.observations import LeafSpec, ObservationSpace, format_path, get_leaf
from purejaxdqn.errors import InputError, require_package
from purejaxdqn.networks.param_checks import check_seed_params
from purejaxdqn.networks.q_network import Params
from purejaxdqn.policy.metadata import make_metadata
from purejaxdqn.policy.model import (
    Model,
    get_seed_params,
    load_model,
    make_model,
    record_acting_names,
)
from purejaxdqn.policy.state import make_episode_tracker
from purejaxdqn.storage.result import Policies
from purejaxdqn.storage.run_directory import PathLike


class Policy:
    """The greedy policy of one seed. It takes one observation or a batch, and returns NumPy values.

    With `recurrent` or `frame_stack` it is stateful: each row of a batch is an episode, and each
    call is its next step. A call of the policy and one of `q_values` share a step if they are
    consecutive, in either order, and have equal observations.

    Attributes:
        config: the run's settings.
        seed: the index of the agent in its run, or None from `make_policy`.
        step: the training step of the parameters, or None from `make_policy`.
        params: the network's parameters.
        is_from_checkpoint: whether the run had not finished when the policy was loaded.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        params: Params,
        seed: int | None = None,
        step: int | None = None,
        is_from_checkpoint: bool = False,
    ) -> None:
        self.model, self.config, self.params = model, config, params
        self.seed, self.step, self.is_from_checkpoint = seed, step, is_from_checkpoint
        self._spec = model.env.spec
        self._compute_q = jax.jit(model.q_function.compute_q)
        self._tracker = make_episode_tracker(model.q_function)

    @property
    def is_stateful(self) -> bool:
        """Whether an action depends on the earlier observations since `reset`."""
        return self._tracker is not None

    @property
    def obs_shape(self) -> Any:
        """The shape of one observation, or a dict or tuple of shapes."""
        return jax.tree.map(lambda leaf: leaf.shape, self._spec.observations.leaf_specs)

    @property
    def actions(self) -> np.ndarray:
        """The environment's action for each index of the Q-values."""
        return self._spec.actions.table

    def reset(self, done: Any = None) -> None:
        """Discard the state, so that the next observation starts an episode.

        Args:
            done: one boolean for each row of the batch, true for the rows to reset. The default
                resets every row, and allows another batch size.

        Raises:
            InputError: if `done` is not boolean, or has another length than the batch.
        """
        if done is not None:
            done = np.asarray(done)
            if done.dtype != np.bool_ or done.ndim > 1:
                raise InputError(
                    "`done` must have one boolean for each row of the batch, but it has dtype "
                    f"{done.dtype} and shape {done.shape}"
                )
        if self._tracker is not None:
            self._tracker = self._tracker.reset(done)

    def __call__(self, obs: Any, action_mask: Any = None) -> Any:
        """Select the legal action with the highest Q-value.

        Args:
            obs: one observation, or a batch with one more leading axis.
            action_mask: true for each legal action. An environment with masks requires it,
                unless the observation has the key "action_mask".

        Returns:
            The action in the form that the environment takes, or an array of them for a batch.

        Raises:
            InputError: if a required mask is missing, and as for `q_values`.
        """
        if action_mask is None and self._spec.has_masks:
            if not any(path[:1] == (MASK_KEY,) for path in self._spec.observations.by_path):
                raise InputError(
                    "this environment has illegal actions, whose values were never learned; "
                    f"call policy(obs, {MASK_KEY}=mask)"
                )
            action_mask = get_leaf(obs, (MASK_KEY,))
        indices = self._compute_masked_q(obs, action_mask, "__call__").argmax(axis=-1)
        return (
            self.actions[indices]
            if indices.ndim
            else self._spec.actions.to_env_action(int(indices))
        )

    def q_values(self, obs: Any, action_mask: Any = None) -> np.ndarray:
        """Compute the Q-value of every action.

        Args:
            obs: one observation, or a batch with one more leading axis.
            action_mask: true for each legal action. The Q-values of the others become -inf.

        Returns:
            An array of shape (actions,), or (batch, actions) for a batch.

        Raises:
            InputError: if `obs` is not finite or has another shape, if `action_mask` has another
                shape or allows no action, or if a stateful policy's batch size changes without
                `reset`. The state is then unchanged.
        """
        return self._compute_masked_q(obs, action_mask, "q_values")

    def to_onnx(self) -> bytes:
        """Export the network.

        Returns:
            A serialised ONNX model from `obs`, a float32 batch, to `q_values` of shape
            (batch, actions). Its metadata holds the spaces, `config`, `seed` and `step`. A stateful
            policy's model also maps `state`, which is 0 at an episode's start, to `next_state`.

        Raises:
            InputError: if onnx is not installed, or the network is a custom one.
        """
        require_package("onnx", "export")
        from purejaxdqn.policy.export import export_onnx

        name = self.config.env if self.seed is None else f"{self.config.env} seed {self.seed}"
        metadata = make_metadata(self._spec, self.config, self.seed, self.step, self.is_stateful)
        return export_onnx(self.model.q_function, self.params, name, metadata)

    def __repr__(self) -> str:
        return f"Policy(env={self.config.env!r}, seed={self.seed})"

    def _compute_masked_q(self, obs: Any, action_mask: Any, caller: str) -> np.ndarray:
        batch, batch_shape = _to_batch(self._spec.observations, obs)
        mask = None if action_mask is None else self._to_mask(action_mask, batch_shape)
        if self._tracker is None:
            q_values = self._compute_q(self.params, batch)
        else:
            q_values, self._tracker = self._tracker.observe(self.params, batch, caller)
        q_values = np.array(q_values)
        return apply_action_mask(q_values if batch_shape else q_values[0], mask)

    def _to_mask(self, action_mask: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        check_boolean_mask(action_mask)
        mask = self._spec.actions.to_boolean_mask(action_mask, batch_axes=len(batch_shape))
        if mask.shape[:-1] != batch_shape:
            raise InputError(f"there are {batch_shape[0]} observations, but {len(mask)} masks")
        if not mask.any(axis=-1).all():
            raise InputError("the action mask leaves no legal action")
        return mask


def load_policy(
    run: PathLike | Policies,
    seed: int | None = None,
    *,
    env: Any = None,
    network: Any = None,
    best: bool = False,
) -> Policy:
    """Load the policy of one seed. Nothing in a run directory is executed or imported.

    Args:
        run: a run's directory or `Result`. An unfinished run is read from its latest checkpoint.
        seed: the index of the agent; by default, the run's best.
        env: the run's environment, if it was a custom object or a "module:Name".
        network: the run's network, if it was a custom one.
        best: whether to load the weights of the seed's highest evaluation, and not its last.

    Returns:
        The greedy policy.

    Raises:
        InputError: if the run cannot be read, `seed` is out of range or diverged, or `env` or
            `network` is missing or is not the run's.
    """
    policies, model = load_model(run, CustomComponents(env, network), best)
    if seed is None:
        seed = policies.best_seed
    if seed is None:
        raise InputError("every seed of this run diverged, so it has no policy")
    if not 0 <= operator.index(seed) < policies.config.seeds:
        raise InputError(f"`seed` must be from 0 to {policies.config.seeds - 1} here, not {seed}")
    if policies.diverged[seed]:
        raise InputError(f"`seed` {seed} diverged, so it has no policy")
    params = get_seed_params(model, policies, seed)
    step = None if policies.seed_steps is None else int(policies.seed_steps[seed])
    return Policy(model, policies.config, params, int(seed), step, not policies.is_finished)


def make_policy(
    config: Config,
    params: Params,
    *,
    env: Any = None,
    network: Any = None,
    loss: Any = None,
    dataset: Any = None,
) -> Policy:
    """Make a policy from one seed's parameters, as `make_train` and `make_trainer` return them.

    Args:
        config: the settings that the parameters were trained with.
        params: the parameters, without an axis of seeds. The policy keeps a copy.
        env: the environment, if training had a custom one.
        network: the network, if training had a custom one.
        loss: the loss, if training had a custom one, which replaces a preset's C51 head.
        dataset: the dataset, if training had no environment. It gives the spaces.

    Returns:
        The greedy policy.

    Raises:
        InputError: if `params` has an axis of seeds, other names or shapes than the network's, or
            a non-finite value, and as for `make_train`.
    """
    custom = CustomComponents(env, network, loss=loss, dataset=dataset).allow_import(config)
    # Record the names first, because a custom network disables some settings of a preset.
    model = make_model(record_acting_names(config, custom), custom)
    # A copy, because the caller may donate `params` to its next training step.
    params = jax.tree.map(jnp.copy, check_seed_params(params, model.q_function.param_shapes))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise InputError("params contains NaN or infinity: that seed diverged, so it has no policy")
    return Policy(model, model.config, params)


def copy_without_state(policy: Policy) -> Policy:
    """Return a reset copy of `policy`, whose calls leave the state of `policy` unchanged."""
    policy = copy.copy(policy)
    policy.reset()
    return policy


def apply_action_mask(q_values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return `q_values` with -inf where `mask` is false. None allows every action."""
    return q_values if mask is None else np.where(mask, q_values, np.float32(-np.inf))


def _to_batch(space: ObservationSpace, obs: Any) -> tuple[Any, tuple[int, ...]]:
    """Return `obs` as a batch, and its batch shape: (size,), or () for a single observation."""
    arrays, batch_shapes = [], set()
    for path, leaf in space.by_path.items():
        name = format_path(path) if path else "an observation"
        try:
            array = np.asarray(get_leaf(obs, path), np.float32)
        except LookupError, TypeError, ValueError:
            raise InputError(f"{name} must be numbers of shape {leaf.shape}") from None
        _check_leaf(array, leaf, name)
        batch_shapes.add(array.shape[: array.ndim - len(leaf.shape)])
        arrays.append(array.reshape(-1, *leaf.shape))
    if len(batch_shapes) > 1:
        raise InputError("an observation's arrays must all be single, or batches of one length")
    return space.from_arrays(arrays), batch_shapes.pop()


def _check_leaf(array: np.ndarray, leaf: LeafSpec, name: str) -> None:
    if leaf.shape not in (array.shape, array.shape[1:]):
        raise InputError(
            f"{name} has shape {leaf.shape}, and a batch has one more leading axis, "
            f"but this has shape {array.shape}"
        )
    if not np.isfinite(array).all():
        raise InputError("the observation contains NaN or infinity")
    if leaf.counts is not None and (leaf.is_outside(array) or (array % 1).any()):
        last_category = leaf.start + leaf.counts - 1
        raise InputError(f"{name} must be an integer from {leaf.start} to {last_category}")
