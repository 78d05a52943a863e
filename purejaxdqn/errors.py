"""The package's exceptions, the numeric limits on input, and hints for error messages."""

import difflib
import importlib.util
import re
import shlex
import sys
from collections.abc import Iterable

MAX_COUNT = 1_000_000_000  # the training loop's counters are int32, and it adds two counts
MAX_FLOAT32 = 3e38  # slightly below the largest finite float32

MIN_WORD_SIMILARITY = 0.75  # difflib's ratio, from which one word is a misspelling of another


class InputError(ValueError):
    """An argument, setting or file is invalid.

    The message names settings in backticks, and the command prints those names as flags.
    """


class EnvError(RuntimeError):
    """An environment on the host raised an exception. The message includes its traceback."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return "; did you mean X?" if `name` misspells X in `valid_names`, and otherwise ""."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    for candidate in difflib.get_close_matches(name.lower(), by_lowercase, cutoff=0.5):
        if _is_misspelling(name.lower(), candidate):
            return f"; did you mean {by_lowercase[candidate]}?"
    return ""


def _is_misspelling(name: str, candidate: str) -> bool:
    """Return whether the names are anagrams, or are similar in each of their words.

    Whole names are not compared: `learning_steps` is close to `learning_starts`, but has another
    meaning.
    """
    words, candidate_words = (re.findall(r"[^\W_]+", text) for text in (name, candidate))
    if sorted("".join(words)) == sorted("".join(candidate_words)):
        return True
    return len(words) == len(candidate_words) and all(
        difflib.SequenceMatcher(None, *pair).ratio() >= MIN_WORD_SIMILARITY
        for pair in zip(words, candidate_words, strict=True)
    )


def require_package(package: str, feature: str) -> None:
    """Raise an `InputError` that names `feature`, unless `package` is installed."""
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{feature} needs {package}; {format_install_hint(package)}")


def format_install_hint(*packages: str) -> str:
    """Return a sentence with the pip command that installs `packages` for this interpreter."""
    return f"install it with: {shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}"
