"""The replay buffer: a fixed-size circular array with one transition in each row."""

from typing import Any, NamedTuple, Protocol, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxdqn.config.hyper import Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.envs.observations import Observation
from purejaxdqn.ops.indexing import gather, scatter
from purejaxdqn.replay.packing import LIFE_LOST, TRUNCATED, Packed, Packing

DROPPED_INDEX = 2**31 - 1  # past the end of any array, so that a write to it is dropped


class ReplayState(NamedTuple):
    """The buffer's arrays. The transition of step n is in row `n % capacity`."""

    rows: Any  # float32, (capacity, row width); see `Packed`
    pixels: Array | None
    priorities: Any = None  # used by `PrioritizedReplay`
    frames: Any = None  # used by `FrameReplay`
    stacks: Any = None  # used by `StackReplay`
    carries: Any = None  # each row's `Transition.carry`


class SampleInputs(NamedTuple):
    """The inputs of one call to `sample`, which do not depend on the buffer's content."""

    random: Array  # indices, or the random numbers from which a subclass derives them
    write_count: Array  # the number of transitions that will have been added by then
    importance_exponent: Array | float = 0.0


class Sequences(NamedTuple):
    """How a recurrent network computes its carry at each observation of a `Batch`."""

    carry: Array  # before the first step, with a leading axis of sequences
    is_first: Array  # (steps, sequences), with the burn-in steps; true at the start of an episode
    burn_in_obs: Observation  # in order of step and then of sequence; None if there is no burn-in
    final_obs: Observation  # each `next_obs` that is not the `obs` of another transition
    final_indices: Array  # of the transitions whose `obs` precedes those
    next_indices: Array  # of each `Batch.next_obs`, in `Batch.obs` followed by `final_obs`


class Batch(NamedTuple):
    """The transitions of one update. Each array has the batch as its first axis."""

    obs: Observation
    action: Array
    reward: Array  # the discounted sum over up to `n_step` steps
    discount: Array  # of the value at `next_obs`; 0 after termination or a lost life
    next_obs: Observation
    weight: Array  # the importance weight of the transition's loss
    row_index: Array  # in the buffer
    mask: Array | None = None  # (batch, actions), true if legal; None if all are always legal
    next_mask: Array | None = None
    sequences: Sequences | None = None  # for a recurrent agent


class Sampler(Protocol):
    """The source of an update's batch: a buffer itself, or a `SequenceSampler` of one."""

    @property
    def burn_in_size(self) -> int:
        """The number of observations in a batch's `Sequences.burn_in_obs`."""
        return 0

    def sample(self, state: ReplayState, inputs: SampleInputs, hyper: Hyper) -> Batch:
        """Return the n-step transitions of `state` that `inputs` selects, at `hyper.gamma`."""

    def update_priorities(
        self, state: ReplayState, batch: Batch, errors: Array, hyper: Hyper, is_active: Array
    ) -> ReplayState:
        """Return `state` with new priorities for a batch. Uniform sampling has none to update.

        Args:
            state: the buffer.
            batch: a result of `sample`.
            errors: the error of each transition in `batch`, of shape (batch,).
            hyper: the source of `priority_alpha`.
            is_active: a boolean scalar. If it is false, `state` is unchanged.
        """

    def count_sample_floats(self, state: ReplayState) -> int:
        """Return the number of floats that `sample` reads from `state.rows`."""


