"""The carry of the training loop, and the names of its arrays in a checkpoint."""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from purejaxdqn.algorithms.random_streams import Streams
from purejaxdqn.envs.base import Episode
from purejaxdqn.networks.q_function import PolicyState
from purejaxdqn.networks.q_network import Params


class EpisodeSums(NamedTuple):
    """The first elements of `Actor.sums`, before those of `log_info`. One kernel updates all."""

    episode_count: Any
    episode_return: Any
    episode_length: Any


class UpdateSums(NamedTuple):
    """The first elements of `Learner.sums`. The loss's extra metrics follow them."""

    update_count: Any
    loss: Any
    mean_q: Any


class Actor(NamedTuple):
    """The state of one environment."""

    episode: Episode
    sums: Array  # `EpisodeSums` over the episodes that ended in this logging interval
    out_of_space: Array | None = None  # whether any observation was outside the declared space
    next_action: Any = None  # already selected, if the environment's spec has `steps_ahead`
    policy_state: PolicyState = PolicyState()  # as of the latest selection of an action
    previous_carry: Array | None = None  # `policy_state.carry` before it, for the replay buffer
    member: Array | None = None  # the index of the ensemble's member that acts in this episode


class Learner(NamedTuple):
    """The state that an update changes."""

    online: Params
    target: Params | None  # None for PQN
    opt_state: optax.OptState
    sums: Array  # `UpdateSums` over the updates of this logging interval


class Best(NamedTuple):
    """The parameters with the highest evaluation so far. Selection biases `score` upward."""

    params: Params
    score: Array
    step: Array  # 0 before the first evaluation


class State(NamedTuple):
    """The complete training state of one seed."""

    # These two control the loop, so they must stay unbatched under vmap.
    step: Array
    update_count: Array
    streams: Streams
    actors: Actor  # with a leading axis of environments
    replay: Any  # a `ReplayState`; `measure` also accepts None
    learner: Learner
    diverged: Array
    best: Best
    initial_return: Array  # of the evaluation at step 0, or NaN if there was none

    @property
    def params(self) -> Params:
        """The online network's parameters."""
        return self.learner.online


# From each field to its name in a checkpoint. The values are the stored format, and never change.
STORED_NAMES = {
    "step": "step",
    "update_count": "updates",
    "streams.weights": "streams.weights",
    "streams.resets": "streams.starts",
    "streams.exploration": "streams.exploration",
    "streams.dynamics": "streams.dynamics",
    "streams.sampling": "streams.sampling",
    "streams.evaluation": "streams.evaluation",
    "actors.episode.obs": "actors.episode.obs",
    "actors.episode.env_state": "actors.episode.env_state",
    "actors.episode.total_reward": "actors.episode.total_reward",
    "actors.episode.length": "actors.episode.length",
    "actors.episode.mask": "actors.episode.mask",
    "actors.sums": "actors.tally",
    "actors.out_of_space": "actors.left_space",
    "actors.next_action": "actors.next_action",
    "actors.policy_state.frames": "actors.frames",
    "actors.policy_state.carry": "actors.carry",
    "actors.previous_carry": "actors.previous_carry",
    "actors.member": "actors.member",
    "replay.rows": "memory.rows",
    "replay.pixels": "memory.pixels",
    "replay.priorities.tree": "memory.priorities.tree",
    "replay.priorities.max_priority": "memory.priorities.highest",
    "replay.frames": "memory.frames",
    "replay.stacks.frames": "memory.stacks.frames",
    "replay.stacks.final_rows": "memory.stacks.final_rows",
    "replay.stacks.final_cursor": "memory.stacks.final_cursor",
    "replay.carries": "memory.carries",
    "learner.online": "learner.online",
    "learner.target": "learner.target",
    "learner.opt_state": "learner.optimizer",
    "learner.sums": "learner.tally",
    "diverged": "diverged",
    "best.params": "best.params",
    "best.score": "best.score",
    "best.step": "best.step",
    "initial_return": "initial_return",
}


def get_stored_name(path: Any) -> str:
    """Return the stored name of the leaf at `path`, such as "learner.online.head.bias"."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    (field,) = (field for field in STORED_NAMES if f"{name}.".startswith(f"{field}."))
    return STORED_NAMES[field] + name.removeprefix(field)


def count_elements(tree: Any) -> int:
    """Return the number of elements in `tree`, a pytree of arrays or of `ShapeDtypeStruct`s."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def count_bytes(tree: Any) -> int:
    """Return the total size of `tree`, a pytree of arrays or of `ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
