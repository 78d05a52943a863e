"""The built-in environments, and the resolution of ids. This module does not import JAX."""

import functools
import importlib.util
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from purejaxdqn.envs.suite_registry import find_suite
from purejaxdqn.errors import InputError, require_package, suggest_name

# A value is a boolean, a number, a string or None, or a list, tuple or dict of such values.
EnvParams = Mapping[str, Any]

ATARI_FRAME_COUNT = 4  # the default number of frames in an observation
ATARI_RAM = "ram"  # the value of the parameter `obs_type` that replaces the frames by the RAM
DEFAULT_ENV = "CartPole-v1"
TIME_LIMIT = "max_steps_in_episode"  # the name of that parameter, in every environment
CUSTOM_PREFIX = "own:"  # begins the stored name of a component that was passed as an object
# Atari's current ids, and the legacy ids that other libraries use.
ATARI_ID = re.compile(r"(ale_py:)?(ale/.*|\w+(NoFrameskip|Deterministic)-v\d)|ale_py:.*", re.I)
MINIGRID_ID = re.compile(r"(MiniGrid|BabyAI)-.*", re.I)
IMPORT_PATH = re.compile(r"\w+(\.\w+)*:[\w./-]+")


class RegistryEntry(NamedTuple):
    """How to build a built-in environment, and its returns under the default parameters.

    Attributes:
        entry_point: the constructor, as "module:name".
        min_return: the minimum return of an episode.
        reward_range: the range of the return or, with `time_limit`, of the mean reward per step.
        time_limit: the default time limit, if `reward_range` is per step.
        is_estimated: whether `reward_range` is an estimate, and not a bound.
        max_abs_reward: the largest magnitude of a single reward.
        reward_params: the parameters on which `reward_range` depends.
        solved_at: a published threshold on the mean return.
        threshold_invariant_params: the space-separated parameters that keep `solved_at` valid.
        is_binary: whether every observation holds only 0 and 1.
        gymnasium_id: the id of the equivalent Gymnasium environment.
        constructor_types: the type of each constructor argument that `env_params` can set.
        locked_params: for each parameter that cannot be set, the reason.
        derive_params: from the parameters and the overrides applied to them, to the values of the
            dependent parameters. It raises `InputError` for an invalid combination.
    """

    entry_point: str
    min_return: float
    reward_range: tuple[float, float]
    time_limit: int | None = None
    is_estimated: bool = False
    max_abs_reward: float = 1
    reward_params: tuple[str, ...] = ()
    solved_at: float | None = None
    threshold_invariant_params: str = ""
    is_binary: bool = False
    gymnasium_id: str | None = None
    constructor_types: Mapping[str, type] = {}
    locked_params: Mapping[str, str] = {}
    derive_params: Callable[[Any, EnvParams], EnvParams] = lambda params, overrides: {}

    def get_horizon(self, params: EnvParams) -> float:
        """Return the factor from `reward_range` to the return, under the overrides `params`."""
        if self.time_limit is None:
            return 1
        # An invalid limit is reported when the environment is built.
        limit = params.get(TIME_LIMIT)
        return limit if isinstance(limit, int | float) and limit >= 1 else self.time_limit


class StoredEnvId(str):
    """An id that is not validated again, so that a stored run opens without the id's package."""


def _derive_cartpole_params(params: Any, overrides: EnvParams) -> EnvParams:
    return {
        "total_mass": params.masscart + params.masspole,
        "polemass_length": params.masspole * params.length,
    }


def _check_mountain_car_goal(params: Any, overrides: EnvParams) -> EnvParams:
    for goal, maximum in (("goal_position", "max_position"), ("goal_velocity", "max_speed")):
        if getattr(params, goal) > getattr(params, maximum):
            raise InputError(
                f"`env_params` {goal} {getattr(params, goal):g} exceeds {maximum} "
                f"{getattr(params, maximum):g}: the goal would be unreachable"
            )
    return {}


