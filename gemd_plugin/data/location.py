"""Where a dataset lies, and which columns of its table to read."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    """Each is a header's name or a number from 1, or `None` to find the column by its name and content."""

    image: str | int | None = None
    label: str | int | None = None

    def __bool__(self) -> bool:
        return (self.image, self.label) != (None, None)


DETECTED = Columns()


@dataclass(frozen=True)
class Location(os.PathLike[str]):
    """A path that carries its columns, so that the functions that hand it on need not know of them."""

    path: str
    columns: Columns

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path
