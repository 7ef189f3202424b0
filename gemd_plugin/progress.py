"""The progress bar that all commands use."""

import sys
from typing import Any

from tqdm import tqdm

from gemd_plugin.printing import Terminal


def progress_bar(total: int | None, description: str, unit: str, *, show: bool = True, initial: int = 0) -> Any:
    """Make a bar on standard error, with the speed and the time left. In a log file it is redrawn twice a minute."""
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        file=Terminal(sys.stderr),
        initial=initial,
        desc=description,
        unit=unit,
        disable=not show,
        mininterval=interval,
        maxinterval=interval,
        dynamic_ncols=True,
    )
