"""The values of `env_params`: their validation, their stored form, and their text in a flag.

A value is a boolean, a finite number, a string or None, or a list, tuple or dict of such values.
"""

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, override

from frozendict import frozendict

from purejaxdqn.envs.registry import EnvParams
from purejaxdqn.errors import MAX_FLOAT32, InputError

# The only key of a dict that stores a value as Python source, because JSON or TOML cannot hold it.
LITERAL_KEY = "__literal__"
NAMED_CONSTANTS = {"true": True, "false": False, "null": None}  # JSON's spellings


class HashableList(list[Any]):
    """A list in a `Config`, which must be hashable. An environment receives a plain copy."""

    @override
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


def validate_env_params(params: Any, setting: str = "env_params") -> EnvParams:
    """Return `params` as a sorted, hashable mapping.

    Only the types are checked here. The environment checks the names and ranges when it is built.

    Raises:
        InputError: if a value has an unsupported type. The message names `setting`.
    """
    if not isinstance(params, Mapping):
        raise InputError(f"`{setting}` must map names to values, not be {params!r}")
    values = {str(name): _freeze(f"`{setting}` {name}", value) for name, value in params.items()}
    return frozendict({name: values[name] for name in sorted(values)})


def to_plain(value: Any) -> Any:
    """Return a deep copy of a validated `value`, in plain dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    return tuple(map(to_plain, value)) if isinstance(value, tuple) else value


def to_json(value: Any) -> Any:
    """Return a validated `value` in a form that JSON preserves, and that validation inverts."""
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    return {LITERAL_KEY: repr(to_plain(value))} if isinstance(value, tuple | Mapping) else value


def parse_value(label: str, text: str) -> Any:
    """Parse a number, a boolean, None, a quoted string, or a container in Python or JSON syntax.

    Any other `text` is returned unchanged.

    Raises:
        InputError: if `text` starts with a bracket, but is malformed. It begins with `label`.
    """
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    if text.lower() in ("true", "false"):
        return NAMED_CONSTANTS[text.lower()]
    if text in ("None", "null") or re.fullmatch(r"""[\[({].*|(["']).*\1""", text, re.DOTALL):
        return _parse_literal(label, text)
    return text


def format_value(value: Any) -> str:
    """Return text from which `parse_value` recovers a validated `value`."""
    if isinstance(value, str):
        with contextlib.suppress(InputError):
            if parse_value("", value.strip()) == value:
                return value
    return repr(to_plain(value))


def join_inside_brackets(fragments: Iterable[str], separator: str) -> list[str]:
    """Join with `separator` those `fragments` that a split cut apart inside brackets."""
    texts: list[str] = []
    for fragment in fragments:
        if texts and _has_open_bracket(texts[-1]):
            texts[-1] += separator + fragment
        else:
            texts.append(fragment)
    return texts


def _has_open_bracket(text: str) -> bool:
    unquoted = re.sub(r"""(["']).*?\1""", "", text)
    return sum(map(unquoted.count, "[({")) > sum(map(unquoted.count, "])}"))


def _freeze(label: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # from NumPy or JAX
    if isinstance(value, Mapping) and value.keys() == {LITERAL_KEY}:
        return _freeze(label, _parse_literal(label, str(value[LITERAL_KEY])))
    if isinstance(value, Mapping):
        return frozendict({_freeze(label, key): _freeze(label, value[key]) for key in value})
    if isinstance(value, list | tuple):
        items = [_freeze(label, item) for item in value]
        return HashableList(items) if isinstance(value, list) else tuple(items)
    is_finite = isinstance(value, int | float) and -MAX_FLOAT32 < value < MAX_FLOAT32
    if not (is_finite or value is None or isinstance(value, str)):
        raise InputError(
            f"{label} must be a finite number, a boolean, a string or None, or a list, tuple or "
            f"dict of those, not {value!r}"
        )
    return value


class _NamesToConstants(ast.NodeTransformer):
    """Reads a bare word as one of JSON's constants, or else as a string that a shell unquoted."""

    @override
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(NAMED_CONSTANTS.get(node.id, node.id))


def _parse_literal(label: str, text: str) -> Any:
    try:
        return ast.literal_eval(_NamesToConstants().visit(ast.parse(text, mode="eval")))
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        raise InputError(
            f"{label} {text!r} is malformed; write a list, tuple or dict like [1, 2], (1, 2) or "
            '{"size": 5}, and put a string that starts with a bracket in inner quotes'
        ) from None
