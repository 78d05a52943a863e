"""Import a Gymnasium environment, and construct its instances. This module does not import JAX."""

import copy
import dataclasses
import importlib
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec

from purejaxdqn.envs.gymnasium.errors import wrap_env_errors
from purejaxdqn.envs.registry import TIME_LIMIT, EnvParams, resolve_env_id
from purejaxdqn.errors import MAX_COUNT, InputError, suggest_name
from purejaxdqn.signatures import get_parameters

RENDER_MODE = "rgb_array"


def import_env(env_id: str) -> Any:
    """Return the Gymnasium spec or the object that `env_id` names.

    Args:
        env_id: a registered id, or "module:Name". The module is imported, and must register or
            define the name. A gymnax class is instantiated.

    Raises:
        InputError: if the module or the name does not exist.
        EnvError: if the import raises.
    """
    module_name, _, name = env_id.rpartition(":")
    if not module_name:
        if name not in gymnasium.registry:
            # A stored id has not been validated. That may import the suite that registers it.
            name = str(resolve_env_id(str(name)))
        return gymnasium.spec(name)
    with wrap_env_errors(f"while importing {module_name}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # the module exists, but one that it imports does not
            raise InputError(f"`env` {env_id}: there is no module {module_name}") from None
    if name in gymnasium.registry:
        return gymnasium.spec(name)
    if not hasattr(module, name):
        hint = suggest_name(name, [*gymnasium.registry, *vars(module)])
        raise InputError(
            f"`env` {env_id}: {module_name} neither registers nor defines {name}{hint}"
        )
    source = getattr(module, name)
    is_gymnax_class = isinstance(source, type) and hasattr(source, "default_params")
    return source() if is_gymnax_class else source


def is_gymnasium_source(source: Any) -> bool:
    """Return whether `source` is a Gymnasium spec, or a callable that is not from gymnax.

    Raises:
        InputError: if `source` is a Gymnasium instance, or a vector environment or its class.
    """
    if _is_vector_env(source):
        raise _make_vector_env_error(source)
    if isinstance(source, gymnasium.Env):
        raise InputError(
            "each seed needs separate instances, so `env` must be a class, or a function such as "
            "lambda: gymnasium.make(...), and not an instance"
        )
    if hasattr(source, "default_params"):
        return False
    return callable(source) or isinstance(source, GymnasiumSpec)


def list_layers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, outermost first, followed by the unwrapped environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _is_vector_env(source: Any) -> bool:
    """Return whether `source` is Gymnasium's or Stable-Baselines3's vector environment or class."""
    env_type = source if isinstance(source, type) else type(source)
    is_vec_env = all(hasattr(env_type, name) for name in ("step_async", "step_wait"))
    return is_vec_env or issubclass(env_type, gymnasium.vector.VectorEnv)


def _make_vector_env_error(source: Any) -> InputError:
    env_type = source if isinstance(source, type) else type(source)
    return InputError(
        f"`env` {env_type.__name__} is a vector environment; pass the id, class or function that "
        "makes a single environment, and set `num_envs`, whose instances step concurrently if "
        "they are slow"
    )


@dataclasses.dataclass(frozen=True)
class InstanceFactory:
    """Constructs instances of one environment.

    Attributes:
        source: a Gymnasium spec, a class or a function.
        params: the keyword arguments for `source`, and optionally the time limit.
        renders: whether to pass `render_mode`, if `source` accepts it.

    Raises:
        InputError: if `params` has a reserved name or an invalid time limit.
    """

    source: Any
    params: EnvParams
    renders: bool = False

    def __post_init__(self) -> None:
        if "render_mode" in self.params:
            raise InputError("`env_params` cannot set render_mode: training does not render")
        limit = self.params.get(TIME_LIMIT, 1)
        if not (type(limit) in (int, float) and 1 <= float(limit) <= MAX_COUNT and limit % 1 == 0):
            raise InputError(
                f"`env_params` {TIME_LIMIT} must be an integer from 1 to {MAX_COUNT:,}, "
                f"not {limit!r}"
            )
        if "max_episode_steps" in self.params and isinstance(self.source, GymnasiumSpec):
            raise InputError(f"`env_params` has no max_episode_steps; did you mean {TIME_LIMIT}?")

    @property
    def time_limit(self) -> int | None:
        """The time limit in `params`, if there is one."""
        return int(self.params[TIME_LIMIT]) if TIME_LIMIT in self.params else None

    def make_instance(self) -> Any:
        """Return a new instance of the environment.

        Raises:
            InputError: if the constructor lacks a name in `params` or returns a vector
                environment, or a dependency is missing.
            EnvError: if the constructor raises.
        """
        with wrap_env_errors("during its construction"):
            arguments = self._make_arguments()
            if isinstance(self.source, GymnasiumSpec):
                spec = dataclasses.replace(
                    self.source, order_enforce=False, disable_env_checker=True
                )
                return gymnasium.make(spec, max_episode_steps=self.time_limit, **arguments)
            env = self.source(**arguments)
            if _is_vector_env(env):
                env.close()  # it may have started processes
                raise _make_vector_env_error(env)
            return env

    def _make_arguments(self) -> dict[str, Any]:
        # Copies, because an instance may keep and modify a list or a dict.
        arguments = copy.deepcopy(dict(self.params))
        arguments.pop(TIME_LIMIT, None)
        accepted_names = self._get_parameter_names()
        if accepted_names is not None:
            if unknown_names := sorted(arguments.keys() - accepted_names):
                valid_names = sorted({*accepted_names, TIME_LIMIT} - {"render_mode"})
                hint = suggest_name(unknown_names[0], valid_names) or "."
                raise InputError(
                    f"`env_params` has no {unknown_names[0]}{hint} "
                    f"This environment takes {', '.join(valid_names)}"
                )
            if self.time_limit and TIME_LIMIT in accepted_names:
                arguments[TIME_LIMIT] = self.time_limit
        if self.renders and (accepted_names is None or "render_mode" in accepted_names):
            arguments["render_mode"] = RENDER_MODE
        return arguments

    def _get_parameter_names(self) -> set[str] | None:
        """Return the names of the constructor's parameters, or None if it takes `**kwargs`."""
        constructor: Any = self.source
        if isinstance(constructor, GymnasiumSpec):
            constructor = constructor.entry_point
        if isinstance(constructor, str):
            constructor = gymnasium.envs.registration.load_env_creator(constructor)
        parameters = get_parameters(constructor).values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return {parameter.name for parameter in parameters}
