"""Stacks of an episode's latest observations. Before the first, a stack repeats that one.

The agent keeps the stack, so the environment and its checkpoints are unchanged.
"""

import dataclasses
from typing import override

import jax
import jax.numpy as jnp
from jax import Array

from purejaxdqn.envs.base import Transition
from purejaxdqn.envs.observations import Observation, ObservationSpace
from purejaxdqn.envs.spec import EnvSpec, StepTrace


class StackedSpace(ObservationSpace):
    """A space whose stored leaves have a leading axis of frames, from the oldest to the newest.

    `leaf_specs` still describes one frame.
    """

    @override
    def to_inputs(self, batch: Observation) -> Observation:
        """Encode each frame, and concatenate the results along each leaf's last axis."""

        def merge_frames(x: Array) -> Array:
            return x if x.ndim == 2 else jax.lax.collapse(jnp.moveaxis(x, 1, -2), -2)

        return jax.tree.map(merge_frames, jax.vmap(super().to_inputs, 1, 1)(batch))


def stack_spec(spec: EnvSpec, frame_count: int) -> EnvSpec:
    """Return `spec` as an agent sees it if it stacks `frame_count` observations."""

    def trace_step() -> StepTrace:
        shapes = spec.transition_shapes
        stack = jax.tree.map(lambda x: x.update(shape=(frame_count, *x.shape)), shapes.obs)
        return spec.step_trace._replace(
            transition_shapes=shapes._replace(obs=stack, next_obs=stack)
        )

    if frame_count == 1:
        return spec
    observations = StackedSpace(spec.observations.leaf_specs)
    return dataclasses.replace(spec, observations=observations, trace_step=trace_step)


def push_frame(stack: Observation, obs: Observation, is_first: Array | bool = False) -> Observation:
    """Return one `stack` with `obs` as its newest frame, or as every frame if `is_first`."""

    def push_leaf(frames: Array, frame: Array) -> Array:
        return jnp.where(is_first, frame, jnp.concatenate([frames[1:], frame[None]]))

    return jax.tree.map(push_leaf, stack, obs)


def stack_transition(stack: Observation, transition: Transition) -> Transition:
    """Return `transition` with stacks, given the `stack` that ends in its `obs`, or None."""
    if stack is None:
        return transition
    return transition._replace(obs=stack, next_obs=push_frame(stack, transition.next_obs))
