"""One dataset of Meta-Dataset's records, as an image set."""

import warnings
from functools import partial
from pathlib import Path

from gemd_plugin.adapters.meta_dataset.example import parse_example
from gemd_plugin.adapters.meta_dataset.official.classes import departure_from_official
from gemd_plugin.adapters.meta_dataset.record_file import checksum, damaged, read_record
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, read_spec
from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.adapters.splits import empty_split, nonempty_splits
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import Hierarchy, ImageId, ImageSet
from gemd_plugin.errors import DataError, ResultWarning, a_few
from gemd_plugin.files import digest


class RecordSet(ImageSet):
    """One split of a folder of records.

    Opening it reads only the spec. The file of a class is indexed and checked when an image of it is first read.
    An image's label counts from 0 within the split. `class_ids[label]` is the id of its class in the whole dataset.
    """

    official = True
    layout = "Meta-Dataset records"
    thread_safe = True

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder.resolve()
        spec = read_spec(folder / SPEC_NAME)
        splits = SPLITS if split == "all" else [split]
        self.class_ids = [class_id for name in splits for class_id in spec.class_ids[name]]
        self.splits = nonempty_splits(spec.class_ids)
        if not self.class_ids:
            raise empty_split(folder, split, self.splits)
        self.name, self.split = spec.name, split
        self.class_names = [spec.class_names[class_id] for class_id in self.class_ids]
        self.class_sizes = [spec.class_sizes[class_id] for class_id in self.class_ids]
        if spec.hierarchy:
            label_of = {class_id: label for label, class_id in enumerate(self.class_ids)}
            id_groups = [group for name in splits for group in spec.groups[name]]
            label_groups = [tuple(label_of[class_id] for class_id in group) for group in id_groups]
            self.hierarchy = Hierarchy(spec.hierarchy, tuple(label_groups))

        if departure := departure_from_official(spec, folder):
            self.unofficial_split = True
            warnings.warn(departure, ResultWarning, stacklevel=2)

        paths = [self._path(label) for label in range(len(self.class_ids))]
        missing = [path.name for path in paths if not path.is_file()]
        if missing:
            raise DataError(f"{folder} lacks {a_few(missing)}, which its {SPEC_NAME} lists. Copy or convert it again.")

    def _path(self, label: int) -> Path:
        return self.folder / FILE_PATTERN.format(self.class_ids[label])

    def read(self, image: ImageId) -> bytes:
        path, count = self._path(image.label), self.class_sizes[image.label]
        position = range(count)[image.position]  # raises IndexError past the end, as a list would
        payload, offset = read_record(path, position, count)
        try:
            encoded, class_id = parse_example(payload)
        except ValueError as error:
            raise damaged(path, offset, f"the record is unusable, because {error}") from error
        if class_id != self.class_ids[image.label]:
            raise damaged(path, offset, f"the record belongs to class {class_id}, so files were mixed up")
        return encoded

    def image_name(self, image: ImageId) -> str:
        return f"{self._path(image.label).name}#{image.position}"

    def photo(self, image: ImageId) -> Photo:
        """Decode as TensorFlow does, which ignores EXIF rotation and transparency."""
        name = str(self.folder / self.image_name(image))
        return Photo(name, partial(self.read, image), as_stored=True, thread_safe=self.thread_safe)

    def fingerprint(self) -> str:
        """Cover every record. That is cheap, because the index of a file holds a hash of all its CRCs."""
        checksums = [checksum(self._path(label), size) for label, size in enumerate(self.class_sizes)]
        return digest(list(self.class_names), checksums)
