"""A Flax NNX network behind Linen's `init` and `apply`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from purejaxdqn.envs.validation import ensure
from purejaxdqn.signatures import get_parameters


@dataclasses.dataclass(frozen=True)
class NnxNetwork:
    """Builds a module for each seed, and keeps its parameters in nested dicts with string keys.

    `nnx.bridge.ToLinen` is not used, because a list of layers gives it integer keys, which a
    stored run does not preserve.

    Attributes:
        make_module: a class or a function, from an `nnx.Rngs` to an `nnx.Module`.
    """

    make_module: Callable[..., nnx.Module]

    def make_abstract_module(self) -> nnx.Module:
        """Return the module, with shapes in place of its arrays."""
        return nnx.eval_shape(lambda: self._build(jax.random.key(0)))

    def init(self, key: Array, obs: Any) -> dict[str, Any]:
        """Return {"params": the parameters of a module built with `key`}. `obs` is unused."""
        params, others = nnx.state(self._build(key), nnx.Param, ...)
        other_names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(others)]
        ensure(not other_names, f"its only arrays must be nnx.Param, but it has {other_names}")
        values = {_to_names(path): param[...] for path, param in nnx.to_flat_state(params)}
        return {"params": unflatten_dict(values)}

    def apply(self, variables: dict[str, Any], obs: Any) -> Array:
        """Call the module on a batch `obs`, with `variables` as `init` returns them."""
        graph, shapes = nnx.split(self.make_abstract_module())
        values = flatten_dict(variables["params"])
        params = nnx.map_state(lambda path, param: param.replace(values[_to_names(path)]), shapes)
        return nnx.merge(graph, params)(obs)

    def _build(self, key: Array) -> nnx.Module:
        make_module, rngs = self.make_module, nnx.Rngs(key)
        # NNX's metaclass hides a constructor's signature, and its convention is this keyword.
        has_keyword = isinstance(make_module, type) or "rngs" in get_parameters(make_module)
        expectation = "it must be a flax.linen.Module, or build a flax.nnx.Module from an nnx.Rngs"
        try:
            module = make_module(rngs=rngs) if has_keyword else make_module(rngs)
        except TypeError as error:
            raise AssertionError(f"{expectation}, but the call raised: {error}") from error
        ensure(isinstance(module, nnx.Module), f"{expectation}, not {type(module).__name__}")
        return module


def _to_names(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(str, path))