class UniformReplay(Sampler):
    """Keeps the latest `capacity` transitions, and samples them uniformly with replacement.

    Args:
        transition_shapes: the shapes and dtypes of one transition.
        capacity: the number of rows.
        batch_size: the number of rows that `select_rows` returns.
        num_envs: the number of environments, which write to consecutive rows.
        n_step: the maximum number of rewards that a sampled transition sums.
    """

    def __init__(
        self,
        transition_shapes: Transition,
        *,
        capacity: int,
        batch_size: int,
        num_envs: int = 1,
        n_step: int = 1,
    ) -> None:
        self.capacity, self.batch_size = capacity, batch_size
        self.num_envs, self.n_step = num_envs, n_step
        self._packing, self._transition_shapes = Packing(transition_shapes), transition_shapes

    def init(self) -> ReplayState:
        """Return an empty buffer."""
        packed = jax.eval_shape(self._packing.pack, self._transition_shapes)
        arrays, carries = jax.tree.map(
            lambda x: jnp.zeros((self.capacity, *x.shape), x.dtype),
            (packed, self._transition_shapes.carry),
        )
        return ReplayState(arrays.row, arrays.pixels, carries=carries)

    def compute_write_indices(self, steps: Array, end_step: Array) -> Any:
        """Return the `indices` of `add` for `steps`. Those from `end_step` on are dropped."""
        # Only the last `capacity` steps are kept, so that one scatter writes no row twice.
        is_kept = (steps < end_step) & (steps >= end_step - self.capacity)
        return jnp.where(is_kept, steps % self.capacity, DROPPED_INDEX)

    def add(self, state: ReplayState, transitions: Transition, indices: Any) -> ReplayState:
        """Return `state` with the batch `transitions` at `indices` from `compute_write_indices`."""
        (rows, pixels), carries = jax.tree.map(
            lambda array, values: scatter(array, indices, values),
            (Packed(state.rows, state.pixels), state.carries),
            (jax.vmap(self._packing.pack)(transitions), transitions.carry),
        )
        return state._replace(rows=rows, pixels=pixels, carries=carries)

    def precompute_sample(
        self, key: Array, write_count: Array, hyper: Hyper, step: Array
    ) -> SampleInputs:
        """Return the `inputs` of `sample` for one update.

        Args:
            key: determines the batch.
            write_count: the number of transitions that will have been added before the update.
            hyper: the traced settings.
            step: the step of the update, for the schedule of prioritised replay.
        """
        filled_count = jnp.clip(write_count, 1, self.capacity).astype(jnp.uint32)
        # A remainder, as in `jax.random.randint`, but with a third of its hashing.
        bits = jax.random.bits(key, (self.batch_size,), jnp.uint32)
        return SampleInputs((bits % filled_count).astype(jnp.int32), write_count)

    def select_rows(self, state: ReplayState, inputs: SampleInputs) -> tuple[Array, Array]:
        """Return the row indices that `inputs` selects, and their importance weights."""
        return inputs.random, jnp.ones(len(inputs.random), jnp.float32)

    @override
    def sample(self, state: ReplayState, inputs: SampleInputs, hyper: Hyper) -> Batch:
        indices, weights = self.select_rows(state, inputs)
        transitions, discounts, last_indices = self._read_n_step(
            state, indices, inputs.write_count, hyper.gamma
        )
        return make_batch(
            transitions, discounts, self.mask_lost_rows(state, last_indices, weights), indices
        )

    @override
    def update_priorities(
        self, state: ReplayState, batch: Batch, errors: Array, hyper: Hyper, is_active: Array
    ) -> ReplayState:
        return state

    def mask_lost_rows(self, state: ReplayState, indices: Array, weights: Array) -> Array:
        """Return `weights`, with 0 for each row of `indices` whose `next_obs` is not stored."""
        return weights

    def read_episode_ends(self, state: ReplayState, indices: Array) -> Array:
        """Return `Transition.done` of the rows `indices`, which have any shape."""
        return self._packing.read_episode_ends(state.rows, indices)

    def read(self, state: ReplayState, indices: Array) -> Transition:
        """Return the one-step transitions in the rows `indices` of `state`."""
        packed = jax.tree.map(lambda x: gather(x, indices), Packed(state.rows, state.pixels))
        return jax.vmap(self._packing.unpack)(packed)

    def truncate_episodes(
        self, state: ReplayState, write_counts: np.ndarray, is_truncated: np.ndarray
    ) -> ReplayState:
        """Return `state` with some environments' latest transition marked as truncated.

        This runs on the host.

        Args:
            state: the buffers of several seeds, stacked.
            write_counts: each seed's step, of shape (seeds,).
            is_truncated: selects the environments, by booleans of shape (seeds, num_envs).
        """
        rows, done_column = np.array(state.rows), self._packing.column_offsets.done_type
        for seed, env_index in np.argwhere(is_truncated):
            age = self.num_envs - env_index
            if age <= min(write_counts[seed], self.capacity):
                row = rows[seed, (write_counts[seed] - age) % self.capacity]
                if row[done_column] in (0, LIFE_LOST):
                    row[done_column] += TRUNCATED
        return state._replace(rows=rows)

    @override
    def count_sample_floats(self, state: ReplayState) -> int:
        return self.batch_size * self.n_step * state.rows.shape[1]

    def _read_n_step(
        self, state: ReplayState, indices: Array, write_count: Array, gamma: Array
    ) -> tuple[Transition, Array, Array]:
        """Return the n-step transitions from the rows `indices`, their discounts and last rows."""
        capacity, num_envs = self.capacity, self.num_envs
        if self.n_step == 1:
            return self.read(state, indices), jnp.full(len(indices), gamma), indices
        # The environments write in turn, so an environment's next step is `num_envs` rows later.
        successor_counts = (write_count - 1 - indices) % capacity // num_envs
        offsets = (num_envs * np.arange(self.n_step)[:, None] % capacity).astype(np.int32)
        windows = indices + offsets
        windows = jnp.where(windows < capacity, windows, windows - capacity)  # faster than %
        rewards, dones = self._packing.read_rewards_and_dones(state.rows, windows)
        reward, last_offset, discount = compute_n_step_return(
            rewards, dones, successor_counts, gamma
        )
        first = self.read(state, indices)
        last_indices = (indices + num_envs * last_offset) % capacity
        last = self.read(state, last_indices)
        merged = last._replace(obs=first.obs, mask=first.mask, action=first.action, reward=reward)
        return merged, discount, last_indices


def make_batch(transitions: Transition, discounts: Array, weights: Array, indices: Array) -> Batch:
    """Return `transitions` as a `Batch`, with a discount of 0 after termination or a lost life.

    `discounts`, the importance `weights` and the row `indices` have shape (batch,).
    """
    return Batch(
        obs=transitions.obs,
        action=transitions.action,
        reward=transitions.reward,
        discount=jnp.where(transitions.has_zero_discount, 0, discounts),
        next_obs=transitions.next_obs,
        weight=weights,
        row_index=indices,
        mask=transitions.mask,
        next_mask=transitions.next_mask,
    )


def compute_n_step_return(
    rewards: Array, dones: Array, successor_counts: Array, gamma: Array
) -> tuple[Array, Array, Array]:
    """Sum up to n discounted rewards, with no off-policy correction (Hessel et al., 2018).

    Args:
        rewards: of shape (n, batch).
        dones: `Transition.ends_return`, of shape (n, batch). A sum stops where it is true.
        successor_counts: of shape (batch,): how many stored steps follow the first. A sum stops
            at the newest one.
        gamma: the discount factor.

    Returns:
        The sum, the offset of its last step, and the discount of the value that follows it.
    """
    n_step = len(rewards)
    offsets = jnp.arange(n_step, dtype=jnp.int32)[:, None]
    discounts = gamma ** jnp.arange(n_step + 1)
    last_offset = jnp.minimum(jnp.where(dones, offsets, n_step - 1).min(axis=0), successor_counts)
    total = jnp.where(offsets <= last_offset, discounts[:-1, None] * rewards, 0).sum(axis=0)
    return total, last_offset, discounts[last_offset + 1]
