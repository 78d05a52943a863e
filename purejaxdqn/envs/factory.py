"""Select and build the adapter for an environment's id or object."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from purejaxdqn.envs.adapter import Adapter
from purejaxdqn.envs.atari.adapter import AtariEnv, make_atari_env
from purejaxdqn.envs.base import Env
from purejaxdqn.envs.gymnasium.factory import make_gymnasium_env
from purejaxdqn.envs.gymnasium.loader import import_env, is_gymnasium_source
from purejaxdqn.envs.gymnax.adapter import make_builtin_env
from purejaxdqn.envs.gymnax.factory import is_gymnax_source, make_custom_env
from purejaxdqn.envs.registry import ATARI_FRAME_COUNT, ENVIRONMENTS, EnvParams, is_atari
from purejaxdqn.envs.suite_registry import find_suite
from purejaxdqn.envs.suites.factory import make_suite_env
from purejaxdqn.errors import InputError


class AdapterEntry(NamedTuple):
    """One library's entry in `ADAPTERS`. Both functions receive an id or an object."""

    matches: Callable[[Any], bool]
    make: Callable[[Any, EnvParams], Adapter]


def _is_builtin_id(source: Any) -> bool:
    return isinstance(source, str) and source in ENVIRONMENTS


def _is_atari_id(source: Any) -> bool:
    return isinstance(source, str) and is_atari(source)


def _is_suite_source(source: Any) -> bool:
    return find_suite(source) is not None


# The first entry that matches is used. To support another library, subclass `Adapter` and add an
# entry. `Config` accepts the library's ids only if `registry.resolve_env_id` does.
ADAPTERS = (
    AdapterEntry(_is_builtin_id, make_builtin_env),
    AdapterEntry(_is_atari_id, make_atari_env),
    AdapterEntry(_is_suite_source, make_suite_env),
    AdapterEntry(is_gymnasium_source, make_gymnasium_env),
    AdapterEntry(is_gymnax_source, make_custom_env),
)


def make_env(
    source: Any,
    params: EnvParams,
    merges_frames: bool = True,
    info_names: tuple[str, ...] = (),
    dropped_keys: tuple[str, ...] = (),
    atari_frame_count: int = ATARI_FRAME_COUNT,
    reports_life_loss: bool = False,
) -> Env:
    """Build an environment.

    Args:
        source: an id or an object that an entry of `ADAPTERS` matches. Any other string is a
            Gymnasium id or "module:Name", so the compiled CartPole-v1 precedes Gymnasium's.
        params: the overrides of the environment's parameters.
        merges_frames: whether to encode a 4-D stack of frames as one image.
        info_names: the keys of the environment's `info` to return in `Transition.info`.
        dropped_keys: the top-level keys to remove from a Gymnasium environment's dict observations.
        atari_frame_count: the number of frames that an Atari game stacks.
        reports_life_loss: whether an Atari game's transitions have `life_lost`.

    Raises:
        InputError: if `source`, `params` or `dropped_keys` is invalid.
        EnvError: if a Gymnasium environment raises during its first steps.
    """
    adapter = _make_adapter(source, params, dropped_keys, atari_frame_count)
    if reports_life_loss and isinstance(adapter, AtariEnv):
        adapter = dataclasses.replace(adapter, reports_life_loss=True)
    if info_names:
        adapter = dataclasses.replace(adapter, info_names=info_names)
    if not merges_frames and adapter.spec.observations.has_frame_stacks:
        return dataclasses.replace(adapter, merges_frames=False)
    return adapter


def _make_adapter(
    source: Any, params: EnvParams, dropped_keys: tuple[str, ...], atari_frame_count: int
) -> Adapter:
    if isinstance(source, str) and not any(entry.matches(source) for entry in ADAPTERS):
        source = import_env(source)
    for entry in ADAPTERS:
        if not entry.matches(source):
            continue
        if entry.make is make_atari_env and not dropped_keys:
            return make_atari_env(source, params, atari_frame_count)
        if not dropped_keys:
            return entry.make(source, params)
        if entry.make is not make_gymnasium_env:
            raise InputError(
                f"`drop_obs` {dropped_keys[0]} applies only to a Gymnasium environment with a Dict "
                "observation_space; remove it"
            )
        return make_gymnasium_env(source, params, dropped_keys=dropped_keys)
    raise InputError(
        f"invalid env: {type(source).__name__} has no default_params: is it from gymnax? Pass a "
        "gymnax, Pgx, Jumanji, Craftax, Navix or XLand-MiniGrid environment, or a class or "
        "function that returns a Gymnasium environment"
    )
