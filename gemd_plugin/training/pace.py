"""Timing the first training steps, for the forecast."""

import time

from gemd_plugin.evaluation.forecast import Activity, Forecast

_TIMED_SECONDS = 5
_TRAINING = Activity("training steps")
_LOADING = Activity("loading images", ("raise --workers", "store smaller images"))


class StepTimer:
    """Times a few seconds of steps, and then warns if the run will be long. The first step only warms up.

    Args:
        steps: The number of steps that are left in the run, including those of later stages.
    """

    def __init__(self, forecast: Forecast, steps: int) -> None:
        self._forecast, self._steps = forecast, steps
        self._steps_seen = 0
        self._loading_seconds = self._training_seconds = 0.0

    def record(self, began: float, loaded: float) -> None:
        """Call this when a step ends. It asked for its images at the time `began`, and had them at `loaded`."""
        self._steps_seen += 1
        if self._steps_seen == 1 or self._has_timed_enough():
            return
        self._loading_seconds += loaded - began
        self._training_seconds += time.monotonic() - loaded
        if self._has_timed_enough():
            scale = self._steps / (self._steps_seen - 1)
            self._forecast.add(_TRAINING, scale * self._training_seconds)
            self._forecast.add(_LOADING, scale * self._loading_seconds)
            self._forecast.warn_if_long()

    def _has_timed_enough(self) -> bool:
        return self._loading_seconds + self._training_seconds >= _TIMED_SECONDS