def _derive_chain_limit(
    length_param: str, extra_steps: int, params: Any, overrides: EnvParams
) -> EnvParams:
    """Extend the time limit to the chain's last step, which has the reward."""
    steps = getattr(params, length_param) + extra_steps
    if steps > params.max_steps_in_episode and TIME_LIMIT in overrides:
        raise InputError(f"`env_params` {TIME_LIMIT} must be at least the chain's {steps:,} steps")
    return {TIME_LIMIT: max(steps, params.max_steps_in_episode)}


def _lock_unused(*param_names: str) -> dict[str, str]:
    return dict.fromkeys(param_names, "this environment declares it, but it has no effect")


def _make_minatar_entry(
    game: str, reward_rate: float, unused: tuple[str, ...] = (), max_abs_reward: float = 1
) -> RegistryEntry:
    return RegistryEntry(
        f"purejaxdqn.envs.gymnax.minatar:{game}",
        min_return=0,
        reward_range=(0, reward_rate),
        time_limit=27_000,
        is_estimated=True,
        max_abs_reward=max_abs_reward,
        is_binary=True,
        gymnasium_id=f"MinAtar/{game}-v0",
        constructor_types={"use_minimal_action_set": bool},
        locked_params=_lock_unused(*unused),
    )


_CLASSIC = "gymnax.environments.classic_control."
_MISC = "gymnax.environments.misc."
_BSUITE = "gymnax.environments.bsuite."
_CORRECTED = "purejaxdqn.envs.gymnax.corrections:"

