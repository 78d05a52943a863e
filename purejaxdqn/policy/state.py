"""The state of a policy with `recurrent` or `frame_stack`, between the calls of its user."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from purejaxdqn.errors import InputError
from purejaxdqn.networks.q_function import PolicyState, QFunction
from purejaxdqn.networks.q_network import Params

_IS_STATE_FORBIDDEN = contextvars.ContextVar("is_state_forbidden", default=False)


class _Step(NamedTuple):
    """A step that only one of `Policy.__call__` and `Policy.q_values` has read."""

    caller: str
    obs: Any
    q_values: np.ndarray


class EpisodeTracker(NamedTuple):
    """The state of a batch of episodes. It is immutable, so that a copy of a policy shares none."""

    compiled_step: Callable[..., tuple[Array, PolicyState]]  # `observe`, then `compute_q`
    q_function: QFunction
    policy_state: PolicyState | None = None  # None until an observation gives the batch size
    is_first: Any = None  # for each row, whether its next observation starts an episode
    last_step: _Step | None = None

    def reset(self, done: np.ndarray | None) -> EpisodeTracker:
        """Return a tracker without the rows where `done` is true, or with None, without any batch.

        Raises:
            InputError: if `done` has another length than the batch.
        """
        if done is None or self.policy_state is None:
            return self._replace(policy_state=None, is_first=None, last_step=None)
        if done.size != len(self.is_first):
            raise InputError(
                f"`done` must have one value for each of the policy's {len(self.is_first)} "
                f"episodes, but it has {done.size}"
            )
        return self._replace(is_first=self.is_first | done, last_step=None)

    def observe(self, params: Params, obs: Any, caller: str) -> tuple[np.ndarray, EpisodeTracker]:
        """Add a step to each episode, unless another `caller` has just added the same one.

        Args:
            params: the policy's parameters.
            obs: a float32 batch, with one row for each episode.
            caller: the name of the calling method of `Policy`.

        Returns:
            The Q-values, of shape (batch, actions), and the next tracker.

        Raises:
            InputError: if the batch size has changed since `reset`, or in `forbid_state`.
        """
        if _IS_STATE_FORBIDDEN.get():
            raise InputError(
                "the function calls a policy with `recurrent` or `frame_stack`, whose state would "
                "mix different episodes; pass the policy itself, or set "
                "`function.reset = policy.reset`"
            )
        last_step = self.last_step
        if last_step and last_step.caller != caller and _are_equal(last_step.obs, obs):
            return last_step.q_values, self._replace(last_step=None)

        batch_size = len(jax.tree.leaves(obs)[0])
        policy_state, is_first = self.policy_state, self.is_first
        if policy_state is None:
            initial_state = self.q_function.init_policy_state(batch_size)
            # The frames have the dtype of `obs`, so that the step compiles once.
            policy_state = jax.tree.map(lambda x: np.asarray(x, np.float32), initial_state)
            is_first = np.ones(batch_size, bool)
        if batch_size != len(is_first):
            raise InputError(
                f"the policy has the state of {len(is_first)} episode(s), but `obs` has "
                f"{batch_size} observation(s); call policy.reset() to change the batch size"
            )
        obs = jax.tree.map(np.copy, obs)  # an environment may modify its array in place
        q_values, policy_state = self.compiled_step(params, policy_state, obs, is_first)
        step = _Step(caller, obs, np.array(q_values))
        return step.q_values, self._replace(
            policy_state=policy_state, is_first=np.zeros(batch_size, bool), last_step=step
        )


def make_episode_tracker(q_function: QFunction) -> EpisodeTracker | None:
    """Return a tracker with no episodes, or None if `q_function` is stateless."""

    def step(params: Params, *arguments: Any) -> tuple[Array, PolicyState]:
        inputs, policy_state = q_function.observe(params, *arguments)
        return q_function.compute_q(params, inputs), policy_state

    is_stateful = q_function.stacks_frames or q_function.carry_shape is not None
    return EpisodeTracker(jax.jit(step), q_function) if is_stateful else None


@contextlib.contextmanager
def forbid_state() -> Iterator[None]:
    """Return a context in which calling a stateful policy raises `InputError`."""
    token = _IS_STATE_FORBIDDEN.set(True)
    try:
        yield
    finally:
        _IS_STATE_FORBIDDEN.reset(token)


def _are_equal(a: Any, b: Any) -> bool:
    return bool(jax.tree.all(jax.tree.map(np.array_equal, a, b)))
