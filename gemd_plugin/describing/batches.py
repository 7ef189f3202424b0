"""What an `Embedder` gives its caller: for each batch, how its photos were read, and a function's result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from gemd_plugin.budgets import Batcher
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.cache import MapCache
from gemd_plugin.describing.overlap import Overlapped
from gemd_plugin.errors import DataError

_Result = TypeVar("_Result")


class Reading(NamedTuple):
    """The outcome of reading one photo: the hash of the content that was read, or else the error."""

    photo: Photo
    key: str | None
    fault: DataError | None = None


def keys_of(readings: Iterable[Reading]) -> list[str]:
    """Return the key of each reading, or raise the error of the first photo that could not be read."""
    keys = []
    for reading in readings:
        if reading.key is None:
            assert reading.fault is not None
            raise reading.fault
        keys.append(reading.key)
    return keys


@dataclass
class Computed(Generic[_Result]):
    """The readings of a batch, and `values` with one row for each readable photo. They are `None` if there is none."""

    readings: list[Reading]
    values: _Result | None


class Batches(Generic[_Result]):
    """Iterate over it once, to get each batch's readings and the result for its readable photos, or `None`.

    Other threads already work on the first batches. If you will not iterate, call `close`.

    Args:
        work: Gives the computed parts of each batch.
        on_rows: Makes the result for some rows of the computed values. It runs in the thread that iterates.
        batcher: It takes fewer rows if `on_rows` runs out of memory. Later batches then shrink too.
    """

    def __init__(
        self,
        work: Overlapped[list[Computed[Any]]],
        on_rows: Callable[[Any, slice], _Result],
        batcher: Batcher,
        cache: MapCache | None,
    ) -> None:
        self._work, self._on_rows, self._batcher, self._cache = work, on_rows, batcher, cache

    def __iter__(self) -> Iterator[tuple[list[Reading], _Result | None]]:
        try:
            while parts := self._work.next_result():
                for part in parts:
                    yield from self._batcher.map(partial(self._finish, part), range(len(part.readings)))
        except GeneratorExit:  # the garbage collector may raise it in any thread, and then waiting could block for ever
            self._work.close(wait=False)
            raise
        except BaseException:
            self.close()
            raise
        self.close()

    def close(self) -> None:
        self._work.close()
        if self._cache is not None:
            self._cache.flush()

    def _finish(self, part: Computed[Any], places: list[int]) -> tuple[list[Reading], _Result | None]:
        first, end = places[0], places[-1] + 1
        is_readable = [reading.fault is None for reading in part.readings]
        rows = slice(sum(is_readable[:first]), sum(is_readable[:end]))
        return part.readings[first:end], self._on_rows(part.values, rows) if rows.stop > rows.start else None
