"""Stopping between two steps when a signal asks for it."""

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
    """Which signals have come, in a form that processes can add up."""
    return [number in received for number in _SIGNALS]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in a list instead of dying of them. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if allowed}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def outlive_signals(_worker: int) -> None:
    """Schedulers signal loader workers too, and one that died at once would fail the step before its save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_WORKER_GRACE_SECONDS))
