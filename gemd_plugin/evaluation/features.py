"""From image ids to descriptions, with each image passing the backbone at most once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

import numpy as np
import PIL
import timm
import torch
from cachetools import LRUCache
from torch import Tensor, nn

from gemd_plugin.backbones.create import Backbone
from gemd_plugin.contract import Head, Stage
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageId, ImageSet
from gemd_plugin.evaluation.disk_cache import DiskCache
from gemd_plugin.files import digest
from gemd_plugin.models.assembly import maps_for, run_backbone
from gemd_plugin.plugins import stages_in_use

_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**23}
_REMEMBERED_KEYS = 200_000


def weights_fingerprint(module: nn.Module) -> str:
    """A hash of a module's structure, parameters and buffers."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return digest(
        repr(module),
        *(digest(name, str(value.dtype), list(value.shape), _raw(value)) for name, value in tensors.items()),
    )


def _raw(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def memory_cache(limit_gb: float) -> "LRUCache[Any, Tensor]":
    # Small tensors cost far more than their elements.
    return LRUCache(int(limit_gb * 2**30), getsizeof=lambda tensor: tensor.nbytes + 512)


def _remember(cache: "LRUCache[Any, Tensor]", key: object, tensor: Tensor) -> None:
    if cache.getsizeof(tensor) <= cache.maxsize:
        cache[key] = tensor.clone()  # a view would keep its whole batch alive


class MapStore:
    """A backbone's maps, on disk where possible and otherwise in memory. The backbone is in evaluation mode."""

    def __init__(self, backbone: Backbone, device: torch.device, disk: DiskCache | None, memory_gb: float) -> None:
        self.backbone, self.device, self.disk = backbone, device, disk
        self.weights = weights_fingerprint(backbone)
        self.identity = [self.weights, backbone.config, device.type, timm.__version__, PIL.__version__]
        if backbone.config is None and disk is not None:
            # A user's module can change its code and keep its weights; its output tells.
            probe = backbone.blank_image()
            pattern = torch.arange(probe.numel(), device=device).sin().view_as(probe).to(probe)
            self.identity.append(digest(*map(_raw, backbone.stages(pattern).values())))
        self._memory = memory_cache(memory_gb)

    def get(self, key: str) -> Tensor | None:
        """One image's map [H, W, C]."""
        if key in self._memory:
            return self._memory[key]
        if self.disk is None or (content := self.disk.get(key)) is None:
            return None
        *shape, width = np.frombuffer(content[:32], dtype="<i8").tolist()
        return torch.from_numpy(np.frombuffer(content[32:], dtype=f"<f{width}").reshape(shape))

    def put(self, key: str, maps: Tensor, *, needed: bool) -> None:
        """Keep a map [H, W, C]. One that is not `needed` yet is not worth memory."""
        if self.disk is not None:
            header = np.array([*maps.shape, maps.element_size()], dtype="<i8")
            self.disk.put(key, header.tobytes() + _raw(maps))
        if needed and (self.disk is None or not self.disk.writable):
            _remember(self._memory, key, maps.cpu())


class Embedder:
    """One image set's maps under one preprocessing. Entries are keyed by content, so none can be stale."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing, store: MapStore, wanted: set[Stage]) -> None:
        self.images, self.preprocessing, self.store, self.wanted = images, preprocessing, store, wanted
        self.batch_size = max(1, _PIXELS_PER_BATCH[store.device.type] // preprocessing.size**2)
        self.content_key = lru_cache(_REMEMBERED_KEYS)(images.content_key)
        self._prefix = digest(store.identity, asdict(preprocessing))
        # Stages that other heads read are kept too, so that a later run with them finds its maps.
        self._kept = wanted | stages_in_use()

    def pixels(self, ids: Sequence[ImageId]) -> Tensor:
        """The backbone's input [N, 3, size, size], on its device."""
        if self.store.device.type == "cpu":
            batch = [self.preprocessing(self.images.load(image)) for image in ids]
        else:
            with ThreadPoolExecutor() as pool:  # a GPU outruns one decoding thread
                batch = list(pool.map(lambda image: self.preprocessing(self.images.load(image)), ids))
        return self.store.backbone.prepared(torch.stack(batch))

    def maps(
        self, ids: Sequence[ImageId], stages: Sequence[Stage], views: nn.Module | None = None
    ) -> dict[Stage, Tensor]:
        """The maps [N, C, H, W] of `stages`."""
        key = partial(digest, self._prefix, repr(views))
        rows = {
            image: {stage: self.store.get(key(stage, self.content_key(image))) for stage in stages} for image in ids
        }
        missing = [image for image, row in rows.items() if any(maps is None for maps in row.values())]
        size = self.batch_size if views is None else max(1, self.batch_size // 8)
        for first in range(0, len(missing), size):
            batch = missing[first : first + size]
            for stage, maps in run_backbone(self.store.backbone, self.pixels(batch), views).items():
                if stage not in self._kept:
                    continue
                maps = maps.to("cpu", torch.promote_types(maps.dtype, torch.float32)).permute(0, 2, 3, 1)
                for image, row in zip(batch, maps, strict=True):
                    self.store.put(key(stage, self.content_key(image)), row, needed=stage in self.wanted)
                    rows[image][stage] = row
        found: Any = rows
        return {
            stage: torch.stack([found[image][stage] for image in ids]).to(self.store.device).permute(0, 3, 1, 2)
            for stage in stages
        }


class Describer:
    """One head's descriptions of one image set, kept in memory up to a limit."""

    def __init__(self, embedder: Embedder, head: Head, memory_gb: float) -> None:
        self.embedder, self.head = embedder, head
        self._memory = memory_cache(memory_gb)

    def rows(self, ids: Sequence[ImageId]) -> list[Tensor]:
        """Each image's description."""
        known = {image: self._memory[image] for image in ids if image in self._memory}
        missing = [image for image in dict.fromkeys(ids) if image not in known]
        size = 2 * self.embedder.batch_size
        for first in range(0, len(missing), size):
            batch = missing[first : first + size]
            described = self.head.describe(
                maps_for(self.head, self.embedder.maps(batch, self.head.stages, self.head.views))
            )
            for image, row in zip(batch, described, strict=True):
                known[image] = row
                _remember(self._memory, image, row)
        return [known[image] for image in ids]
