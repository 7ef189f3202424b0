"""From photos to a backbone's feature maps, in batches and through a cache.

Each photo is read once, and its content is hashed. If the cache has maps for that hash, they are used. Otherwise the
photo is decoded, preprocessed and passed through the backbone, and its maps go into the cache. These steps overlap;
see overlap.py.
"""

import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import PIL
import timm
import torch
from PIL import ImageFile
from torch import Tensor, nn

from gemd_plugin.abilities import Stage, offered_stages
from gemd_plugin.backbones.backbone import Backbone
from gemd_plugin.budgets import BATCHES_AHEAD, Batcher, images_per_batch
from gemd_plugin.contract import evaluating
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.describing.batches import Batches, Computed, Reading, keys_of
from gemd_plugin.describing.cache import MapCache, NewMaps, RepeatCounter
from gemd_plugin.describing.fingerprints import fingerprint, raw_bytes
from gemd_plugin.describing.overlap import Overlapped
from gemd_plugin.describing.views import viewed
from gemd_plugin.errors import DataError, SpeedWarning, check_integer
from gemd_plugin.files import digest
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.heads import run_backbone
from gemd_plugin.plugins import stages_in_use
from gemd_plugin.version import __version__

StageMaps = dict[Stage, Tensor]
_Result = TypeVar("_Result")

_CROPS_PER_IMAGE = 8  # an estimate; if a head takes far more, the batch is halved when memory runs out


@dataclass
class _OpenedPhoto:
    """A readable photo has `maps` [H, W, C] if they are known, and otherwise `pixels` [3, H, W] for the backbone."""

    reading: Reading
    maps: StageMaps | None = None
    pixels: Tensor | None = None


class _ModelKey(NamedTuple):
    """The part of a cache key that stands for the backbone and its settings. A `persistent` one holds in later runs."""

    key: str
    persistent: bool


