"""From photos to a backbone's maps, with each image passing the backbone at most once."""

import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import PIL
import timm
import torch
from PIL import Image, ImageFile
from torch import Tensor, nn

from gemd_plugin.abilities import Stage
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.budgets import Batcher, images_per_batch
from gemd_plugin.contract import evaluating
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.describing.cache import MapCache, Repeats
from gemd_plugin.describing.fingerprints import fingerprint, raw_bytes
from gemd_plugin.describing.views import viewed
from gemd_plugin.errors import DataError, SpeedWarning, check_integer
from gemd_plugin.files import digest
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.heads import run_backbone
from gemd_plugin.plugins import stages_in_use
from gemd_plugin.version import __version__

Stages = dict[Stage, Tensor]
OnPicture = Callable[[str, Image.Image], object]

_CROPS_PER_IMAGE = 8  # about; the batch halves if there are far more


class Reading(NamedTuple):
    """A photo with the key of the very content that was used, or with what kept it from being read."""

    photo: Photo
    key: str | None
    fault: DataError | None = None


class _Opened(NamedTuple):
    """A reading, with its maps [H, W, C] if they were at hand, and otherwise its pixels [3, H, W]."""

    reading: Reading
    maps: Stages | None = None
    pixels: Tensor | None = None


class _Shelf(NamedTuple):
    """The part of a cache key that a backbone and its settings decide. Only a `lasting` one holds in other runs."""

    key: str
    lasting: bool


