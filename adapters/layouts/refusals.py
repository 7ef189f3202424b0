"""Data that no reader opens, and the errors that say what it is."""

from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.tree import Folder
from gemd_plugin.errors import DataError

_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_YOLO_FILES = {"data.yaml", "data.yml", "dataset.yaml", "obj.names", "obj.data", "_darknet.labels"}


def refuse_detection_set(request: Request) -> None:
    """Class folders may come with boxes too, so only VOC's own folder names overrule them."""
    kind = _kind_of_detection_set(request.chain[0])
    has_voc_folders = any("JPEGImages" in classes for classes in request.class_folders.values())
    if kind and not request.is_table and (has_voc_folders or not request.has_class_folders):
        raise DataError(
            f"{request.path} is a detection set in the format of {kind}: it labels boxes, and gemd needs one class for "
            "each image. Crop the boxes into a folder for each class, or add a table with the class of each image."
        )


def refuse_unread(request: Request) -> None:
    """Raise the error for a path that exists, and that no reader has claimed."""
    path = request.path
    files = [path.name]
    if path.is_dir():
        files = [name for folder in request.chain[0].walk() for name in folder.listing.others]
    if archives := [name for name in files if name.lower().endswith(_ARCHIVES)]:
        verb = f"holds the archive {archives[0]}" if path.is_dir() else "is an archive"
        raise DataError(f"{path} {verb}. Unpack it, and give the folder.")
    if any(name.endswith(".arrow") for name in files):
        raise DataError(
            f"{path} was written by save_to_disk of the datasets library. Open it with datasets.load_from_disk, and "
            "give that Dataset in Python, or write it with to_parquet."
        )
    if path.is_dir():
        content = "images, but no class folders" if request.chain[0].has_images else "no images"
        raise DataError(f"{path} holds {content}. Give a folder with one sub-folder per class, or a table of labels.")


def _kind_of_detection_set(top: Folder) -> str | None:
    others = {name for folder in top.walk() for name in folder.listing.others}
    if "annotations.xml" in others:
        return "CVAT"
    stems = {name.rpartition(".")[0] for folder in top.walk() for name in folder.listing.images} if others else set()
    if sum(f"{stem}.xml" in others for stem in stems) > len(stems) / 2:
        return "Pascal VOC"
    has_label_folder = any(folder.name == "labels" for folder in top.walk())
    has_label_files = any(f"{stem}.txt" in others for stem in stems)
    return "YOLO" if has_label_files and (has_label_folder or others & _YOLO_FILES or "classes.txt" in others) else None
