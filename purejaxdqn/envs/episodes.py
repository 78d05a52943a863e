"""The arrays that an `Env` returns: the state of an episode, and the transition of a step."""

from typing import Any, NamedTuple

from jax import Array

from purejaxdqn.envs.observations import Observation


class Episode(NamedTuple):
    """The state of an episode in progress."""

    obs: Observation
    env_state: Any  # the adapter's pytree, whose paths are names in a checkpoint
    total_reward: Array
    length: Array  # the number of steps taken
    mask: Array | None = None  # bool[num_actions], the legal actions; None if all always are


class Transition(NamedTuple):
    """One environment step. At most one of `terminated` and `truncated` is true."""

    obs: Observation
    action: Array  # the action's index
    reward: Array
    next_obs: Observation  # the result of the action, never the next episode's first observation
    terminated: Array  # the next state is terminal, so its value is 0
    truncated: Array  # a time limit ended the episode, so the next state still has a value
    mask: Array | None = None  # the legal actions at `obs`, as in `Episode`
    next_mask: Array | None = None  # the legal actions at `next_obs`
    info: Array | None = None  # float32, the values of `spec.info_names`; valid only if `done`
    carry: Array | None = None  # a recurrent agent's, before `obs`; an environment leaves it None
    # The next state's value is 0, although the episode may continue. None unless it is requested.
    life_lost: Array | None = None

    @property
    def done(self) -> Array:
        """Whether the step ended the episode, by termination or truncation."""
        return self.terminated | self.truncated

    @property
    def has_zero_discount(self) -> Array:
        """Whether the next state's value is 0, by termination or the loss of a life."""
        return self.terminated if self.life_lost is None else self.terminated | self.life_lost

    @property
    def ends_return(self) -> Array:
        """Whether a multi-step return excludes the rewards after this step."""
        return self.has_zero_discount | self.truncated
