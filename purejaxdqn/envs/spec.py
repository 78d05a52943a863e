"""`EnvSpec`: everything about an environment that is known before it runs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.episodes import Transition
from purejaxdqn.envs.observations import ObservationSpace

MAX_SHORT_STEP_EQUATIONS = 90  # CartPole has 81, Catch 94 and Acrobot 377


class StepTrace(NamedTuple):
    """The result of tracing `Env.step`."""

    transition_shapes: Transition
    equation_count: int  # of the jaxpr, including nested jaxprs


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EnvSpec:
    """The static description of an environment.

    Attributes:
        observations: the structure and encoding of the observations.
        actions: the mapping between action indices and the environment's actions.
        time_limit: the maximum number of steps in an episode.
        trace_step: traces `Env.step`. It is called once, by the first property that needs it.
        runs_past_limit: whether an episode can continue after its truncation.
        checks_space: whether the caller must check that categorical observations are inside
            their declared space, with `update_out_of_space`.
        has_unchecked_values: whether a step can return a non-finite value without raising.
        merges_frames: whether a 4-D stack of frames, if there is one, is encoded as one image.
        stacks_frames: whether an observation is the latest frames of the episode, with zeros
            before the first. The replay buffer then stores each frame once.
        is_on_host: whether the state is in Python objects, to which `Episode` only refers.
        steps_in_python: whether a step holds the GIL, so that using more cores needs processes.
        steps_ahead: whether `Lifecycle.begin_step` starts a step asynchronously.
        step_seconds: the approximate duration of a step on the host.
        max_parallel_episodes: the maximum number of evaluation episodes that may run at one time.
        info_names: the keys of the library's `info` whose values are in `Transition.info`.
    """

    observations: ObservationSpace
    actions: ActionSpace
    time_limit: int
    trace_step: Callable[[], StepTrace] = dataclasses.field(repr=False)
    runs_past_limit: bool = True
    checks_space: bool = False
    has_unchecked_values: bool = False
    merges_frames: bool = True
    stacks_frames: bool = False
    is_on_host: bool = False
    steps_in_python: bool = False
    steps_ahead: bool = False
    step_seconds: float = 0.0
    max_parallel_episodes: float = math.inf
    info_names: tuple[str, ...] = ()

    @property
    def num_actions(self) -> int:
        """The number of action indices."""
        return self.actions.size

    @property
    def transition_shapes(self) -> Transition:
        """The shapes and dtypes of one transition."""
        return self.step_trace.transition_shapes

    @property
    def has_masks(self) -> bool:
        """Whether an action can be illegal."""
        return self.transition_shapes.mask is not None

    @property
    def has_images(self) -> bool:
        """Whether any network input has the shape (batch, height, width, channels)."""
        return any(batch.ndim == 4 for batch in jax.tree.leaves(self.get_input_shapes(1)))

    @property
    def has_short_step(self) -> bool:
        """Whether a step has few enough operations to unroll a loop of steps."""
        if self.is_on_host:
            return False
        return self.step_trace.equation_count <= MAX_SHORT_STEP_EQUATIONS

    def get_input_shapes(self, batch_size: int) -> Any:
        """Return the shapes and dtypes of the network's inputs for `batch_size` observations."""
        obs = self.transition_shapes.obs
        batch = jax.tree.map(lambda leaf: leaf.update(shape=(batch_size, *leaf.shape)), obs)
        return jax.eval_shape(self.observations.to_inputs, batch)

    def update_out_of_space(
        self, out_of_space: Array | None, transition: Transition
    ) -> Array | None:
        """Return `out_of_space`, set if `transition` has a category outside the declared space.

        A terminal observation is ignored, because no value is estimated for it. The result is None
        if `out_of_space` is None, as it should be without `checks_space`.
        """
        if out_of_space is None:
            return None
        is_obs_outside = self.observations.is_outside(transition.obs)
        is_next_obs_outside = self.observations.is_outside(transition.next_obs)
        return out_of_space | is_obs_outside | (is_next_obs_outside & ~transition.terminated)

    @functools.cached_property
    def step_trace(self) -> StepTrace:
        """The result of `trace_step`."""
        return self.trace_step()
