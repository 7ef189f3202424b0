"""Finding, grouping and reading the files of a dataset that may be tables of labels or lists of a split."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from gemd_plugin.adapters.hugging_face.shards import read_rows_of_parquet
from gemd_plugin.adapters.names import SPLITS, parse_split_name, split_in_path, split_of, splits_of
from gemd_plugin.adapters.tables import label_studio
from gemd_plugin.adapters.tables.columns import with_row_names
from gemd_plugin.adapters.tables.image_index import ImageIndex
from gemd_plugin.adapters.tables.json_tables import read_json_table, table_of_objects
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.class_names import plain_name
from gemd_plugin.data.tables import ColumnError, Table, read_table
from gemd_plugin.data.text import read_text
from gemd_plugin.data.walk import IMAGE_SUFFIXES, is_image_name
from gemd_plugin.errors import DataError

T = TypeVar("T")

_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".mat")
_SURELY_TABLES = (".csv", ".tsv", ".parquet", *_UNSUPPORTED_SUFFIXES)
TABLE_SUFFIXES = (*_SURELY_TABLES, ".json", ".jsonl", ".txt", ".lst", ".list")
_MAX_TABLES_PER_FOLDER = 64  # a folder with more of these files probably has one for each image

_PROSE_NAMES = re.compile("read_?me|licen[sc]e|citation|~[$]", re.IGNORECASE)  # "~$" starts Excel's lock files
_PREDICTION_NAMES = re.compile("submission|prediction|result", re.IGNORECASE)
_LABEL_NAMES = re.compile("label|class|annot|truth", re.IGNORECASE)
_NAME_THEN_CELLS = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE)

Family = dict[Path, str | None]
"""Files that are read together, such as train.csv and test.csv. Each has the split that its name or folder gives."""


def is_standard_list(path: Path) -> bool:
    """Whether this is the list of a split in the format of Ravi and Larochelle (CSV) or of Chen et al. (JSON).

    Such a list is certainly meant to be read, so a fault in it is always an error.
    """
    keyword = {".csv": "filename", ".json": "image_names"}.get(path.suffix.lower())
    return keyword is not None and split_of(path.stem) is not None and keyword in read_text(path).lower()


class TableFiles:
    """The files of a dataset that may be tables. Each is read at most once.

    Args:
        class_names: The names of the dataset's classes, which a list of a split may hold.
        chosen: The files that the user named. Without them, the whole folder is searched.

    Attributes:
        faults: Why a file could not be used. The error is raised or shown only if no other file does the job.
    """

    def __init__(self, index: ImageIndex, class_names: Collection[str], chosen: Sequence[Path] | None = None) -> None:
        self.index = index
        self.are_chosen = chosen is not None
        self.paths = list(_possible_tables(index.top) if chosen is None else chosen)
        self.class_names = set(map(plain_name, class_names))
        self.faults: dict[Path, DataError] = {}
        self._tables: dict[Path, Table | None] = {}

    def name(self, path: Path) -> str:
        """Return the path from the dataset's folder."""
        return self.index.relative(absolute_path(path).as_posix())

    def tiers(self) -> list[list[Family]]:
        """Group the families by their names: like `train`, like `train1`, like `labels`, and all others."""
        relatives: dict[object, list[Path]] = {}
        for path in self.paths:
            relatives.setdefault(self._family_key(path), []).append(path)
        tiers: list[list[Family]] = [[], [], [], []]
        for paths in relatives.values():
            parsed = parse_split_name(paths[0].stem)
            if parsed and splits_of(path.stem for path in paths):
                tier = 1 if parsed.family else 0
            else:
                tier = 2 if _LABEL_NAMES.search(paths[0].stem) else 3
            tiers[tier].append(self._with_splits(paths))
        return tiers

    def read_family(self, family: Family, read: Callable[[Table, str | None], T | None]) -> dict[Path, T]:
        """Call `read(table, split)` for each file, and keep the answers. An error goes to `faults`.

        train_labels.csv is skipped if train.csv gives an answer.
        """
        answers: dict[Path, T] = {}
        done = set()
        for path in sorted(family, key=lambda path: ((None, *SPLITS).index(family[path]), not split_of(path.stem))):
            table = None if family[path] in done and not split_of(path.stem) else self.read(path)
            try:
                if table is not None and (answer := read(table, family[path])):
                    answers[path] = answer
                    done |= {split_of(path.stem)} - {None}
            except DataError as error:
                self.faults[path] = error
        return answers

    def read(self, path: Path) -> Table | None:
        """Return the table, or `None` after adding the reason to `faults`."""
        if path not in self._tables:
            try:
                self._tables[path] = label_studio.tidy(self._read(path), self.index)
            except DataError as error:
                self._tables[path], self.faults[path] = None, error
        return self._tables[path]

    def lists_images(self, path: Path) -> bool:
        """Whether the first rows of a file name an image."""
        table = self.read(path)
        if table is None:
            return False
        of_ids = [column for group in table.usual("path") for column in group]
        for _, row in table.rows[:20]:
            for column, cell in enumerate(row[:50]):
                if is_image_name(cell) or ((column in of_ids or not cell.isdigit()) and self.index.find(cell, path)):
                    return True
        return False

    def unused(self, used: Collection[Path] = ()) -> list[Path]:
        """Return the files that are not in `used`, but whose name or content looks like a table or a split's list."""
        used = set(map(absolute_path, used))
        return [
            path
            for path in self.paths
            if absolute_path(path) not in used
            and (path.suffix.lower() in _SURELY_TABLES or is_about_splits(path) or self._was_tried_as_table(path))
        ]

    def _was_tried_as_table(self, path: Path) -> bool:
        is_json_of_labels = path.suffix.lower() == ".json" and path.stem.lower() in ("labels", "annotations")
        return is_json_of_labels or isinstance(self.faults.get(path), ColumnError) or self.lists_images(path)

    def _read(self, path: Path) -> Table:
        suffix = path.suffix.lower()
        if not self.are_chosen and _PREDICTION_NAMES.search(path.stem):
            raise DataError(
                f"{path} is named like a model's answers. If its labels are true, give it in place of the folder."
            )
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise DataError(f"{path} is a kind of table that gemd does not read. Save it as CSV.")
        if suffix == ".parquet":
            return table_of_objects(path, read_rows_of_parquet(path))
        if suffix in (".json", ".jsonl"):
            return read_json_table(path, self.index)

        def is_image_or_class(cell: str) -> bool:
            return is_image_name(cell) or plain_name(cell) in self.class_names or bool(self.index.find(cell, path))

        table = read_table(path, is_image_or_class)
        if suffix not in _SURELY_TABLES and (paths := self._as_list_of_paths(path)):
            return paths
        if table.width == 1 and not any(is_image_or_class(cells[0]) for _, cells in table.rows[:20]):
            table = read_table(path, is_image_or_class, _cut_at_spaces)
        return with_row_names(table, self.index)

    def _as_list_of_paths(self, path: Path) -> Table | None:
        """Read a list of paths whole, if its commas and semicolons are part of the files' names."""
        rows = [(number, [line.strip()]) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
        with_separator = next((line for _, [line] in rows if re.search("[,;|]", line)), "")
        is_part_of_name = any(re.search("[,;|]", file) for file in self.index.find(with_separator, path))
        return Table(path, [], rows) if is_part_of_name and all(is_image_name(line) for _, [line] in rows) else None

    def _family_key(self, path: Path) -> object:
        """Files form a family if they have the same place, the same name apart from the split, and the same suffix."""
        folders = Path(self.name(path)).parent.parts
        # may/labels.csv and june/labels.csv label the images beside them, so there only the depth must match.
        among_images = self.index.folder_of(path).has_images or split_in_path(folders)
        place = len(folders) if among_images else tuple(map(_without_split, folders))
        return place, _without_split(path.stem), path.suffix.lower()

    def _with_splits(self, paths: list[Path]) -> Family:
        """Give each file the split in its name. If no name has one, give it the split of its folder."""
        splits = splits_of(path.stem for path in paths)
        if not splits:
            return {path: split_in_path(Path(self.name(path)).parent.parts) for path in paths}
        words = {path: parsed.word for path in paths if (parsed := parse_split_name(path.stem))}
        return {path: split for path, word in words.items() if (split := splits.get(path.stem) or split_of(word))}


def is_about_splits(path: Path) -> bool:
    return parse_split_name(path.stem) is not None or "split" in path.stem.lower()


def chosen_lists(split_file: Path | None) -> list[Path] | None:
    """Return the lists that `--split-file` stands for: all those in a folder, or one list and its family.

    Return `None` if there is no such file, or if it is a JSON split file of class names.
    """
    if split_file is None or not split_file.exists():
        return None
    folder = split_file if split_file.is_dir() else split_file.parent
    tables = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in TABLE_SUFFIXES)
    lists = [path for path in tables if parse_split_name(path.stem)]
    if split_file.is_dir():
        if not lists:
            raise DataError(f"{split_file} holds no lists such as train.txt and test.txt.")
        return lists
    text = read_text(split_file).lstrip().lower()
    lists_images = any(f'{suffix}"' in text for suffix in IMAGE_SUFFIXES)
    if text[:1] in ("{", "[", "") and not lists_images and not split_of(split_file.stem):
        return None
    name = _without_split(split_file.stem), split_file.suffix
    return [path for path in lists if (_without_split(path.stem), path.suffix) == name] or [split_file]


def _without_split(name: str) -> object:
    parsed = parse_split_name(name)
    return parsed.family if parsed else name


def _possible_tables(top: Folder) -> Iterator[Path]:
    for folder in top.walk():
        paths = [folder.path / name for name in folder.listing.others if name.lower().endswith(TABLE_SUFFIXES)]
        if not paths:
            continue
        image_stems = {name.rpartition(".")[0] for name in folder.listing.images}  # 1.txt only describes 1.jpg
        paths = [path for path in paths if path.stem not in image_stems and not _PROSE_NAMES.match(path.name)]
        if len(paths) > _MAX_TABLES_PER_FOLDER:
            paths = [path for path in paths if parse_split_name(path.stem) or _LABEL_NAMES.search(path.stem)]
        yield from paths


def _cut_at_spaces(line: str) -> list[str]:
    """Cut a line without separators: a file's name, and then numbers, a class name, or columns that spaces align."""
    match = _NAME_THEN_CELLS.fullmatch(line.strip())
    name, rest = match.groups("") if match else ("", "")
    if re.fullmatch(r"[-\d\s.]*", rest):
        return [name, *rest.split()]
    return [name, *filter(None, re.split(r"\s{2,}|^(-?\d*\.\d+)\s+", rest))]
