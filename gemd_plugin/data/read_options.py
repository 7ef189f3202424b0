"""The options for reading a dataset."""

from dataclasses import dataclass, fields
from numbers import Integral

from gemd_plugin.errors import check_choice


@dataclass(frozen=True)
class Columns:
    """The two columns of `ReadOptions`, in the form in which the hook `gemd_open_dataset` gets them."""

    image: str | int | None = None
    label: str | int | None = None

    def __bool__(self) -> bool:
        return (self.image, self.label) != (None, None)


@dataclass(frozen=True)
class ReadOptions:
    """The keyword arguments of `open_dataset`. Every function and command that reads data takes them."""

    layout: str | None = None
    image_column: str | int | None = None
    label_column: str | int | None = None
    split_column: str | int | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        check_choice("skip_bad_rows", self.skip_bad_rows, (False, True))
        for name in ("image_column", "label_column", "split_column"):
            column = getattr(self, name)
            if isinstance(column, bool) or not isinstance(column, str | Integral | None):
                raise ValueError(f"{name} must be a column's name or its number from 1, not {column!r}.")

    @property
    def columns(self) -> Columns:
        return Columns(self.image_column, self.label_column)


NO_OPTIONS = ReadOptions()
OPTION_NAMES = tuple(option.name for option in fields(ReadOptions))
