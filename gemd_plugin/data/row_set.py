"""An image set whose images are the numbered rows of an array or a table."""

from collections.abc import Mapping, Sequence

import numpy as np

from gemd_plugin.data.source import ImageId, ImageSet


class RowSet(ImageSet):
    """A subclass defines `read`. The set has no classes until `set_classes` is called.

    Args:
        image_names: A name for each row. The default is the dataset's name and the row's number.
    """

    thread_safe = True

    def __init__(self, name: str, split: str, image_names: Sequence[str] | None = None) -> None:
        self.name, self.split, self._image_names = name, split, image_names

    def set_classes(self, rows: Mapping[str, np.ndarray]) -> None:
        """Set the classes. `rows` maps the name of each class to the numbers of its rows."""
        self.class_names, self._rows = list(rows), list(rows.values())
        self.class_sizes = [len(class_rows) for class_rows in self._rows]

    def row(self, image: ImageId) -> int:
        return int(self._rows[image.label][image.position])

    def image_name(self, image: ImageId) -> str:
        row = self.row(image)
        return f"{self.name}[{row}]" if self._image_names is None else self._image_names[row]


def rows_by_class(names: Sequence[str], labels: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Group `rows` by their class, `names[labels[row]]`. Labels of one name are one class."""
    first_label: dict[str, int] = {}
    classes = np.array([first_label.setdefault(name, label) for label, name in enumerate(names)], int)[labels[rows]]
    order = np.argsort(classes, kind="stable")
    present, starts = np.unique(classes[order], return_index=True)
    return {names[label]: group for label, group in zip(present, np.split(rows[order], starts[1:]), strict=False)}
