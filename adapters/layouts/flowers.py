"""Oxford Flowers (Nilsback and Zisserman 2008), with its own split of the images."""

from gemd_plugin.adapters.catalogue import UNSPLIT, Catalogue, ClassFiles
from gemd_plugin.adapters.layouts.benchmark import benchmark_reader, read_matlab
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError

_SPLIT_VARIABLES = {"train": "trnid", "valid": "valid", "test": "tstid"}


@benchmark_reader
def read(root: Folder) -> Catalogue | None:
    """Label n of imagelabels.mat belongs to jpg/image_n.jpg, and setid.mat lists the numbers n of each split."""
    if "imagelabels.mat" not in root.listing.others or "jpg" not in root.folders:
        return None
    labels = dict(enumerate(read_matlab(root.path / "imagelabels.mat", "labels").tolist(), 1))
    numbers = {UNSPLIT: list(labels)}
    if "setid.mat" in root.listing.others:
        path = root.path / "setid.mat"
        numbers = {split: read_matlab(path, variable).tolist() for split, variable in _SPLIT_VARIABLES.items()}

    present = set(root.folders["jpg"].listing.images)
    parts: dict[str, ClassFiles] = {split: {} for split in numbers}
    for split in numbers:
        for number in sorted(numbers[split], key=lambda number: (labels.get(number, 0), number)):
            name = f"image_{int(number):05}.jpg"
            if name not in present or number not in labels:
                raise DataError(f"{root.path} lacks jpg/{name} or its label. Download and unpack it again.")
            parts[split].setdefault(str(int(labels[number])), []).append(f"{root.prefix}jpg/{name}")
    return Catalogue(parts, "Oxford Flowers", benchmark_root=root)
