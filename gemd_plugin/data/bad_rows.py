"""What happens to the rows of a table that cannot be used."""

import warnings
from collections.abc import Sequence

from gemd_plugin.errors import DataError, DataWarning
from gemd_plugin.printing import counted

_SHOWN_ROWS = 5


def settle_bad_rows(bad_rows: Sequence[str], skip: bool) -> int:
    """Raise an error that counts the bad rows or, with `skip`, warn of them. Return their number."""
    if not bad_rows:
        return 0
    count = counted(len(bad_rows), "row", "rows")
    listed = "".join(f"\n  {row}" for row in bad_rows[:_SHOWN_ROWS])
    if len(bad_rows) > _SHOWN_ROWS:
        listed += f"\n  ... and {len(bad_rows) - _SHOWN_ROWS:,} more."
    if not skip:
        raise DataError(
            f"{count} cannot be used. Correct the table, or go on with the other rows by giving --skip-bad-rows "
            f"(skip_bad_rows=True in Python).{listed}"
        )
    warnings.warn(f"Skipped {count} that cannot be used.{listed}", DataWarning, stacklevel=2)
    return len(bad_rows)
