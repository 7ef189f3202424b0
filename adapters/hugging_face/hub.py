"""Downloading a dataset from the Hugging Face hub, by a name such as hf://owner/name."""

import re
from pathlib import Path
from typing import NamedTuple

from gemd_plugin.data.walk import IMAGE_SUFFIXES
from gemd_plugin.errors import DataError, DownloadError

_HUB_NAME = re.compile(r"hf:/+(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?((?:/[\w-][\w.=+ -]*)*)/?")
_SUFFIXES = (".parquet", ".csv", ".jsonl", "README.md", *IMAGE_SUFFIXES, *map(str.upper, IMAGE_SUFFIXES))


class HubName(NamedTuple):
    """The parts of hf://owner/name@revision/folder. The last two may be absent."""

    repository: str
    revision: str | None
    folder: str

    @property
    def name(self) -> str:
        """The dataset's name in results. It is that of a local copy, so the episodes are the same."""
        return Path(self.repository, self.folder).name


def parse(location: str) -> HubName | None:
    if not location.startswith("hf:/"):
        return None
    match = _HUB_NAME.fullmatch(location)
    if match is None:
        raise DataError(f"{location} is not the name of a dataset. Write hf://OWNER/NAME, or hf://OWNER/NAME/FOLDER.")
    return HubName(match[1], match[2], match[3].strip("/"))


def download(name: HubName) -> Path:
    """Fetch the Parquet files, images and tables into the hub's cache. A dataset's scripts are never fetched."""
    from huggingface_hub import snapshot_download

    prefix = f"{name.folder}/" if name.folder else ""
    patterns = ["README.md", *(f"{prefix}*{suffix}" for suffix in _SUFFIXES)]
    try:
        root = snapshot_download(name.repository, repo_type="dataset", revision=name.revision, allow_patterns=patterns)
    except Exception as error:  # the library's errors have no common base
        raise DownloadError(
            f"The dataset {name.repository} could not be downloaded. Check its name and the connection; a gated "
            f"dataset also needs `hf auth login`. The hub's library says: {str(error).strip().partition(chr(10))[0]}"
        ) from error
    folder = Path(root, name.folder)
    if not any(path.is_file() and path.name != "README.md" for path in folder.rglob("*")):
        raise DataError(
            f"{Path(name.repository, name.folder)} holds no Parquet files or images. If it holds archives or a script, "
            "load it with the datasets library, and give that Dataset in Python."
        )
    return folder
