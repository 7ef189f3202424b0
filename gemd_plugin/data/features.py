"""Ready features as a dataset: it holds what another program has computed for each image, and no images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemd_plugin.abilities import Stage
from gemd_plugin.data.row_set import RowSet
from gemd_plugin.data.source import ImageId


@dataclass(frozen=True)
class FeatureOrigin:
    """The model that computed the features: its name, and the channels of each stage. Heads are sized for it."""

    name: str
    channels: dict[Stage, int]


class FeatureSet(RowSet):
    """An image set whose images are rows of arrays.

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
        super().__init__(name, split, image_names)
        self.origin = FeatureOrigin(backbone, {stage: maps.shape[1] for stage, maps in stages.items()})
        shapes = ["x".join(map(str, maps.shape[1:])) for maps in stages.values()]
        self.layout = f"ready features of {' and '.join(shapes)}"
        self._stages = stages

    def read(self, image: ImageId) -> Any:
        """Return the image's `Features`, in place of a picture."""
        return {stage: maps[self.row(image)] for stage, maps in self._stages.items()}
