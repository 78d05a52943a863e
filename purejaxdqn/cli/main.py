"""The entry points: dispatch to a command, and convert its outcome to an exit status."""

import contextlib
import gc
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

from purejaxdqn.cli.resume_hint import clear_resume_hint, get_resume_hint
from purejaxdqn.cli.stdout import restore_stdout
from purejaxdqn.runtime.signals import stop_on_signals

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

GC_THRESHOLD = 200_000  # allocations between garbage collections
MAX_CACHE_BYTES = 2**29
# pygame renders Gymnasium's frames, for which it needs no display, audio or startup message.
PYGAME_VARIABLES = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}

_exit_lock = threading.Lock()


def run_and_exit(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `argv` (default: `sys.argv[1:]`), and exit with its status.

    Unlike `main`, this configures the whole process: signals, `sys.path` and garbage collection.
    """
    stop_on_signals(_exit_interrupted)
    if any(":" in argument or argument.startswith("--config") for argument in argv or sys.argv[1:]):
        sys.path.append("")  # search the working directory, last, for --env module:Name
    for name, value in PYGAME_VARIABLES.items():
        os.environ.setdefault(name, value)
    # Imports and tracing create a million long-lived objects, and searching them for cycles takes
    # a tenth of a short command. So collect rarely, and not at exit.
    gc.set_threshold(GC_THRESHOLD)
    try:
        status = _run_command(argv)
    except KeyboardInterrupt:
        _exit_interrupted()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    try:
        with restore_stdout():
            return _run_command(argv)
    except KeyboardInterrupt:
        _print_failure("Interrupted.")
        return EXIT_INTERRUPTED


def enable_compilation_cache() -> None:
    """Point JAX's persistent cache at the user's cache directory, unless it is configured already.

    This sets environment variables, which JAX reads when it is imported.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    import platformdirs

    cache_directory = platformdirs.user_cache_path("purejaxdqn", appauthor=False) / "programs"
    # The cache only saves time, so a run continues without it, and recompiles a corrupt entry.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with contextlib.suppress(OSError):
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _run_command(argv: Sequence[str] | None) -> int:
    # These imports are slow, so they come after the signal handlers are installed.
    import purejaxdqn
    from purejaxdqn.cli import compare, policy_commands, record, sweep, train
    from purejaxdqn.cli.flags import Parser, replace_names_with_flags
    from purejaxdqn.errors import EnvError, InputError

    parser = Parser(prog="purejaxdqn", description=purejaxdqn.__doc__)
    parser.add_argument("--version", action="version", version=purejaxdqn.__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    train.add_command(subparsers)
    sweep.add_command(subparsers)
    policy_commands.add_commands(subparsers)
    record.add_command(subparsers)
    compare.add_commands(subparsers)

    clear_resume_hint()
    try:
        arguments = vars(parser.parse_args(argv))
        enable_compilation_cache()
        command = arguments.pop("command")
        command(**arguments)
    except InputError as error:
        clear_resume_hint()
        _print_failure(f"error: {replace_names_with_flags(str(error))}")
        return EXIT_BAD_INPUT
    except (OSError, EnvError) as error:
        _print_failure(f"error: {error}")
        return EXIT_FAILURE
    return EXIT_SUCCESS


def _print_failure(message: str) -> None:
    """Print `message` on stderr, followed by the command that resumes the run, if there is one."""
    hint = get_resume_hint()
    print(f"{message}\n{hint}" if hint else message, file=sys.stderr, flush=True)


def _exit_interrupted() -> NoReturn:
    """Exit without cleanup: a normal exit would wait for XLA's threads, or abort as they run."""
    with _exit_lock:
        try:
            _print_failure("Interrupted.")
        finally:
            os._exit(EXIT_INTERRUPTED)
