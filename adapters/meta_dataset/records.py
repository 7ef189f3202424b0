"""One dataset of a Meta-Dataset folder, as an image set."""

from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.meta_dataset.example import parse_example
from gemd_plugin.adapters.meta_dataset.record_file import damaged, read_record
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, read_spec
from gemd_plugin.adapters.splits import SPLITS, empty_split
from gemd_plugin.data.images import load_image
from gemd_plugin.data.source import Hierarchy, ImageId, ImageSet
from gemd_plugin.errors import DataError, a_few
from gemd_plugin.files import digest


class RecordSet(ImageSet):
    """Opening reads the spec alone. A class's file is indexed, and its count checked, when first read."""

    official = True

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder.resolve()
        spec = read_spec(folder / SPEC_NAME)
        parts = SPLITS if split == "all" else [split]
        self.class_ids = [number for part in parts for number in spec.class_ids[part]]
        if not self.class_ids:
            raise empty_split(folder, split, [part for part in SPLITS if spec.class_ids[part]])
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

    def load(self, image: ImageId) -> Image.Image:
        """The picture as TensorFlow decodes it, which knows nothing of EXIF rotation or transparency."""
        return load_image(self.read(image), name=str(self.folder / self.image_name(image)), as_stored=True)

    def content_key(self, image: ImageId) -> str:
        return digest("as stored", self.read(image))  # the same bytes in a file may load as another picture
