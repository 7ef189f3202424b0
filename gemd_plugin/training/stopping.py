"""Stopping between two steps, when a signal asks for it."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gemd_plugin.errors import GemdError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_WORKER_GRACE_SECONDS = 30


class TrainingStopped(GemdError):
    """A signal stopped the run, which was saved first."""

    def __init__(self, flags: Sequence[float], place: str) -> None:
        self.signal = next(number for number, flag in zip(_SIGNALS, flags, strict=True) if flag)
        super().__init__(f"Stopped by {self.signal.name} and saved at {place}. The same command resumes.")


def signal_flags(received: list[int]) -> list[bool]:
    """Whether each of the signals was received. Processes add up these flags, so that all of them stop."""
    return [number in received for number in _SIGNALS]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Within the block, SIGTERM and Ctrl-C only join the list. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def receive(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        before = {number: signal.signal(number, receive) for number in _SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def outlive_signals(_worker: int) -> None:
    """Keep a loader worker alive for a while after a signal, so that the run can finish its step and save.

    A cluster's scheduler sends its signal to the workers too.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_GRACE_SECONDS))
