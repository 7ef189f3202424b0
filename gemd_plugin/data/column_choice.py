"""Which columns of a table of labels to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    """Each is a header's name or a number from 1, or `None` to find the column by its name and content."""

    image: str | int | None = None
    label: str | int | None = None

    def __bool__(self) -> bool:
        return (self.image, self.label) != (None, None)


DETECTED = Columns()
