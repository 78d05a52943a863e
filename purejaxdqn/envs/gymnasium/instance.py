"""One Gymnasium environment object, with the seed and the actions that reproduce its state."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from purejaxdqn.envs.actions import MASK_KEY, ActionSpace
from purejaxdqn.envs.generators import reseed_generator
from purejaxdqn.envs.gymnasium.attributes import find_generators
from purejaxdqn.envs.gymnasium.loader import list_layers
from purejaxdqn.envs.gymnasium.values import check_reward, write_leaf
from purejaxdqn.envs.info import stack_info_values
from purejaxdqn.envs.observations import ObservationSpace, get_leaf
from purejaxdqn.errors import InputError

MaskSource = Literal["method", "info", "observation"]


class InstanceConfig(NamedTuple):
    """The settings that all instances of an environment share.

    Attributes:
        observations: the declared observation space.
        actions: the declared action space.
        time_limit: the number of steps after which an episode is truncated.
        mask_source: where the environment returns its action masks, if it has any.
        min_steps_per_seed: a training reset is unseeded until this many steps have followed the
            last seeded one. It is for environments in which seeding is slow.
        start_count: an evaluation episode starts after `seed % start_count` unseeded resets.
        shared_generators: None if the seed of `reset` determines an episode. Otherwise the random
            generators that all instances share, by `id`. An instance reseeds its others once.
        info_names: the keys to read from the last `info` of each episode.
        warns_at_limit: whether to warn when `time_limit` is reached, as the user did not choose it.
    """

    observations: ObservationSpace
    actions: ActionSpace
    time_limit: int
    mask_source: MaskSource | None = None
    min_steps_per_seed: int = 0
    start_count: int = 1
    shared_generators: dict[int, Any] | None = None
    info_names: tuple[str, ...] = ()
    warns_at_limit: bool = False


def detect_mask_source(env: Any, obs: Any, info: Any) -> MaskSource | None:
    """Return where `env` provides its action masks, from the `obs` and `info` of a reset."""
    has_attribute = getattr(env, "has_wrapper_attr", lambda name: hasattr(env, name))
    if has_attribute("action_masks"):
        return "method"
    if MASK_KEY in info:
        return "info"
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        return "observation"
    return None


class Instance:
    """An environment object, and the state of its current episode.

    Attributes:
        env: the Gymnasium environment.
        config: the shared settings.
        is_training: whether it is used for training, and not for evaluation.
        seed: of the last seeded reset.
        action_history: the action indices since that reset, which may span several episodes.
        episode_length: the number of steps in the current episode.
        obs: the last observation, as the environment returned it.
        info: that of the last step.
        mask: the legal actions as bool[num_actions], or None if the environment has no masks.
    """

    def __init__(self, env: Any, config: InstanceConfig, is_training: bool = False) -> None:
        self.env, self.config, self.is_training = env, config, is_training
        self.seed = 0
        self.action_history: list[int] = []
        self.episode_length = 0
        self.obs: Any = None
        self.info: Any = {}
        self.mask: Any = None
        self._leaves = tuple(enumerate(config.observations.by_path.items()))
        self._has_reseeded_generators = False
        if config.mask_source == "method":
            self._get_attribute = getattr(env, "get_wrapper_attr", lambda name: getattr(env, name))

    @property
    def needs_seed(self) -> bool:
        """Whether the next training reset should be seeded."""
        return len(self.action_history) >= self.config.min_steps_per_seed

    def reset(self, seed: int | None) -> None:
        """Start an episode. A `seed` other than None also starts a new `action_history`.

        Raises:
            InputError: if the action mask is invalid, or no action is legal.
        """
        if seed is not None:
            self.seed, self.action_history = seed, []
        self.episode_length = 0
        self.obs, info = self.env.reset(seed=seed)
        if seed is not None:
            if self._reseed_generators(seed):
                self.obs, info = self.env.reset(seed=seed)
            for _ in range(0 if self.is_training else seed % self.config.start_count):
                self.obs, info = self.env.reset(seed=None)
        if not self._update_mask(info, terminated=False):
            raise InputError("invalid env: an episode began with no legal action")

    def step(self, action: int) -> tuple[float, bool, bool]:
        """Take the action with the index `action`, and return (reward, terminated, truncated).

        Raises:
            InputError: if the action mask is invalid.
            InvalidValueError: if the reward is not finite.
        """
        config = self.config
        self.action_history.append(action)
        self.episode_length += 1
        result = self.env.step(config.actions.to_env_action(action))
        self.obs, reward, terminated, truncated, self.info = result
        has_legal_action = self._update_mask(self.info, terminated)
        truncated = truncated or self.episode_length >= config.time_limit
        return check_reward(reward), terminated or not has_legal_action, truncated

    def write_observation(self, buffers: list[np.ndarray], index: Any) -> None:
        """Write each array of `get_arrays` to its buffer in `buffers`, at `index`.

        Raises:
            InvalidValueError: if a leaf of the observation is invalid; see `write_leaf`.
        """
        for leaf_index, (path, leaf_spec) in self._leaves:
            value = get_leaf(self.obs, path) if path else self.obs
            write_leaf(buffers[leaf_index], index, value, path, leaf_spec)
        if self.mask is not None:
            buffers[-1][index] = self.mask

    def get_arrays(self) -> list[Any]:
        """Return the observation's leaves, and then any mask. The next step may modify them."""
        leaves = [get_leaf(self.obs, path) for path in self.config.observations.by_path]
        return leaves if self.mask is None else [*leaves, self.mask]

    def get_info_values(self) -> np.ndarray:
        """Return the values of `config.info_names` in `info`; see `stack_info_values`."""
        return np.asarray(stack_info_values(self.info, self.config.info_names, np))

    def get_raw_mask(self, info: Any) -> Any:
        """Return the mask in the environment's format, or None. `info` is the latest result's."""
        if self.config.mask_source == "method":
            masks = self._get_attribute("action_masks")
            return masks() if callable(masks) else masks
        container = info if self.config.mask_source == "info" else self.obs
        return container.get(MASK_KEY)

    def replay(self, seed: int, actions: list[int]) -> float | None:
        """Reset with `seed`, and take the action indices `actions`.

        Returns:
            The total reward of the current episode. None if the replay diverges from the recording:
            an action is illegal, or an episode ends where the next would have had a new seed.
        """
        self.reset(seed)
        total_reward = np.float32(0)
        for action in actions:
            if self.mask is not None and not self.mask[action]:
                return None
            reward, terminated, truncated = self.step(action)
            total_reward += np.float32(reward)
            if terminated or truncated:
                if self.needs_seed:
                    return None
                self.reset(None)
                total_reward = np.float32(0)
        return float(total_reward)

    def close(self) -> None:
        """Close the environment. Exceptions are ignored, since it may have failed already."""
        with contextlib.suppress(Exception):
            self.env.close()

    def _reseed_generators(self, seed: int) -> bool:
        """Reseed, once, so that generators seeded in `__init__` differ between instances and seeds.

        Returns:
            Whether any was reseeded, and the current episode is therefore outdated.
        """
        if self.config.shared_generators is None or self._has_reseeded_generators:
            return False
        self._has_reseeded_generators = True
        excluded_ids = set(self.config.shared_generators)
        unwrapped = list_layers(self.env)[-1]
        if getattr(unwrapped, "np_random_seed", None) == seed:  # `reset` has just seeded it
            excluded_ids.add(id(unwrapped.np_random))
        generators = [x for x in find_generators(self.env).values() if id(x) not in excluded_ids]
        for index, generator in enumerate(generators):
            reseed_generator(generator, np.random.SeedSequence(seed, spawn_key=[index]))
        return bool(generators)

    def _update_mask(self, info: Any, terminated: bool) -> bool:
        """Set `mask` after a reset or a step, and return whether any action is legal."""
        if self.config.mask_source is None:
            if MASK_KEY in info:
                raise InputError(
                    f'invalid env: step returned info["{MASK_KEY}"], so reset must return it too'
                )
            return True
        if terminated:  # a terminal state needs no mask
            self.mask = np.zeros(self.config.actions.size, bool)
        elif (raw_mask := self.get_raw_mask(info)) is None:
            raise InputError(
                f"invalid env: it returned an {MASK_KEY} at first, so it must return one in every "
                "non-terminal state"
            )
        else:
            self.mask = self.config.actions.to_boolean_mask(raw_mask)
        return bool(self.mask.any())
