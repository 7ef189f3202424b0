"""What a model's metadata says of the data that trained it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import ResultWarning


@dataclass(frozen=True)
class Provenance:
    """The keys of `model.metadata` that gemd reads. The others are the user's.

    Attributes:
        training_data: the names of all datasets that the weights have seen.
        training_classes, data_fingerprints: of each of those.
        softmax_data: the datasets whose classes the rows of a stored softmax layer stand for, in order.
        omniglot_strokes: "black" or "white", if it was trained on Omniglot.
    """

    training_data: list[str] = field(default_factory=list)
    training_classes: dict[str, list[str]] = field(default_factory=dict)
    data_fingerprints: dict[str, str] = field(default_factory=dict)
    softmax_data: list[str] = field(default_factory=list)
    omniglot_strokes: str | None = None

    @classmethod
    def parse(cls, metadata: Mapping[str, Any]) -> "Provenance":
        found = cls(**{each.name: metadata[each.name] for each in fields(cls) if metadata.get(each.name) is not None})
        classes = found.training_classes
        if not isinstance(classes, dict) or not all(isinstance(names, list | tuple) for names in classes.values()):
            raise ValueError("The metadata's training_classes must map each dataset's name to a list of classes.")
        return found

    def warn_if_trained_on(self, images: ImageSet) -> None:
        """Warn if the model was trained on classes of `images`, which inflates its accuracy.

        A shared name counts within a dataset of the same name. In another it may be chance ("7", "dog"), so
        there it counts only if one set's names, other than numbers, all recur in the other: a renamed copy.
        """
        evaluated, seen = set(images.class_names), set()
        for dataset, names in self.training_classes.items():
            common = evaluated.intersection(names)
            copied = len(common) == min(len(evaluated), len(names)) and not all(map(str.isdigit, common))
            if dataset == images.name or copied:
                seen |= common
        if seen:
            warnings.warn(
                f"The checkpoint was trained on {len(seen)} of the {len(evaluated)} classes of {images.name} "
                f"({images.split} split), such as {min(seen)!r}, so this is not accuracy on new classes.",
                ResultWarning,
                stacklevel=2,
            )
