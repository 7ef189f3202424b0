"""The one progress bar."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int | None, description: str, unit: str, *, show: bool = True, initial: int = 0) -> Any:
    """A bar on standard error with throughput and time left. In a log it redraws only twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        initial=initial,
        desc=description,
        unit=unit,
        disable=not show,
        mininterval=interval,
        maxinterval=interval,
        dynamic_ncols=True,
    )
