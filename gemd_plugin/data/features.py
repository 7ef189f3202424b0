"""Ready features as a dataset: what some model made of each image, in place of the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemd_plugin.abilities import Stage
from gemd_plugin.data.source import ImageId, ImageSet


@dataclass(frozen=True)
class Origin:
    """The model that made the features, as far as a head needs to know it: its name, and each stage's width."""

    name: str
    channels: dict[Stage, int]


class FeatureSet(ImageSet):
    """Maps [N, C, H, W] for each stage, of a model called `backbone`."""

    def __init__(
        self,
        name: str,
        split: str,
        stages: Mapping[Stage, np.ndarray],
        backbone: str,
        image_names: Sequence[str] | None = None,
    ) -> None:
        self.name, self.split = name, split
        self.origin = Origin(backbone, {stage: maps.shape[1] for stage, maps in stages.items()})
        self.layout = (
            f"ready features of {' and '.join('x'.join(map(str, maps.shape[1:])) for maps in stages.values())}"
        )
        self._stages, self._image_names = stages, image_names

    def hold(self, rows: Mapping[str, Sequence[int]]) -> None:
        """Take these rows of the maps as the images of each named class."""
        self.class_names, self._rows = list(rows), list(rows.values())
        self.class_sizes = [len(own) for own in self._rows]

    def read(self, image: ImageId) -> Any:
        """The image's `Features`."""
        return {stage: maps[self._rows[image.label][image.position]] for stage, maps in self._stages.items()}

    def image_name(self, image: ImageId) -> str:
        row = self._rows[image.label][image.position]
        return f"{self.name}[{row}]" if self._image_names is None else self._image_names[row]
