"""Ready features as a dataset: it holds what another program has computed for each image, and no images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemd_plugin.abilities import Stage
from gemd_plugin.data.source import ImageId, ImageSet


@dataclass(frozen=True)
class FeatureOrigin:
    """The model that computed the features: its name, and the channels of each stage. Heads are sized for it."""

    name: str
    channels: dict[Stage, int]


class FeatureSet(ImageSet):
    """An image set whose images are rows of arrays. It has no classes until `set_classes` is called.

    Args:
        stages: The maps [N, C, H, W] of each stage.
        backbone: The name of the model that computed them.
        image_names: A name for each of the N rows.
    """

    def __init__(
        self,
        name: str,
        split: str,
        stages: Mapping[Stage, np.ndarray],
        backbone: str,
        image_names: Sequence[str] | None = None,
    ) -> None:
        self.name, self.split = name, split
        self.origin = FeatureOrigin(backbone, {stage: maps.shape[1] for stage, maps in stages.items()})
        shapes = ["x".join(map(str, maps.shape[1:])) for maps in stages.values()]
        self.layout = f"ready features of {' and '.join(shapes)}"
        self._stages, self._image_names = stages, image_names

    def set_classes(self, rows: Mapping[str, Sequence[int]]) -> None:
        """Set the classes. `rows` maps the name of each class to its rows of the arrays."""
        self.class_names, self._rows = list(rows), list(rows.values())
        self.class_sizes = [len(class_rows) for class_rows in self._rows]

    def read(self, image: ImageId) -> Any:
        """Return the image's `Features`, in place of a picture."""
        row = self._rows[image.label][image.position]
        return {stage: maps[row] for stage, maps in self._stages.items()}

    def image_name(self, image: ImageId) -> str:
        row = self._rows[image.label][image.position]
        return f"{self.name}[{row}]" if self._image_names is None else self._image_names[row]
