"""Inspection of the signatures of user-defined functions."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from typing import Any


def get_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function` by name, with their annotations as strings.

    Annotations are not evaluated, because they may use names imported under `TYPE_CHECKING`.

    Raises:
        TypeError: if `function` is not callable.
        ValueError: if it has no signature, like some built-in functions.
    """
    return inspect.signature(function, annotation_format=Format.STRING).parameters