class Embedder:
    """A backbone's maps under one preprocessing, in evaluation mode and outside autocast.

    Args:
        backbone: it must not change while this object is in use. Photos that hold ready features need none.
        batch_size: images in one pass. By default it follows the free memory.
        on_picture: is called with the key and the picture of each photo that is decoded, perhaps from a thread.
    """

    def __init__(
        self,
        backbone: Backbone | None,
        preprocessing: Preprocessing | None = None,
        cache: MapCache | None = None,
        batch_size: int | None = None,
        *,
        device: torch.device | None = None,
        on_picture: OnPicture | None = None,
    ) -> None:
        if batch_size is not None:
            check_integer("batch_size", batch_size)
        self.backbone, self.cache, self._on_picture = backbone, cache, on_picture
        self.preprocessing = preprocessing or (Preprocessing() if backbone is None else backbone.preprocessing)
        self.device = device or (torch.device("cpu") if backbone is None else backbone.like.device)
        self.batch_size = batch_size or images_per_batch(self.device, self.preprocessing.size)
        self.wanted: set[Stage] = set()
        """The stages that this run reads, which are worth memory where the disk cannot take them."""
        self._batches: dict[bool, Batcher] = {}
        self._shelves: dict[nn.Module | None, _Shelf] = {}
        self._repeats = Repeats("pass the backbone")

    def map(
        self,
        finish: Callable[[Stages], Any],
        photos: Iterable[Photo],
        stages: Sequence[Stage],
        crops: nn.Module | None = None,
    ) -> Iterator[tuple[list[Reading], Any]]:
        """Batch after batch: the readings, and `finish` of the maps [N, C, H, W] of those without a fault, if any.

        `crops` is a head's `views`. Each thread holds one photo at a time at its full size.
        """
        size = self.batch_size if crops is None else max(1, self.batch_size // _CROPS_PER_IMAGE)
        batches = self._batches.setdefault(crops is None, Batcher(size))
        self.wanted.update(stages)
        if self.cache is not None:
            self._shelf(crops)  # before any thread asks for it

        def work(batch: list[Photo]) -> tuple[list[Reading], Any]:
            opened = self._each(partial(self._open, stages=stages, crops=crops), batch)
            maps = self._stacked([own for own in opened if own.reading.fault is None], stages, crops)
            return [own.reading for own in opened], None if maps is None else finish(maps)

        return batches.map(work, photos)

    def maps(self, photos: Iterable[Photo], stages: Sequence[Stage], crops: nn.Module | None = None) -> Stages:
        """The maps [N, C, H, W] of all the photos at once. An unreadable one is an error."""
        parts = []
        for readings, maps in self.map(dict, photos, stages, crops):
            keys_of(readings)
            parts.append(maps)
        return {stage: torch.cat([part[stage] for part in parts]) for stage in stages}

    def pixels(self, photos: Sequence[Photo]) -> tuple[list[str], Tensor]:
        """The photos' keys, and the backbone's input [N, 3, size, size] on its device."""
        opened = self._each(self._open, photos)
        return keys_of([own.reading for own in opened]), self._prepared(opened)

    def identity(self) -> str:
        """A hash of all that shapes the maps. Where some of that cannot be seen, it is new in every run."""
        return self._shelf(None).key

    def _each(self, work: Callable[[Photo], _Opened], photos: Sequence[Photo]) -> list[_Opened]:
        if self.device.type == "cpu" or self.backbone is None:
            return list(map(work, photos))
        with ThreadPoolExecutor() as pool:  # a GPU outruns one decoding thread
            return list(pool.map(work, photos))

    def _open(self, photo: Photo, stages: Sequence[Stage] = (), crops: nn.Module | None = None) -> _Opened:
        """Read the photo once, so that its key and its pixels come from the same bytes."""
        try:
            content = photo.read()
            reading = Reading(photo, key := photo.key(content))
            if isinstance(content, dict) and self.backbone is None:
                return _Opened(reading, {stage: torch.tensor(content[stage]).permute(1, 2, 0) for stage in stages})
            if self.cache is not None and stages:
                found: Any = {stage: self.cache.get(self._key(reading, stage, crops)) for stage in stages}
                if all(maps is not None for maps in found.values()):
                    return _Opened(reading, found)
            picture = photo.decode(content)
        except DataError as error:
            return _Opened(Reading(photo, None, DataError(str(error))))  # its traceback holds the file's bytes
        if self._on_picture is not None:
            self._on_picture(key, picture)
        return _Opened(reading, pixels=viewed(self.preprocessing(picture), photo.view))

    def _prepared(self, opened: Sequence[_Opened]) -> Tensor:
        assert self.backbone is not None
        return self.backbone.prepared(torch.stack([own.pixels for own in opened if own.pixels is not None]))

    def _stacked(self, opened: list[_Opened], stages: Sequence[Stage], crops: nn.Module | None) -> Stages | None:
        if not opened:
            return None
        fresh = [own for own in opened if own.maps is None]
        made = self._run(self._prepared(fresh), crops) if fresh else {}
        if missing := [stage for stage in stages if fresh and stage not in made]:
            raise ValueError(f"The head reads the stages {missing}, but the backbone offers {list(made)}.")
        rows = iter(self._keep(fresh, made, crops))
        if len(fresh) == len(opened):
            return {stage: made[stage] for stage in stages}
        every = [own.maps or next(rows) for own in opened]
        return {s: torch.stack([row[s] for row in every]).to(self.device).permute(0, 3, 1, 2) for s in stages}

    def _run(self, pixels: Tensor, crops: nn.Module | None) -> Stages:
        """The maps in float32 or better, and laid out as cached ones are, so that both give equal descriptions."""
        assert self.backbone is not None
        with evaluating(self.backbone, *([] if crops is None else [crops])), full_precision(self.device):
            stages = run_backbone(self.backbone, pixels, crops)
        return {
            stage: maps.to(torch.promote_types(maps.dtype, torch.float32)).contiguous(memory_format=torch.channels_last)
            for stage, maps in stages.items()
        }

    def _keep(self, fresh: list[_Opened], made: Stages, crops: nn.Module | None) -> list[Stages]:
        """Cache each image's maps, and return them. Stages that other heads read may serve a later run."""
        if self.cache is None:
            return []
        lasting = self._shelf(crops).lasting and self.cache.on_disk
        kept = {"vector", *self.wanted, *stages_in_use()} if lasting else self.wanted
        on_cpu = {stage: maps.cpu().permute(0, 2, 3, 1) for stage, maps in made.items() if stage in kept}
        rows = [{stage: maps[place] for stage, maps in on_cpu.items()} for place in range(len(fresh))]
        for own, row in zip(fresh, rows, strict=True):
            for stage, maps in row.items():
                self.cache.put(self._key(own.reading, stage, crops), maps, lasting=lasting, needed=stage in self.wanted)
            size = sum(maps.nbytes for maps in row.values())
            self._repeats.count(self._key(own.reading, -1, crops), size, "--disk-gb" if lasting else "--memory-gb")
        return rows

    def _key(self, reading: Reading, stage: Stage, crops: nn.Module | None) -> str:
        return digest([self._shelf(crops).key, stage, reading.key, reading.photo.view])

    def _shelf(self, crops: nn.Module | None) -> _Shelf:
        if self.backbone is None:
            return _Shelf("ready features", lasting=True)
        if crops not in self._shelves:
            with evaluating(self.backbone, *([] if crops is None else [crops])):
                seen = self._seen(self.backbone, crops)
            if seen is None and self.cache is not None and self.cache.on_disk:
                warnings.warn(
                    "The backbone, or the head's views, is random or holds something that cannot be pickled. No key "
                    "can stand for it, so its maps are not kept on disk.",
                    SpeedWarning,
                    stacklevel=2,
                )
            key = digest(seen or uuid.uuid4().hex, asdict(self.preprocessing), _settings(self.device))
            self._shelves[crops] = _Shelf(key, lasting=seen is not None)
        return self._shelves[crops]

    def _seen(self, backbone: Backbone, crops: nn.Module | None) -> str | None:
        """The modules' fingerprint. A user's code may also read globals, so its output on a pattern joins in."""
        held = fingerprint(backbone.channels, backbone, crops)
        if held is None or (backbone.config is not None and crops is None):
            return held
        blank = backbone.blank_image()
        pattern = torch.arange(blank.numel(), device=self.device).sin().view_as(blank).to(blank)
        first, second = (digest(*map(raw_bytes, self._run(pattern, crops).values())) for _ in range(2))
        return digest(held, first) if first == second else None


def _settings(device: torch.device) -> list[object]:
    """What else decides the pixels and the arithmetic."""
    cudnn: Any = torch.backends.cudnn
    tf32 = device.type == "cuda" and (cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32)
    versions = [__version__, torch.__version__, timm.__version__, PIL.__version__]
    return [device.type, tf32, ImageFile.LOAD_TRUNCATED_IMAGES, *versions]


def keys_of(readings: Iterable[Reading]) -> list[str]:
    """The readings' keys. The first fault among them is raised."""
    keys = []
    for _, key, fault in readings:
        if key is None:
            raise fault or DataError()
        keys.append(key)
    return keys
