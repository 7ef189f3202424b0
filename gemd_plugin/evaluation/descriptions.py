"""Descriptions by image id, kept in memory up to a limit."""

from collections.abc import Callable, Sequence

from torch import Tensor

from gemd_plugin.contract import Head
from gemd_plugin.data.photo import View
from gemd_plugin.data.source import ImageId, photo_of
from gemd_plugin.describing.cache import Memory, Repeats
from gemd_plugin.describing.describer import describe_with
from gemd_plugin.describing.embedder import keys_of
from gemd_plugin.describing.fingerprints import fingerprint
from gemd_plugin.evaluation.datasets import Dataset

Shown = tuple[ImageId, View | None]
"""An image, and which view of it."""


def describer_key(head: Head) -> object:
    """Equal for heads that describe alike, as those do that differ in their classifier's options alone."""
    own = {name: value for name, value in vars(head).items() if name not in ("options", "_modules")}
    return fingerprint(type(head), own, {n: part for n, part in head.named_children() if n != "classifier"}) or head


class Descriptions:
    def __init__(self, memory_gb: float) -> None:
        self._memory = Memory(memory_gb)
        self._repeats = Repeats("are described") if memory_gb else None
        self.on_batch: Callable[[int], object] = lambda count: None
        """Is told the size of each batch that has been described."""

    def get(self, dataset: Dataset, head: Head, describer: object, shown: Sequence[Shown]) -> list[tuple[Tensor, str]]:
        """Each one's description, with the key of the content that it was made from."""
        known = {item: self._memory.get((describer, dataset, item)) for item in shown}
        missing = [item for item, found in known.items() if found is None]
        photos = (photo_of(dataset.images, image)._replace(view=view) for image, view in missing)
        items = iter(missing)
        for readings, descriptions in describe_with(dataset.embedder, head, photos):
            keys = keys_of(readings)
            assert descriptions is not None
            self.on_batch(len(keys))
            for key, description, item in zip(keys, descriptions, items, strict=False):
                known[item] = description, key
                dataset.meet(item[0], key)
                self._memory.put((describer, dataset, item), description, key)
                if self._repeats is not None:
                    self._repeats.count((describer, dataset, item), description.nbytes, "--memory-gb")
        return [found for item in shown if (found := known[item]) is not None]
