"""Inspect the attributes of an environment and its wrappers. This module does not import JAX."""

import itertools
import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from purejaxdqn.envs.generators import GENERATOR_TYPES
from purejaxdqn.envs.gymnasium.loader import list_layers

MAX_DEPTH = 5  # of nesting below an attribute
MAX_VALUES = 1_000  # visited below each attribute, breadth first
# The types whose attributes are not visited.
OPAQUE_TYPES = (
    *GENERATOR_TYPES,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
)

AttributePath = tuple[Any, ...]  # the layer's index, the attribute's name, then keys and indices


def walk_attributes(env: Any) -> Iterator[tuple[AttributePath, Any]]:
    """Yield the path and value of each attribute of `env` and its wrappers, and of their items."""
    layers = list_layers(env)
    for layer_index, layer in enumerate(layers):
        for name, attribute in list(getattr(layer, "__dict__", {}).items()):
            queue = deque[tuple[AttributePath, Any]]([((layer_index, name), attribute)])
            budget = MAX_VALUES
            while queue:
                path, value = queue.popleft()
                if any(value is other_layer for other_layer in layers):
                    continue
                yield path, value
                depth = len(path) - 2
                if depth < MAX_DEPTH:
                    children = list(itertools.islice(_iterate_children(value), budget))
                    budget -= len(children)
                    queue.extend(((*path, key), child) for key, child in children)


def find_generators(env: Any) -> dict[int, Any]:
    """Return the random generators that `env` holds, by `id`."""
    values = (value for _, value in walk_attributes(env))
    return {id(value): value for value in values if isinstance(value, GENERATOR_TYPES)}


def _iterate_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Iterate over the (key, item) pairs of a container or an object. An array has none."""
    if isinstance(value, OPAQUE_TYPES) or hasattr(type(value), "__array__"):
        return iter(())
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return iter(getattr(value, "__dict__", {}).items())
