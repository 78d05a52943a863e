"""Proportional prioritised replay (Schaul et al., 2016)."""

from typing import Any, NamedTuple, override

import jax.numpy as jnp
from jax import Array

from purejaxdqn.config.hyper import Hyper
from purejaxdqn.envs.base import Transition
from purejaxdqn.replay.sum_tree import SumTree, find_leaves, make_tree, sample_uniforms, set_leaves
from purejaxdqn.replay.uniform import DROPPED_INDEX, Batch, ReplayState, SampleInputs, UniformReplay

PRIORITY_EPSILON = 1e-6  # added to each error, so that every transition can be sampled


class Priorities(NamedTuple):
    """The value of `ReplayState.priorities`."""

    tree: SumTree  # of (error + PRIORITY_EPSILON) ** priority_alpha
    max_priority: Array  # the maximum so far, which a new transition gets


class PrioritizedReplay(UniformReplay):
    """Samples a transition in proportion to a power of its latest error."""

    @override
    def init(self) -> ReplayState:
        priorities = Priorities(make_tree(self.capacity), jnp.float32(1))
        return super().init()._replace(priorities=priorities)

    @override
    def add(self, state: ReplayState, transitions: Transition, indices: Any) -> ReplayState:
        tree, max_priority = state.priorities
        priorities = Priorities(set_leaves(tree, indices, max_priority), max_priority)
        return super().add(state, transitions, indices)._replace(priorities=priorities)

    @override
    def precompute_sample(
        self, key: Array, write_count: Array, hyper: Hyper, step: Array
    ) -> SampleInputs:
        uniforms = sample_uniforms(key, self.capacity, self.batch_size)
        return SampleInputs(uniforms, write_count, hyper.compute_importance_exponent(step))

    @override
    def update_priorities(
        self, state: ReplayState, batch: Batch, errors: Array, hyper: Hyper, is_active: Array
    ) -> ReplayState:
        tree, max_priority = state.priorities
        values = (errors + PRIORITY_EPSILON) ** hyper.priority_alpha
        tree = set_leaves(tree, jnp.where(is_active, batch.row_index, DROPPED_INDEX), values)
        max_priority = jnp.where(is_active, jnp.maximum(max_priority, values.max()), max_priority)
        return state._replace(priorities=Priorities(tree, max_priority))

    @override
    def select_rows(self, state: ReplayState, inputs: SampleInputs) -> tuple[Array, Array]:
        indices, values = find_leaves(state.priorities.tree, inputs.random)
        # (N * probability) ** -beta, divided by the batch's maximum: N and the total cancel.
        return indices, (values.min() / values) ** inputs.importance_exponent
