"""Handle SIGINT and SIGTERM: defer them while there is unsaved work, and otherwise stop at once."""

import contextlib
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
FORCE_STOP_DELAY_SECONDS = 3  # from then on, a second signal stops the command without saving
REPORT_TIMEOUT_SECONDS = 1  # for the main thread to report the outcome of the save

_hold_lock = threading.Lock()  # locked during `hold_signals`
_signal_received = threading.Event()


def stop_on_signals(stop: Callable[[], object]) -> None:
    """Call `stop` from a thread after a signal, once no `hold_signals` block is active.

    This is for the command's process, and `stop` must exit it. `KeyboardInterrupt` is unreliable:
    Python discards one that is raised in a garbage collector's callback, an import can convert it
    to another exception, and it is not raised until compiled code returns.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def has_new_signal() -> bool:
        readable, _, _ = select.select([reader], [], [], 0)
        return bool(readable and reader.recv(1))

    def wait_for_signal() -> None:
        reader.recv(1)
        _signal_received.set()
        force_stop_time = time.monotonic() + FORCE_STOP_DELAY_SECONDS
        if _hold_lock.acquire(blocking=False):
            stop()
        while not _hold_lock.acquire(timeout=0.1):
            if has_new_signal() and time.monotonic() >= force_stop_time:
                stop()
        time.sleep(REPORT_TIMEOUT_SECONDS)
        stop()

    signal.set_wakeup_fd(writer.detach())
    threading.Thread(target=wait_for_signal, daemon=True).start()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Delay `KeyboardInterrupt` until `raise_if_interrupted` or the end of the block.

    This is for a user's process, in which an interrupt could be lost inside JAX. It does nothing
    outside the main thread, or if SIGINT has a non-default handler.
    """
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        with _install_handler(_defer_first_interrupt, (signal.SIGINT,)):
            yield
        raise_if_interrupted()
    finally:
        _signal_received.clear()


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if a signal has been deferred and this is the main thread."""
    if _signal_received.is_set() and _is_main_thread():
        raise KeyboardInterrupt


@contextlib.contextmanager
def hold_signals() -> Iterator[Callable[[], bool]]:
    """Only record signals during the block. Yield a function that returns whether one arrived."""
    if not _is_main_thread():
        yield lambda: False  # only the main thread can install a handler
        return
    received_signals: list[int] = []
    with (
        _install_handler(lambda number, _: received_signals.append(number), STOP_SIGNALS),
        contextlib.ExitStack() as stack,
    ):
        # The lock is already held if a callback has started this run inside another.
        if _hold_lock.acquire(blocking=False):
            stack.callback(_hold_lock.release)
        yield lambda: bool(received_signals) or _signal_received.is_set()


def _defer_first_interrupt(*_: object) -> None:
    """Raise at the second SIGINT, because a hung environment never returns to a check."""
    raise_if_interrupted()
    _signal_received.set()


@contextlib.contextmanager
def _install_handler(
    handler: Callable[..., None], signal_numbers: tuple[int, ...]
) -> Iterator[None]:
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
