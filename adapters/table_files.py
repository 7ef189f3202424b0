"""The files among a dataset's images that may be tables of labels or lists of a split."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.json_tables import read_json_table
from gemd_plugin.adapters.names import SPLITS, plain_name, split_in, split_name, split_of, splits_of
from gemd_plugin.adapters.tree import Folder, named_path
from gemd_plugin.data.tables import Table, read_table
from gemd_plugin.data.text import read_text
from gemd_plugin.data.walk import IMAGE_SUFFIXES, is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

_JSON, _TABLES, _TEXTS = (".json", ".jsonl"), (".csv", ".tsv"), (".txt", ".lst", ".list")
_UNREAD = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".mat")
TABLE_SUFFIXES = (*_JSON, *_TABLES, *_TEXTS, *_UNREAD)
_MOST_TEXTS = 64  # a folder with more has one for each image
_PROSE = re.compile("read_?me|licen[sc]e|citation|~[$]", re.IGNORECASE)
_NOT_TRUTH = re.compile("submission|prediction|result", re.IGNORECASE)
_LABELS = re.compile("label|class|annot|truth", re.IGNORECASE)
_NAME_THEN_CELLS = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE)

Family = dict[Path, str | None]
"""Files that belong together, such as train.csv and test.csv, each with the split that its name or folder says."""


def is_standard_list(path: Path) -> bool:
    """Whether this is a split's list in the form of Ravi and Larochelle or of Chen et al., which is never doubted."""
    keyword = {".csv": "filename", ".json": "image_names"}.get(path.suffix.lower())
    return bool(keyword and split_of(path.stem)) and str(keyword) in read_text(path).lower()


def in_turn(family: Family, used: Collection[Path]) -> Iterator[tuple[Path, str | None]]:
    """Its files by split. train_labels.csv has its turn only if train.csv has not joined `used` by then."""
    for path in sorted(family, key=lambda path: ((None, *SPLITS).index(family[path]), not split_of(path.stem))):
        if split_of(path.stem) or not any(split_of(own.stem) and family[own] == family[path] for own in used):
            yield path, family[path]


def is_about_splits(path: Path) -> bool:
    return split_name(path.stem) is not None or "split" in path.stem.lower()


