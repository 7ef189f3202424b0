"""The array that `ImageClassifier.predict` returns when it may reject photos."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gemd_plugin.classifier.labels import NONE_OF_THESE, Label, label_array


class PredictedLabels(np.ndarray):
    """An array of labels, in which the label of a rejected photo is None.

    scikit-learn's metrics sort the labels, and None cannot be sorted. So the array's memory holds a stand-in for None:
    "none of these", or a number below all labels, such as -1. `numpy.asarray` shows the stand-in. Indexing, iterating
    and printing show None, and so do the array's copies, slices and pickles.
    """

    _stand_in: Label | None

    # pandas.Series reads the memory of an ndarray, unless it has this mark. With the mark, it calls `to_numpy`.
    _typ = "npy_extension"

    @classmethod
    def of(cls, labels: Sequence[Label | None], classes: Sequence[Any]) -> "PredictedLabels":
        stand_in: Any = NONE_OF_THESE if isinstance(classes[0], str) else min(*classes, 0) - 1
        while stand_in in classes:
            stand_in += "!"
        filled = [stand_in if label is None else label for label in labels]
        array = label_array(filled, [*classes, stand_in]).view(cls)
        array._stand_in = stand_in
        return array

    def to_numpy(self) -> np.ndarray:
        """Return an ordinary array. If a photo was rejected, it is an array of objects that holds None."""
        stored = np.asarray(self)
        rejected = stored == self._stand_in
        if not rejected.any():
            return stored
        return np.where(rejected, None, stored)  # type: ignore[call-overload]

    # Reading.

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        return value if isinstance(value, np.ndarray) or value != self._stand_in else None

    def item(self, *index: Any) -> Any:
        return self.to_numpy().item(*index)

    def tolist(self) -> Any:
        return self.to_numpy().tolist()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_numpy())

    def __repr__(self) -> str:
        return repr(self.to_numpy())

    def __str__(self) -> str:
        return str(self.to_numpy())

    def __contains__(self, label: object) -> bool:
        return label in self.to_numpy()

    def __eq__(self, other: object) -> Any:
        """A rejected photo's label equals both None and the stand-in."""
        return (self.to_numpy() == other) | (np.asarray(self) == other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    # Arrays that are made from this one.

    def __array_finalize__(self, source: Any) -> None:
        """NumPy calls this for each copy, slice and view."""
        self._stand_in = getattr(source, "_stand_in", None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """The result of arithmetic holds no labels, so it is computed on ordinary arrays."""
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_ordinary, kwargs["out"]))
        return getattr(ufunc, method)(*map(_ordinary, inputs), **kwargs)

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.unique and args:  # scikit-learn calls it before `asarray`, and sorts the result
            return function(np.asarray(self), *args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __reduce__(self) -> tuple:
        return np.ndarray.view, (np.asarray(self), PredictedLabels), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


def _ordinary(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, PredictedLabels) else value
