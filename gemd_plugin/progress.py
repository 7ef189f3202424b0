"""The one progress bar."""

import sys
from typing import Any

from tqdm import tqdm

from gemd_plugin.printing import Terminal


def progress_bar(total: int | None, description: str, unit: str, *, show: bool = True, initial: int = 0) -> Any:
    """A bar on standard error with throughput and time left. In a log it redraws only twice a minute."""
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
