"""One dataset of a Meta-Dataset folder, as an image set."""

from functools import partial
from pathlib import Path

from gemd_plugin.adapters.meta_dataset.example import parse_example
from gemd_plugin.adapters.meta_dataset.record_file import checksum, damaged, read_record
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, read_spec
from gemd_plugin.adapters.names import SPLITS
from gemd_plugin.adapters.splits import empty_split, filled_splits
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.source import Hierarchy, ImageId, ImageSet
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import digest


class RecordSet(ImageSet):
    """Opening reads the spec alone. A class's file is indexed, and its count checked, when first read."""

    official, layout = True, "Meta-Dataset records"

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder.resolve()
        spec = read_spec(folder / SPEC_NAME)
        parts = SPLITS if split == "all" else [split]
        self.class_ids = [number for part in parts for number in spec.class_ids[part]]
        self.splits = filled_splits(spec.class_ids)
        if not self.class_ids:
            raise empty_split(folder, split, self.splits)
        self.name, self.split = spec.name, split
        self.class_names = [spec.class_names[number] for number in self.class_ids]
        self.class_sizes = [spec.class_sizes[number] for number in self.class_ids]
        if spec.hierarchy:
            labels = {number: label for label, number in enumerate(self.class_ids)}
            groups = [tuple(labels[number] for number in own) for part in parts for own in spec.groups[part]]
            self.hierarchy = Hierarchy(spec.hierarchy, tuple(groups))
        if missing := [path.name for path in map(self._path, range(len(self.class_ids))) if not path.is_file()]:
            raise DataError(f"{folder} lacks {a_few(missing)}, which its {SPEC_NAME} lists. Copy or convert it again.")

    def _path(self, label: int) -> Path:
        return self.folder / FILE_PATTERN.format(self.class_ids[label])

    def read(self, image: ImageId) -> bytes:
        path, count = self._path(image.label), self.class_sizes[image.label]
        payload, offset = read_record(path, range(count)[image.position], count)
        try:
            encoded, class_id = parse_example(payload)
        except ValueError as error:
            raise damaged(path, offset, f"the record is unusable, since {error}") from error
        if class_id != self.class_ids[image.label]:
            raise damaged(path, offset, f"the record belongs to class {class_id}, so files were mixed up")
        return encoded

    def image_name(self, image: ImageId) -> str:
        return f"{self._path(image.label).name}#{image.position}"

    def photo(self, image: ImageId) -> Photo:
        """Decoded as by TensorFlow, which knows nothing of EXIF rotation or transparency."""
        return Photo(str(self.folder / self.image_name(image)), partial(self.read, image), as_stored=True)

    def fingerprint(self) -> str:
        """With the checksum of every record, which a file's index sums up."""
        sums = [checksum(self._path(label), size) for label, size in enumerate(self.class_sizes)]
        return digest(list(self.class_names), sums)