# fmt: off
_CARTPOLE = RegistryEntry(
    _CLASSIC + "cartpole:CartPole", min_return=0, reward_range=(0, 1), time_limit=500,
    gymnasium_id="CartPole-v1", solved_at=475,  # 95% of the time limit, for any physics
    threshold_invariant_params="gravity masscart masspole length force_mag",
    derive_params=_derive_cartpole_params,
    locked_params={
        "total_mass": "it is derived from masscart and masspole; set those",
        "polemass_length": "it is derived from masspole and length; set those",
    },
)
ENVIRONMENTS = {
    "CartPole-v1": _CARTPOLE,
    "CartPoleNoVel-v1": _CARTPOLE._replace(
        entry_point="purejaxdqn.envs.gymnax.cartpole:CartPoleNoVel", gymnasium_id=None,
    ),
    "Acrobot-v1": RegistryEntry(
        _CLASSIC + "acrobot:Acrobot", min_return=-500, reward_range=(-1, 0), time_limit=500,
        gymnasium_id="Acrobot-v1", solved_at=-100, locked_params=_lock_unused("link_length_2"),
    ),
    "MountainCar-v0": RegistryEntry(
        _CLASSIC + "mountain_car:MountainCar", min_return=-200, reward_range=(-1, 0),
        time_limit=200,
        gymnasium_id="MountainCar-v0", solved_at=-110, derive_params=_check_mountain_car_goal,
    ),
    "FrozenLake-misc": RegistryEntry(
        _CORRECTED + "make_frozen_lake", min_return=0, reward_range=(0, 1),
        gymnasium_id="FrozenLake-v1", solved_at=0.7,
        constructor_types={
            "map_name": str, "desc": str, "is_slippery": bool, "success_rate": float
        },
    ),
    "FourRooms-misc": RegistryEntry(
        _CORRECTED + "FourRooms", min_return=0, reward_range=(0, 1),
        constructor_types={"use_visual_obs": bool},
    ),
    "Snake-misc": RegistryEntry(  # an apple is about 7 steps away
        _MISC + "snake:Snake", min_return=-1, reward_range=(-0.01, 0.2), time_limit=1_000,
        is_estimated=True,
        reward_params=("reward_apple", "reward_death", "reward_step"), is_binary=True,
        constructor_types={"height": int, "width": int},
    ),
    "MetaMaze-misc": RegistryEntry(  # a goal is about 6 steps away
        _CORRECTED + "MetaMaze", min_return=0, reward_range=(0, 2), time_limit=200,
        is_estimated=True,
        max_abs_reward=10, reward_params=("reward", "punishment"),
        constructor_types={"maze_size": int},
    ),
    "BernoulliBandit-misc": RegistryEntry(
        _CORRECTED + "BernoulliBandit", min_return=0, reward_range=(0, 1), time_limit=100
    ),
    # Its returns are unbounded, so the minimum is about the lowest mean return of any policy.
    "GaussianBandit-misc": RegistryEntry(
        _CORRECTED + "GaussianBandit", min_return=-110, reward_range=(-0.2, 1.5),
        time_limit=100, is_estimated=True, max_abs_reward=3,
        reward_params=("mean_mu", "sigma_l", "sigma_p"),
    ),
    "Catch-bsuite": RegistryEntry(
        _BSUITE + "catch:Catch", min_return=-1, reward_range=(-1, 1), is_binary=True,
        constructor_types={"rows": int, "columns": int},
    ),
    "DeepSea-bsuite": RegistryEntry(
        _BSUITE + "deep_sea:DeepSea", min_return=-0.00875, reward_range=(-0.01, 1),
        is_binary=True,
        reward_params=("deterministic", "unscaled_move_cost"), constructor_types={"size": int},
    ),
    "DiscountingChain-bsuite": RegistryEntry(
        _CORRECTED + "DiscountingChain", min_return=1, reward_range=(0, 1.1),
        constructor_types={"mapping_seed": int},
    ),
    "MemoryChain-bsuite": RegistryEntry(
        _BSUITE + "memory_chain:MemoryChain", min_return=-1, reward_range=(-1, 1),
        constructor_types={"num_bits": int},
        derive_params=functools.partial(_derive_chain_limit, "memory_length", 1),
    ),
    "UmbrellaChain-bsuite": RegistryEntry(
        _BSUITE + "umbrella_chain:UmbrellaChain", min_return=-10, reward_range=(-10, 10),
        reward_params=("chain_length",), constructor_types={"n_distractor": int},
        derive_params=functools.partial(_derive_chain_limit, "chain_length", 0),
    ),
    "SimpleBandit-bsuite": RegistryEntry(
        _CORRECTED + "SimpleBandit", min_return=0, reward_range=(0, 1), is_binary=True,
        constructor_types={"num_actions": int},
        locked_params=_lock_unused("optimal_return", TIME_LIMIT),
    ),
    # Gold appears at most every 3 steps.
    "Asterix-MinAtar": _make_minatar_entry("Asterix", 0.3, unused=("shot_cool_down",)),
    "Breakout-MinAtar": _make_minatar_entry("Breakout", 0.2),
    "Freeway-MinAtar": _make_minatar_entry("Freeway", 0.05),  # a crossing takes 27 steps or more
    "Seaquest-MinAtar": _make_minatar_entry(  # a shot every 5 steps, as in Space Invaders
        "Seaquest", 0.3, unused=("ramp_interval", "enemy_move_interval"), max_abs_reward=10
    ),
    "SpaceInvaders-MinAtar": _make_minatar_entry("SpaceInvaders", 0.25),
}
# fmt: on

# For each other gymnax environment, the end of the message "NAME cannot be used: ...".
UNSUPPORTED_ENVS = dict.fromkeys(
    ("Pendulum-v1", "MountainCarContinuous-v0", "PointRobot-misc", "Reacher-misc", "Swimmer-misc"),
    "its actions are continuous, and DQN needs a discrete action space",
) | {
    "Pong-misc": "gymnax lets the ball leave through the top wall, where no paddle can reach it; "
    "use ALE/Pong-v5",
    "MNISTBandit-bsuite": "it must download its images",
}

# The integer parameters whose values may reach the thousands.
COUNT_PARAMS = {
    *(TIME_LIMIT, "num_actions", "num_bits", "n_distractor", "memory_length"),
    *("chain_length", "t_max", "time_limit", "max_oxygen", "ramp_interval", "init_spawn_speed"),
    *("init_move_interval", "enemy_move_interval", "enemy_shot_interval", "diver_spawn_speed"),
    *("diver_move_interval", "player_speed", "shot_cool_down"),
}


