"""CUB-200-2011 (Wah et al. 2011), uncropped, in the 100/50/50 split of Chen et al. (2019)."""

import re

from gemd_plugin.adapters.catalogue import Catalogue, ClassFiles
from gemd_plugin.adapters.layouts.benchmark import benchmark_reader
from gemd_plugin.adapters.tree import Folder

_CHEN_SPLIT = ("test", "train", "valid", "train")  # indexed by the class's number modulo 4


@benchmark_reader
def read(root: Folder) -> Catalogue | None:
    """`root` may also be the folder `images`."""
    parent = root.folders.get("images", root)
    is_cub = len(parent.folders) == 200 or parent.path.absolute().parent.name == "CUB_200_2011"
    are_numbered = all(re.match(r"\d{3}\.", name) for name in parent.folders)  # as in 001.Black_footed_Albatross
    if not (is_cub and parent.folders and are_numbered):
        return None
    parts: dict[str, ClassFiles] = {}
    for name, folder in parent.folders.items():
        split = _CHEN_SPLIT[int(name[:3]) % 4]
        parts.setdefault(split, {})[name] = folder.images()
    layout = "CUB-200-2011"
    if "train_test_split.txt" in root.listing.others:
        layout += " without its train_test_split.txt"
    return Catalogue(parts, layout, benchmark_root=root)
