"""Warning early that an evaluation or a training run will take long.

The caller times a first piece of its real work, and extends that time to the rest.
"""

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from gemd_plugin.errors import SpeedWarning

LONG_SECONDS = 180
PATIENCE_SECONDS = 10


def is_long(seconds: float) -> bool:
    return seconds > LONG_SECONDS


class Activity(NamedTuple):
    """Something that a run spends time on, such as "describing images", and the flags that would shorten it."""

    name: str
    remedies: tuple[str, ...] = ()


class Forecast:
    """Adds up the time that a run will take, and warns if it is long.

    Args:
        remedies: What would shorten the whole run, such as "lower --episodes".
        on_cpu: Whether the run is on a CPU.
        resumes: Whether the same command resumes the run after an interruption.
    """

    def __init__(self, remedies: Sequence[str], *, on_cpu: bool, resumes: bool) -> None:
        self._remedies, self._on_cpu, self._resumes = remedies, on_cpu, resumes
        self._seconds: dict[Activity, float] = {}
        self._announced_seconds = 0.0

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    def add(self, activity: Activity, seconds: float) -> None:
        self._seconds[activity] = self._seconds.get(activity, 0) + seconds

    def warn_if_long(self) -> None:
        """Warn if the sum so far is long. It is said again only if it has doubled since."""
        if is_long(self.seconds) and self.seconds > 2 * self._announced_seconds:
            slowest = max(self._seconds, key=self._seconds.__getitem__)
            self._warn(self.seconds, "about", slowest)

    @contextmanager
    def watching(self, activity: Activity, scale: float) -> Iterator[None]:
        """Warn during a first piece of work, if it is so slow that the user should not wait for its end.

        The whole activity takes `scale` times as long as this piece. A GPU is not watched, because its first piece
        also compiles kernels.
        """
        wait = max(PATIENCE_SECONDS, max(LONG_SECONDS, 2 * self._announced_seconds) / scale)
        timer = threading.Timer(wait, self._warn, [self.seconds + wait * scale, "at least", activity])
        if self._on_cpu:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _warn(self, seconds: float, qualifier: str, slowest: Activity) -> None:
        self._announced_seconds = seconds
        hardware = "or use --device cuda" if self._on_cpu else "or use more --devices"
        remedies = "; ".join([*self._remedies, *slowest.remedies, hardware])
        message = f"This run will take {qualifier} {_duration(seconds)}, much of it in {slowest.name}. "
        message += f"To shorten it, {remedies}."
        if self._resumes:
            message += " If you stop it, the same command resumes it."
        with tqdm.external_write_mode(sys.stderr):
            warnings.warn(message, SpeedWarning, stacklevel=2)


def _duration(seconds: float) -> str:
    minutes, hours = seconds / 60, seconds / 3600
    if minutes < 1.5:
        return "1 minute"
    if hours < 1.5:
        return f"{minutes:.0f} minutes"
    return f"{hours:.1f} hours" if hours < 48 else f"{hours / 24:.0f} days"