def is_custom(name: Any) -> bool:
    """Return whether `name` is the stored name of a component that was passed as an object."""
    return isinstance(name, str) and name.startswith(CUSTOM_PREFIX)


def get_default_frame_count(env_id: str, params: EnvParams) -> int:
    """Return the default of `frame_stack` for `env_id`, under the overrides `params`."""
    return ATARI_FRAME_COUNT if is_atari(env_id) and not is_atari_ram(env_id, params) else 1


def is_atari_ram(env_id: str, params: EnvParams) -> bool:
    """Return whether `env_id` is an Atari game whose `params` select RAM observations."""
    return is_atari(env_id) and params.get("obs_type") == ATARI_RAM


def is_atari(env_id: str) -> bool:
    """Return whether a resolved `env_id` is an Atari game."""
    return env_id.startswith("ALE/")


def is_import_path(name: Any) -> bool:
    """Return whether `name` has the form "module:Name".

    An import runs code, so such a name is imported only if the user passes it, and never because a
    run directory contains it.
    """
    return isinstance(name, str) and ":" in name and not is_custom(name)


def get_display_name(env_id: str) -> str:
    """Return `env_id` without its module or prefix, and without the digest of its parameters."""
    name = env_id.rpartition(":")[2] or env_id
    return name.partition("#")[0] if is_custom(env_id) else name


def resolve_env_id(env_id: Any) -> str:
    """Return the canonical spelling of `env_id`, which may be in any letter case.

    A built-in environment takes precedence over Gymnasium's registry. The name of a custom
    environment, an import path, and the name after a suite's prefix are returned unchanged.

    Raises:
        InputError: if `env_id` is not a string, is malformed, or names no supported environment.
    """
    if is_custom(env_id):
        return str(env_id)
    if not isinstance(env_id, str):
        raise InputError(
            f"`env` must be a name here, not {env_id!r}; pass a custom environment to run or "
            "make_train, as env="
        )
    gymnax_ids = {name.lower(): name for name in [*ENVIRONMENTS, *UNSUPPORTED_ENVS]}
    gymnax_id = gymnax_ids.get(env_id.lower())
    if isinstance(env_id, StoredEnvId):
        return StoredEnvId(gymnax_id or env_id)
    if gymnax_id in UNSUPPORTED_ENVS:
        raise InputError(f"`env` {gymnax_id} cannot be used: {UNSUPPORTED_ENVS[gymnax_id]}")
    if gymnax_id:
        return gymnax_id
    if suite := find_suite(env_id):
        # The name is checked when the environment is built: importing a suite starts JAX's backend.
        require_package(suite, f"`env` {env_id}")
        return StoredEnvId(f"{suite}/{env_id.partition('/')[2]}")
    if ATARI_ID.fullmatch(env_id):
        return _resolve_atari_id(env_id)
    if is_import_path(env_id):
        if not IMPORT_PATH.fullmatch(env_id) or ".py:" in env_id:
            raise InputError(
                f"`env` {env_id!r} must be written module:Name, as for an import: "
                "inventory:Shop for the class Shop in inventory.py"
            )
        return env_id
    return _resolve_gymnasium_id(env_id)


def make_unknown_env_error(env_id: str) -> InputError:
    """Return the error for an unknown `env_id`, with a similar id if there is one."""
    known_ids = [*_get_gymnasium_registry(), *ENVIRONMENTS, *UNSUPPORTED_ENVS]
    # The version suffix is often omitted or outdated.
    ids_by_stem = {known_id.lower().partition("-")[0]: known_id for known_id in known_ids}
    closest_id = ids_by_stem.get(env_id.lower().partition("-")[0], env_id)
    hint = suggest_name(closest_id, known_ids) or (
        f"; choose from {', '.join(ENVIRONMENTS)}, or pass an id in Gymnasium's registry. "
        f"If a module registers it, write module:{env_id}"
    )
    return InputError(f"`env` {str(env_id)!r} is unknown{hint}")


