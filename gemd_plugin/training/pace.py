"""A stage's speed, and what the user should hear of it."""

import time
from collections.abc import Callable

from tqdm import tqdm

_LONG_SECONDS = 300
_TRIAL_SECONDS = 5


class Pace:
    """Times the steps after the first, which warms up. It speaks once, when it has seen a few seconds of them.

    Args:
        steps: how many are left in the run, later stages included.
    """

    def __init__(self, steps: int, say: Callable[[str], None], shorter: str) -> None:
        self.steps, self.say, self.shorter = steps, say, shorter
        self.timed, self.seconds, self.loading = -1, 0.0, 0.0

    def record(self, began: float, loaded: float) -> None:
        """A step has just ended, which asked for its images at `began` and had them at `loaded`."""
        if self.seconds >= _TRIAL_SECONDS:
            return
        self.timed += 1
        if self.timed:
            self.seconds += time.monotonic() - began
            self.loading += loaded - began
        if self.seconds < _TRIAL_SECONDS or (left := self.seconds / self.timed * self.steps) < _LONG_SECONDS:
            return
        self.say(f"At this pace training takes {tqdm.format_interval(left)}, and validation adds to that.")
        self.say(f"To shorten it: {self.shorter}. Ctrl-C saves, and the same command resumes.")
        if (share := self.loading / self.seconds) > 0.5:
            self.say(f"{share:.0%} of the time goes to loading images. Raise --workers, or store smaller images.")
