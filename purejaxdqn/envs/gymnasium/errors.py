"""Convert an environment's exceptions to errors for the user. This module does not import JAX."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import gymnasium

from purejaxdqn.errors import EnvError, InputError, format_install_hint

INTERFACE_HINT = (
    "reset(seed=...) must return (observation, info), and step must return (observation, reward, "
    "terminated, truncated, info), where the observation is in its space, the reward is a number, "
    "and info is a dict."
)
# From a word in Gymnasium's `DependencyNotInstalled` to a description and the packages to install.
DEPENDENCIES = {
    "box2d": ("Box2D, which is built with SWIG and a C++ compiler", ["box2d-py", "pygame-ce"]),
    "pygame": ("pygame-ce", ["pygame-ce"]),
}
_ENVS_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class InvalidValueError(Exception):
    """An environment returned an unusable value. `args` describe the value and the requirement."""


@contextlib.contextmanager
def wrap_env_errors(when: str) -> Iterator[None]:
    """Convert an exception that an environment raises in the block; see `make_env_error`.

    `InputError` and `EnvError` propagate unchanged. A missing dependency becomes an `InputError`
    with the command that installs it.
    """
    try:
        yield
    except InputError, EnvError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        for keyword, (description, packages) in DEPENDENCIES.items():
            if keyword in str(error).lower():
                hint = format_install_hint(*packages)
                raise InputError(f"this environment needs {description}; {hint}") from None
        raise InputError(f"this environment has a missing dependency: {error}") from None
    except Exception as error:  # the user's code may raise anything
        raise make_env_error(error, when) from None


def make_env_error(error: BaseException, when: str) -> EnvError:
    """Return an `EnvError` that shows the traceback of `error`, without this package's frames.

    `when` completes the message "the environment failed ...", as "in reset(seed=0)" does.
    """
    if isinstance(error, InvalidValueError):
        value, requirement = error.args
        return EnvError(f"the environment returned {value} {when}: {requirement}")
    exception = traceback.TracebackException.from_exception(error)
    hidden_prefixes = (_ENVS_DIRECTORY, "<frozen")
    env_frames = [x for x in exception.stack if not x.filename.startswith(hidden_prefixes)]
    exception.stack = traceback.StackSummary.from_list(env_frames)
    message = f"the environment failed {when}:\n{''.join(exception.format()).rstrip()}"
    if not env_frames:  # the exception came from using a value that the environment returned
        message += f"\n{INTERFACE_HINT}"
    return EnvError(message)