def get_registered_threshold(env_id: str, params: EnvParams) -> dict[str, float]:
    """Return {"solved_at": the `reward_threshold` that Gymnasium registers for `env_id`}.

    The result is empty if there is no such threshold, or if `params` overrides a parameter.
    """
    if params or env_id in ENVIRONMENTS or ":" in env_id:
        return {}
    threshold = getattr(_get_gymnasium_registry().get(env_id), "reward_threshold", None)
    return {} if threshold is None else {"solved_at": threshold}


def find_entry_with_known_rewards(env_id: str, params: EnvParams) -> RegistryEntry | None:
    """Return the entry of `env_id`, or None if it has none or `params` changes its rewards."""
    entry = ENVIRONMENTS.get(env_id)
    if entry is None or params.keys() & entry.reward_params:
        return None
    return entry


def get_value_range(env_id: str, params: EnvParams, gamma: float) -> dict[str, float]:
    """Return C51's default "v_min" and "v_max": the range of the return discounted by `gamma`.

    The result is empty if the rewards of `env_id` under the overrides `params` are unknown.
    """
    if is_atari(env_id):
        return {"v_min": -10, "v_max": 10}  # Bellemare et al., 2017, for clipped rewards
    entry = find_entry_with_known_rewards(env_id, params)
    if entry is None:
        return {}
    low, high = entry.reward_range
    if entry.time_limit:
        horizon = 1 / (1 - gamma) if gamma < 1 else entry.get_horizon(params)
        # However short the horizon is, the range must include a single reward.
        if low != 0:
            low = min(round(low * horizon, 3), -entry.max_abs_reward)
        if high != 0:
            high = max(round(high * horizon, 3), entry.max_abs_reward)
    return {"v_min": low, "v_max": high}


def _resolve_gymnasium_id(env_id: str) -> str:
    registry = _get_gymnasium_registry()
    if MINIGRID_ID.fullmatch(env_id) and env_id not in registry:
        require_package("minigrid", f"`env` {env_id}")
        importlib.import_module("minigrid")  # the import registers the ids
    registered_ids = {name.lower(): name for name in registry}
    registered_id = env_id if env_id in registry else registered_ids.get(env_id.lower())
    # A legacy Atari id, such as Pong-v4, is registered only after ale_py has been imported.
    may_be_atari = registered_id is None or str(registry[registered_id].entry_point).startswith(
        "ale_py."
    )
    if may_be_atari and importlib.util.find_spec("ale_py"):
        _reject_legacy_atari_id(env_id)
    if registered_id is None:
        raise make_unknown_env_error(env_id)
    return StoredEnvId(registered_id)


def _resolve_atari_id(env_id: str) -> str:
    require_package("ale_py", f"`env` {env_id}")
    atari_ids = _load_atari_ids()
    if atari_id := atari_ids.get(env_id.lower().removeprefix("ale_py:")):
        return StoredEnvId(atari_id)
    _reject_legacy_atari_id(env_id)
    games = ", ".join(name.removeprefix("ALE/").removesuffix("-v5") for name in atari_ids.values())
    hint = suggest_name(_to_current_atari_id(env_id), atari_ids.values())
    raise InputError(f"`env` {env_id!r} is unknown{hint or f'; the games are {games}'}")


def _reject_legacy_atari_id(env_id: str) -> None:
    if current_id := _load_atari_ids().get(_to_current_atari_id(env_id).lower()):
        raise InputError(f"`env` {env_id!r} is not supported; did you mean {current_id}?")


def _to_current_atari_id(env_id: str) -> str:
    game = re.sub(r"^(ale_py:)?(ale/)?|(NoFrameskip|Deterministic)?-.*", "", env_id, flags=re.I)
    return f"ALE/{game}-v5"


def _load_atari_ids() -> dict[str, str]:
    """Return the current Atari ids, by their lowercase spelling."""
    importlib.import_module("ale_py")  # the import registers the games
    return {name.lower(): name for name in _get_gymnasium_registry() if is_atari(name)}


def _get_gymnasium_registry() -> Mapping[str, Any]:
    import gymnasium  # deferred, because resolving a built-in id does not need it

    return gymnasium.registry