class TableFiles:
    """Reads each file once, and remembers why it could not be used.

    Attributes:
        are_chosen: the user named them, so no rival is looked for.
    """

    def __init__(self, top: Folder, class_names: Collection[str], chosen: Sequence[Path] | None = None) -> None:
        self.index, self.are_chosen = ImageIndex(top), chosen is not None
        self.paths = list(_found(top) if chosen is None else chosen)
        self.class_names = set(map(plain_name, class_names))
        self.faults = {
            path: DataError(f"{path} is named like a model's answers. To use it, give it in place of the folder.")
            for path in self.paths
            if chosen is None and _NOT_TRUTH.search(path.stem)
        }
        self._tables: dict[Path, Table] = {}

    def name(self, path: Path) -> str:
        return self.index.relative(named_path(path).as_posix())

    def ranks(self) -> list[list[Family]]:
        """Families, those likeliest to be meant first: splits' lists, then by name, then the nearest."""
        siblings: dict[tuple[object, ...], list[Path]] = {}
        for path in self.paths:
            if self.are_chosen or not _NOT_TRUTH.search(path.stem):
                siblings.setdefault(self._kin(path), []).append(path)
        families = sorted(filter(None, map(self._family, siblings.values())), key=self._rank)
        return [list(rank) for _, rank in groupby(families, self._rank)]

    def read(self, path: Path) -> Table | None:
        if path not in self._tables and path not in self.faults:
            try:
                self._tables[path] = self._read(path)
            except DataError as error:
                if is_standard_list(path):
                    raise
                self.faults[path] = error
        return self._tables.get(path)

    def names_images(self, path: Path) -> bool:
        rows = table.rows[:20] if (table := self.read(path)) else []
        return any(
            is_image_name(cell) or (not cell.isdigit() and self.index.find(cell, path))
            for _, cells in rows
            for cell in cells[:50]
        )

    def unused(self, used: Collection[Path]) -> list[Path]:
        """Those that look like tables or splits' lists, by their names or by what they hold."""
        taken = set(map(named_path, used))
        return [
            path
            for path in self.paths
            if named_path(path) not in taken
            and (path.suffix.lower() in (*_TABLES, *_UNREAD) or is_about_splits(path) or self.names_images(path))
        ]

    def warn_of(self, unused: Sequence[Path], instead: str) -> None:
        if unused:
            cause = next((str(self.faults[path]) for path in unused if path in self.faults), None)
            remedy = (
                "To use a table of labels, give it in place of the folder; to use a split's list, give --split-file."
            )
            names = a_few(map(self.name, unused))
            message = f"{self.index.top.path} is read as {instead}, without {names}. {cause or remedy}"
            warnings.warn(message, DataWarning, stacklevel=2)

    def _read(self, path: Path) -> Table:
        if (suffix := path.suffix.lower()) in _UNREAD:
            raise DataError(f"{path} is a kind of table that gemd does not read. Save it as CSV.")
        if suffix in _JSON:
            return read_json_table(path, self.index)

        def is_known(cell: str) -> bool:
            return is_image_name(cell) or plain_name(cell) in self.class_names or bool(self.index.find(cell, path))

        if (table := read_table(path, is_known)).width > 1 or any(is_known(cells[0]) for _, cells in table.rows[:20]):
            return table
        return read_table(path, is_known, _spaced_cells)

    def _kin(self, path: Path) -> tuple[object, ...]:
        """Equal within a family. Tables that lie among their images are kin across folders."""
        folder, named = self.index.home(path), split_name(path.stem)
        parts = Path(self.name(path)).parent.parts
        among_images = bool(parts) and (folder.listing.images or folder.filled or split_in(parts))
        return len(parts) if among_images else parts, named.family if named else path.stem, path.suffix.lower()

    def _family(self, paths: list[Path]) -> Family:
        splits = splits_of(path.stem for path in paths)
        if splits:
            own = {
                path: splits.get(path.stem) or split_of(named.word)
                for path in paths
                if (named := split_name(path.stem))
            }
            return {path: split for path, split in own.items() if split}
        return {path: split_in(Path(self.name(path)).parent.parts) for path in paths}

    def _rank(self, family: Family) -> tuple[int, ...]:
        path = next(iter(family))
        suffix, depth = path.suffix.lower(), self.name(path).count("/")
        if named := split_name(path.stem):
            return (
                0,
                any(map(str.isalpha, named.family)),
                0 if suffix == ".json" else 1 if suffix in _TABLES else 2,
                depth,
            )
        return 1 if _LABELS.search(path.stem) else 2, depth


def _found(top: Folder) -> Iterator[Path]:
    for folder in top.below():
        stems = {name.rpartition(".")[0] for name in folder.listing.images} if folder.listing.others else set()
        paths = [folder.path / name for name in folder.listing.others if name.lower().endswith(TABLE_SUFFIXES)]
        paths = [path for path in paths if path.stem not in stems and not _PROSE.match(path.name)]
        yield from (
            path for path in paths if len(paths) <= _MOST_TEXTS or split_name(path.stem) or _LABELS.search(path.stem)
        )


def chosen_lists(split_file: Path | None) -> list[Path] | None:
    """The lists that `--split-file` means, unless it is a JSON object of class names: a folder's, or one's family."""
    if split_file is None or not split_file.exists():
        return None
    if split_file.is_dir():
        if not (paths := _split_lists(split_file.iterdir())):
            raise DataError(f"{split_file} holds no lists such as train.txt and test.txt.")
        return paths
    text = read_text(split_file).lstrip()
    if (
        text[:1] in "{["
        and not any(f'{suffix}"' in text.lower() for suffix in IMAGE_SUFFIXES)
        and not split_of(split_file.stem)
    ):
        return None
    if (named := split_name(split_file.stem)) is None:
        return [split_file]
    paths = _split_lists(split_file.parent.glob(f"*{split_file.suffix}"))
    return [path for path in paths if (own := split_name(path.stem)) and own.family == named.family] or [split_file]


def _split_lists(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        path
        for path in paths
        if path.suffix.lower() in TABLE_SUFFIXES and path.name[0] != "." and split_name(path.stem)
    )


def _spaced_cells(line: str) -> list[str]:
    """A list in Caffe's form: a file's name, which may hold spaces, then numbers or a class's name."""
    name, rest = match.groups("") if (match := _NAME_THEN_CELLS.fullmatch(line.strip())) else ("", "")
    return [name, *(rest.split() if re.fullmatch(r"[-\d\s.]*", rest) else [rest])]
