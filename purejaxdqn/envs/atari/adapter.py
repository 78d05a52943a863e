"""The adapter for Atari games: clipped rewards for learning, and asynchronous steps."""

import contextlib
import dataclasses
import functools
from typing import cast, override

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from purejaxdqn.envs.actions import ActionSpace
from purejaxdqn.envs.adapter import RawStep
from purejaxdqn.envs.atari.emulator import FRAMES_PER_SECOND, Emulator
from purejaxdqn.envs.base import EnvSpec, Episode, Lifecycle, Transition
from purejaxdqn.envs.gymnasium.adapter import GymnasiumEnv
from purejaxdqn.envs.gymnasium.callback import Rows, call_host
from purejaxdqn.envs.gymnasium.instance import Instance, InstanceConfig
from purejaxdqn.envs.gymnasium.lifecycle import MAX_PARALLEL_EPISODES, EnvTraits, HostLifecycle
from purejaxdqn.envs.gymnasium.loader import InstanceFactory
from purejaxdqn.envs.gymnasium.pool import NO_ACTION, InstancePool
from purejaxdqn.envs.observations import LeafSpec, ObservationSpace
from purejaxdqn.envs.registry import ATARI_FRAME_COUNT, EnvParams, is_atari_ram, resolve_env_id
from purejaxdqn.envs.spaces import convert_observation_space

DEFAULT_FRAME_LIMIT = 30 * 60 * FRAMES_PER_SECOND  # 30 minutes, or 27,000 steps of 4 frames
MIN_STEPS_PER_SEED = 5_000  # seeding reloads the game, which takes as long as 400 steps
# In some games, an episode's start depends on the number of resets since the game was loaded.
START_COUNT = 16
STEP_SECONDS = 3e-4


class EmulatorPool(InstancePool):
    """A pool of `Emulator` instances, which step concurrently if they have threads."""

    def begin_step(self, outputs: list[np.ndarray], rows: Rows) -> None:
        """Start a step for each (handle, action) in `rows`, and write the handles to `outputs`."""
        self._send_actions(rows)
        outputs[0][:] = [row[0] for row in rows]

    @override
    def step(self, outputs: list[np.ndarray], rows: Rows) -> None:
        self._send_actions(rows)  # start every step before waiting for the first
        super().step(outputs, rows)

    def step_with_life_loss(self, outputs: list[np.ndarray], rows: Rows) -> None:
        """Call `step`, and write whether each row lost a life to one more buffer of `outputs`."""
        *step_outputs, life_lost = outputs
        self._clone_shared_instances(rows)
        # An evaluation instance is no longer live after its last step.
        emulators = [None if row[1] == NO_ACTION else self.live[row[0]].env for row in rows]
        self.step(step_outputs, rows)
        life_lost[:] = [emulator is not None and emulator.has_lost_life for emulator in emulators]

    def _send_actions(self, rows: Rows) -> None:
        self._clone_shared_instances(rows)
        for handle, action, *_ in rows:
            if action != NO_ACTION:
                self.live[handle].env.begin_step(action)


@dataclasses.dataclass(frozen=True, eq=False)
class AtariEnv(GymnasiumEnv):
    """An Atari game. A transition's reward is clipped, but `Episode.total_reward` is not.

    Attributes:
        action_names: the name of each action index.
        is_asynchronous: as in `Emulator`.
        stacks_frames: false if the observation is the RAM, which the agent stacks.
        reports_life_loss: whether a transition has `life_lost`. An episode is always a whole game.
    """

    action_names: tuple[str, ...] = ()
    is_asynchronous: bool = True
    stacks_frames: bool = True
    reports_life_loss: bool = False

    @override
    def make_spec(self) -> EnvSpec:
        return dataclasses.replace(
            super().make_spec(),
            steps_in_python=not self.is_asynchronous,
            steps_ahead=self.is_asynchronous,
            stacks_frames=self.stacks_frames,
        )

    @override
    def make_lifecycle(self) -> Lifecycle:
        pool = EmulatorPool(self.factory, self.config._replace(info_names=self.info_names))
        lifecycle = _AtariLifecycle(pool, self._layout, self.traits)
        lifecycle.source = None  # another process builds the game from its id
        return lifecycle

    @override
    def step(
        self, key: Array, episode: Episode, action: Array, is_active: Array | bool = True
    ) -> tuple[Episode, Transition]:
        episode, transition = super().step(key, episode, action, is_active)
        return episode, transition._replace(reward=jnp.clip(transition.reward, -1, 1))

    @override
    def _call_step(self, *row: Array) -> RawStep:
        if not self.reports_life_loss:
            return super()._call_step(*row)
        shapes = [*self._layout.step_shapes, ShapeDtypeStruct((), jnp.bool_)]
        step = cast(EmulatorPool, self.pool).step_with_life_loss
        *outputs, life_lost = call_host(step, shapes, *row)
        return self._unpack_step(outputs)._replace(life_lost=life_lost)


class _AtariLifecycle(HostLifecycle):
    pool: EmulatorPool

    @override
    def check_for_training(self) -> None:
        # The emulator is known to pass the other checks, and every `info` has the same keys.
        if self.pool.config.info_names:
            with contextlib.closing(self.pool.factory.make_instance()) as emulator:
                instance = Instance(emulator, self.pool.config)
                instance.reset(0)
                instance.step(0)
                instance.get_info_values()

    @override
    def enable_concurrency(self, num_envs: int) -> None:
        pass  # an emulator either has a thread already, or holds the GIL

    @override
    def begin_step(self, episode: Episode, action: Array, is_active: Array) -> Episode:
        action = jnp.where(is_active, action, NO_ACTION)
        shapes = [ShapeDtypeStruct((), jnp.int32)]
        (handle,) = call_host(self.pool.begin_step, shapes, episode.env_state.handle, action)
        return episode._replace(env_state=episode.env_state._replace(handle=handle))


def make_atari_env(
    env_id: str, params: EnvParams, frame_count: int = ATARI_FRAME_COUNT
) -> AtariEnv:
    """Build an Atari game.

    Args:
        env_id: such as "ALE/Pong-v5".
        params: the keyword arguments for `Emulator`, and optionally the time limit.
        frame_count: the number of frames in an observation.

    Raises:
        InputError: if ale_py is not installed, or `env_id` or `params` is invalid.
    """
    # A `StoredEnvId` has not been validated, so resolve it again as a plain string.
    env_id = str(resolve_env_id(str(env_id)))
    factory = InstanceFactory(functools.partial(Emulator, env_id, frame_count), params)
    uses_ram = is_atari_ram(env_id, params)
    with contextlib.closing(factory.make_instance()) as example:
        space = example.observation_space
        observations = convert_observation_space(space)
        if uses_ram:  # stored as bytes and scaled to [0, 1], as pixels are
            observations = ObservationSpace(LeafSpec(space.shape, space.dtype, np.uint8))
        config = InstanceConfig(
            observations=observations,
            actions=ActionSpace.from_space(example.action_space),
            time_limit=factory.time_limit or DEFAULT_FRAME_LIMIT // example.frameskip,
            min_steps_per_seed=MIN_STEPS_PER_SEED,
            start_count=START_COUNT,
        )
    traits = EnvTraits(STEP_SECONDS, MAX_PARALLEL_EPISODES)
    return AtariEnv(
        factory,
        config,
        traits,
        tuple(example.action_names),
        example.is_asynchronous,
        stacks_frames=not uses_ram,
    )