class Embedder:
    """Computes a backbone's maps under one preprocessing, in evaluation mode and without autocast.

    Args:
        backbone: It must not change while the embedder is in use. It is `None` for photos that hold ready features.
        preprocessing: The default is the backbone's.
        cache: Where maps are looked up and kept. Without it, they are computed every time.
        batch_size: The number of images in one pass. The default depends on the free memory.
        device: The backbone's device. Without a backbone, where ready features are put.

    Attributes:
        wanted_stages: The stages that this run reads. Without the disk, only these are cached in memory. A caller
            may add stages in advance, so that one pass through the backbone serves several heads.
    """

    def __init__(
        self,
        backbone: Backbone | None,
        preprocessing: Preprocessing | None = None,
        cache: MapCache | None = None,
        batch_size: int | None = None,
        *,
        device: torch.device | None = None,
    ) -> None:
        if batch_size is not None:
            check_integer("batch_size", batch_size)
        self.backbone = backbone
        self.cache = cache
        self.preprocessing = preprocessing or (Preprocessing() if backbone is None else backbone.preprocessing)
        self.device = device or (torch.device("cpu") if backbone is None else backbone.like.device)
        self.batch_size = batch_size or images_per_batch(self.device, self.preprocessing.size)
        self.wanted_stages: set[Stage] = set()
        self._image_batcher = Batcher(self.batch_size)
        self._crop_batcher = Batcher(max(1, self.batch_size // _CROPS_PER_IMAGE))
        self._model_keys: dict[nn.Module | None, _ModelKey] = {}
        self._repeats = RepeatCounter("pass the backbone")

    def map(
        self,
        function: Callable[[StageMaps], _Result],
        photos: Iterable[Photo],
        stages: Sequence[Stage],
        crops: nn.Module | None = None,
        ahead: int = BATCHES_AHEAD,
    ) -> Batches[_Result]:
        """Apply `function` to the maps of the photos, one batch at a time. The first batches begin at once.

        Args:
            function: It gets the maps [N, C, H, W] of each stage, for the N readable photos of a batch. If it runs
                out of memory, the batch is halved and tried again.
            photos: Only a few batches of them are read ahead, so there may be any number.
            stages: The outputs of the backbone that `function` needs.
            crops: The module, if the head has one as its `views`, that cuts each image into crops before the backbone.
                That differs from a photo's `view`, which is one augmentation such as a mirror image.
            ahead: How many batches may be decoded and pass the backbone, before `function` has taken them.
        """
        self.wanted_stages.update(stages)
        if self.cache is not None:
            self._model_key(crops)  # compute it now, or several threads would do so at once
        batcher = self._image_batcher if crops is None else self._crop_batcher

        def compute(opened: list[_OpenedPhoto]) -> list[Computed[StageMaps]]:
            return _in_parts(batcher, partial(self._batch_maps, stages=stages, crops=crops), opened)

        def on_rows(maps: StageMaps, rows: slice) -> _Result:
            return function({stage: values[rows] for stage, values in maps.items()})

        open_photo = partial(self._open, stages=stages, crops=crops)
        device = None if self._has_hooks() else self.device
        work = Overlapped(batcher.batches(photos), open_photo, compute, ahead, device)
        return Batches(work, on_rows, batcher, self.cache)

    def map_pixels(self, function: Callable[[Tensor], _Result], photos: Iterable[Photo]) -> Batches[_Result]:
        """Like `map`, but `function` gets the backbone's input [N, 3, size, size], and nothing is cached."""
        batcher = self._image_batcher
        compute = partial(_in_parts, batcher, self._backbone_input)
        work = Overlapped(batcher.batches(photos), self._open_pixels, compute, BATCHES_AHEAD, self.device)
        return Batches(work, lambda pixels, rows: function(pixels[rows]), batcher, cache=None)

    def pixels(self, photos: Sequence[Photo]) -> tuple[list[str], Tensor]:
        """Return the photos' keys and the backbone's input [N, 3, size, size]. An unreadable photo is an error."""
        with closing(Overlapped([list(photos)], self._open_pixels, list, 1, None)) as work:
            opened = work.next_result()
        assert opened is not None
        return keys_of(photo.reading for photo in opened), self._backbone_input(opened)

    def identity(self) -> str:
        """Return a hash of the backbone and its settings. If the backbone cannot be hashed, it differs in every run."""
        return self._model_key(None).key

    # Reading photos.

    def _open_pixels(self, photo: Photo) -> _OpenedPhoto:
        return self._open(photo, stages=(), crops=None)  # without stages, no maps come from the cache

    def _open(self, photo: Photo, stages: Sequence[Stage], crops: nn.Module | None) -> _OpenedPhoto:
        try:
            content = photo.read()  # only once, so that the key and the pixels agree even if the file changes
            reading = Reading(photo, photo.key(content))
            if isinstance(content, dict) and self.backbone is None:
                ready = {stage: torch.tensor(content[stage]).permute(1, 2, 0) for stage in stages}
                return _OpenedPhoto(reading, maps=ready)
            if cached := self._cached_maps(reading, stages, crops):
                return _OpenedPhoto(reading, maps=cached)
            picture = photo.decode(content)
        except DataError as error:
            fault = DataError(str(error))  # a copy, because the traceback would keep the file's bytes in memory
            return _OpenedPhoto(Reading(photo, None, fault))
        return _OpenedPhoto(reading, pixels=viewed(self.preprocessing(picture), photo.view))

    # Computing maps.

    def _batch_maps(self, photos: list[_OpenedPhoto], stages: Sequence[Stage], crops: nn.Module | None) -> StageMaps:
        """Return the maps [N, C, H, W] of readable photos. Only those without maps pass through the backbone."""
        for photo in photos:
            # A copy of the photo may have passed the backbone since it was opened.
            if photo.maps is None and self._repeats.is_done(_photo_key(photo.reading, crops)):
                photo.maps = self._cached_maps(photo.reading, stages, crops)
        new_photos = [photo for photo in photos if photo.maps is None]
        if new_photos:
            computed = self._run_backbone(self._backbone_input(new_photos), crops)
            if missing := [stage for stage in stages if stage not in computed]:
                raise ValueError(f"The head reads the stages {missing}, but the backbone offers {list(computed)}.")
            self._store(new_photos, computed, crops)
            if len(new_photos) == len(photos):  # the maps can stay on the device
                return {stage: computed[stage] for stage in stages}
        rows = [photo.maps for photo in photos if photo.maps is not None]  # by now, every photo has maps
        stacked = {stage: torch.stack([row[stage] for row in rows]) for stage in stages}
        return {stage: maps.to(self.device).permute(0, 3, 1, 2) for stage, maps in stacked.items()}

    def _backbone_input(self, photos: Sequence[_OpenedPhoto]) -> Tensor:
        assert self.backbone is not None
        return self.backbone.prepared(torch.stack([photo.pixels for photo in photos if photo.pixels is not None]))

    def _run_backbone(self, pixels: Tensor, crops: nn.Module | None) -> StageMaps:
        """Return the maps of all stages, in float32 or float64.

        They get the memory layout of cached maps, so that a head computes exactly the same numbers from both.
        """
        with evaluating(*self._modules(crops)), full_precision(self.device):
            assert self.backbone is not None
            outputs = run_backbone(self.backbone, pixels, crops)
        return {
            stage: maps.to(torch.promote_types(maps.dtype, torch.float32)).contiguous(memory_format=torch.channels_last)
            for stage, maps in outputs.items()
        }

    def _has_hooks(self) -> bool:
        """A user's hook may expect to see each batch in her own thread, just before she gets its answers."""
        modules = () if self.backbone is None else self.backbone.modules()
        return any(module._forward_hooks or module._forward_pre_hooks for module in modules)

    def _modules(self, crops: nn.Module | None) -> list[nn.Module]:
        return [module for module in (self.backbone, crops) if module is not None]

    # The cache.

    def _cached_maps(self, reading: Reading, stages: Sequence[Stage], crops: nn.Module | None) -> StageMaps | None:
        if self.cache is None:
            return None
        cached = {}
        for stage in stages:
            maps = self.cache.get(self._cache_key(reading, stage, crops))
            if maps is None:
                return None
            cached[stage] = maps
        return cached

    def _store(self, photos: list[_OpenedPhoto], computed: StageMaps, crops: nn.Module | None) -> None:
        """Put each photo's part of the `computed` maps [N, C, H, W] into the cache, and into `photo.maps`."""
        if self.cache is None:
            return
        to_disk = self._model_key(crops).persistent and self.cache.on_disk
        stages = set(self.wanted_stages)
        if to_disk:  # it also gets the stages that other installed heads read, since a later run may need them
            stages.update(["vector", *offered_stages(stages_in_use(), computed)])
        on_cpu = {stage: maps.cpu().permute(0, 2, 3, 1) for stage, maps in computed.items() if stage in stages}
        batch = []
        for index, photo in enumerate(photos):
            photo.maps = {stage: maps[index] for stage, maps in on_cpu.items()}
            for stage, maps in photo.maps.items():
                batch.append(NewMaps(self._cache_key(photo.reading, stage, crops), maps, stage in self.wanted_stages))
            size = sum(maps.nbytes for maps in photo.maps.values())
            flag = "--disk-gb" if to_disk else "--memory-gb"
            self._repeats.count(_photo_key(photo.reading, crops), size, flag)
        self.cache.put(batch, to_disk=to_disk)

    def _cache_key(self, reading: Reading, stage: Stage, crops: nn.Module | None) -> str:
        return digest([self._model_key(crops).key, stage, reading.key, reading.photo.view])

    def _model_key(self, crops: nn.Module | None) -> _ModelKey:
        if self.backbone is None:
            return _ModelKey("ready features", persistent=True)
        if crops not in self._model_keys:
            with evaluating(*self._modules(crops)):
                module_hash = self._hash_modules(self.backbone, crops)
            if module_hash is None and self.cache is not None and self.cache.on_disk:
                warnings.warn(
                    "The feature maps are not kept on disk, because the backbone or the head's views cannot be hashed: "
                    "the module gives random outputs, or it holds something that cannot be pickled.",
                    SpeedWarning,
                    stacklevel=2,
                )
            key = digest(module_hash or uuid.uuid4().hex, asdict(self.preprocessing), _environment(self.device))
            self._model_keys[crops] = _ModelKey(key, persistent=module_hash is not None)
        return self._model_keys[crops]

    def _hash_modules(self, backbone: Backbone, crops: nn.Module | None) -> str | None:
        """Hash the backbone and the crops. Return `None` if they cannot be pickled or their output is random."""
        channels = backbone.channels  # first, because the backbone keeps the probe's result, which is hashed too
        contents = fingerprint(channels, backbone, crops)
        may_run_users_code = not backbone.is_built_from_name or crops is not None
        if contents is None or not may_run_users_code:
            return contents
        # A user's code may read global variables, which `fingerprint` cannot see. So hash an output as well.
        blank = backbone.blank_image()
        if backbone.batch_dependent_layers:  # they need two images
            blank = blank.repeat(2, 1, 1, 1)
        pattern = torch.arange(blank.numel(), device=self.device).sin().view_as(blank).to(blank)

        def hash_output() -> str:
            return digest(*map(raw_bytes, self._run_backbone(pattern, crops).values()))

        output = hash_output()
        is_repeatable = hash_output() == output
        return digest(contents, output) if is_repeatable else None


def _photo_key(reading: Reading, crops: nn.Module | None) -> object:
    """It is equal for photos that have the same maps in one embedder."""
    return reading.key, reading.photo.view, crops


def _in_parts(
    batcher: Batcher, work: Callable[[list[_OpenedPhoto]], _Result], opened: list[_OpenedPhoto]
) -> list[Computed[_Result]]:
    """Call `work` on the readable photos. There is one part, unless memory has run out."""

    def one_part(photos: list[_OpenedPhoto]) -> Computed[_Result]:
        readable = [photo for photo in photos if photo.reading.fault is None]
        return Computed([photo.reading for photo in photos], work(readable) if readable else None)

    return list(batcher.map(one_part, opened))


def _environment(device: torch.device) -> list[object]:
    """The settings and library versions that can change the decoded pixels or the backbone's arithmetic."""
    cudnn: Any = torch.backends.cudnn
    tf32 = False
    if device.type == "cuda":
        tf32 = cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32  # newer torch, older torch
    versions = [__version__, torch.__version__, timm.__version__, PIL.__version__]
    return [device.type, tf32, ImageFile.LOAD_TRUNCATED_IMAGES, *versions]
