"""Finding, grouping and reading the files of a dataset that may be tables of labels or lists of a split."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from gemd_plugin.adapters.image_index import ImageIndex
from gemd_plugin.adapters.json_tables import read_json_table
from gemd_plugin.adapters.names import SPLITS, parse_split_name, plain_name, split_in_path, split_of, splits_of
from gemd_plugin.adapters.tree import Folder, absolute_path
from gemd_plugin.data.tables import Table, read_table
from gemd_plugin.data.text import read_text
from gemd_plugin.data.walk import IMAGE_SUFFIXES, is_image_name
from gemd_plugin.errors import DataError, DataWarning, a_few

_JSON_SUFFIXES = (".json", ".jsonl")
_CSV_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = (".txt", ".lst", ".list")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".mat")
TABLE_SUFFIXES = (*_JSON_SUFFIXES, *_CSV_SUFFIXES, *_TEXT_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
_MAX_TABLES_PER_FOLDER = 64  # a folder with more of these files probably has one for each image

_PROSE_NAMES = re.compile("read_?me|licen[sc]e|citation|~[$]", re.IGNORECASE)  # "~$" starts Excel's lock files
_PREDICTION_NAMES = re.compile("submission|prediction|result", re.IGNORECASE)
_LABEL_NAMES = re.compile("label|class|annot|truth", re.IGNORECASE)
_NAME_THEN_CELLS = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)(?:\s+(.*))?", re.IGNORECASE)

TableFamily = dict[Path, str | None]
"""Files that are read together, such as train.csv and test.csv. Each has the split that its name or folder gives."""


def is_standard_list(path: Path) -> bool:
    """Whether this is the list of a split in the format of Ravi and Larochelle (CSV) or of Chen et al. (JSON).

    Such a list is certainly meant to be read, so a fault in it is always an error.
    """
    keyword = {".csv": "filename", ".json": "image_names"}.get(path.suffix.lower())
    if keyword is None or split_of(path.stem) is None:
        return False
    return keyword in read_text(path).lower()


def files_to_read(family: TableFamily, used: Collection[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield (file, split) in the order of the splits. The caller adds each file that it can use to `used`.

    train.csv comes before train_labels.csv, which is then skipped if train.csv was used.
    """
    split_order = (None, *SPLITS)
    for path in sorted(family, key=lambda path: (split_order.index(family[path]), split_of(path.stem) is None)):
        split_is_done = any(split_of(other.stem) and family[other] == family[path] for other in used)
        if split_of(path.stem) or not split_is_done:
            yield path, family[path]


def is_about_splits(path: Path) -> bool:
    return parse_split_name(path.stem) is not None or "split" in path.stem.lower()


class TableFiles:
    """The files of a dataset that may be tables. Each is read at most once.

    Args:
        top: The dataset's folder.
        class_names: The names of its class folders, which a list of a split may hold.
        chosen: The files that the user named. Without them, the whole folder is searched.

    Attributes:
        faults: Why a file could not be used. The error is raised or shown only if no other file does the job.
    """

    def __init__(self, top: Folder, class_names: Collection[str], chosen: Sequence[Path] | None = None) -> None:
        self.index = ImageIndex(top)
        self.are_chosen = chosen is not None
        self.paths = list(_possible_tables(top) if chosen is None else chosen)
        self.class_names = set(map(plain_name, class_names))
        self.faults = {
            path: DataError(f"{path} is named like a model's answers. To use it, give it in place of the folder.")
            for path in self.paths
            if self._holds_predictions(path)
        }
        self._tables: dict[Path, Table] = {}

    def name(self, path: Path) -> str:
        """Return the path from the dataset's folder."""
        return self.index.relative(absolute_path(path).as_posix())

    def ranked_families(self) -> list[list[TableFamily]]:
        """Return groups of equally likely families. The group that is most likely to be meant comes first."""
        relatives: dict[tuple[object, ...], list[Path]] = {}
        for path in self.paths:
            if not self._holds_predictions(path):
                relatives.setdefault(self._family_key(path), []).append(path)
        families = [self._with_splits(paths) for paths in relatives.values()]
        families = sorted((family for family in families if family), key=self._rank)
        return [list(group) for _, group in groupby(families, self._rank)]

    def read(self, path: Path) -> Table | None:
        """Return the table, or `None` after adding the reason to `faults`."""
        if path not in self._tables and path not in self.faults:
            try:
                self._tables[path] = self._read(path)
            except DataError as error:
                if is_standard_list(path):
                    raise
                self.faults[path] = error
        return self._tables.get(path)

    def lists_images(self, path: Path) -> bool:
        """Whether the first rows of a file name an image."""
        table = self.read(path)
        if table is None:
            return False
        cells = [cell for _, row in table.rows[:20] for cell in row[:50]]
        return any(is_image_name(cell) or (not cell.isdigit() and self.index.find(cell, path)) for cell in cells)

    def unused(self, used: Collection[Path]) -> list[Path]:
        """Return the files that are not in `used`, but whose name or content looks like a table or a split's list."""
        used = set(map(absolute_path, used))
        table_suffixes = (*_CSV_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
        return [
            path
            for path in self.paths
            if absolute_path(path) not in used
            and (path.suffix.lower() in table_suffixes or is_about_splits(path) or self.lists_images(path))
        ]

    def warn_of_unused(self, unused: Sequence[Path], layout: str) -> None:
        if not unused:
            return
        remedy = "To use a table of labels, give it in place of the folder; to use a split's list, give --split-file."
        faults = [self.faults[path] for path in unused if path in self.faults]
        names = a_few(map(self.name, unused))
        message = f"{self.index.top.path} is read as {layout}, without {names}. {faults[0] if faults else remedy}"
        warnings.warn(message, DataWarning, stacklevel=2)

    def _holds_predictions(self, path: Path) -> bool:
        return not self.are_chosen and _PREDICTION_NAMES.search(path.stem) is not None

    def _read(self, path: Path) -> Table:
        if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise DataError(f"{path} is a kind of table that gemd does not read. Save it as CSV.")
        if path.suffix.lower() in _JSON_SUFFIXES:
            return read_json_table(path, self.index)

        def is_image_or_class(cell: str) -> bool:
            return is_image_name(cell) or plain_name(cell) in self.class_names or bool(self.index.find(cell, path))

        table = read_table(path, is_image_or_class)
        if table.width > 1 or any(is_image_or_class(cells[0]) for _, cells in table.rows[:20]):
            return table
        return read_table(path, is_image_or_class, _cut_at_spaces)

    def _family_key(self, path: Path) -> tuple[object, ...]:
        """Files form a family if they have the same place, the same name apart from the split, and the same suffix."""
        folders = Path(self.name(path)).parent.parts
        place: object = folders
        # train/labels.csv and test/labels.csv lie in different folders, so among images only the depth must match.
        if folders and (self.index.folder_of(path).has_images or split_in_path(folders)):
            place = len(folders)
        parsed = parse_split_name(path.stem)
        return place, parsed.family if parsed else path.stem, path.suffix.lower()

    def _with_splits(self, paths: list[Path]) -> TableFamily:
        """Give each file the split in its name. If no name has one, give it the split of its folder."""
        splits = splits_of(path.stem for path in paths)
        if not splits:
            return {path: split_in_path(Path(self.name(path)).parent.parts) for path in paths}
        family: TableFamily = {}
        for path in paths:
            parsed = parse_split_name(path.stem)
            if parsed and (split := splits.get(path.stem) or split_of(parsed.word)):
                family[path] = split
        return family

    def _rank(self, family: TableFamily) -> tuple[int, ...]:
        """Sort the lists of splits first, then files named like labels, then the rest. Nearer files break a tie."""
        path = next(iter(family))
        depth = self.name(path).count("/")
        parsed = parse_split_name(path.stem)
        if parsed is None:
            return (1 if _LABEL_NAMES.search(path.stem) else 2), depth
        name_rank = 0 if parsed.is_plain else 1
        format_rank = {".json": 0, ".csv": 1, ".tsv": 1}.get(path.suffix.lower(), 2)
        return 0, name_rank, format_rank, depth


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


def chosen_lists(split_file: Path | None) -> list[Path] | None:
    """Return the lists that `--split-file` stands for: all those in a folder, or one list and its family.

    Return `None` if there is no such file, or if it is a JSON split file of class names.
    """
    if split_file is None or not split_file.exists():
        return None
    if split_file.is_dir():
        paths = _named_after_splits(split_file.iterdir())
        if not paths:
            raise DataError(f"{split_file} holds no lists such as train.txt and test.txt.")
        return paths

    text = read_text(split_file).lstrip().lower()
    looks_like_json = text[:1] in ("{", "[", "")
    lists_images = any(f'{suffix}"' in text for suffix in IMAGE_SUFFIXES)
    if looks_like_json and not lists_images and not split_of(split_file.stem):
        return None
    chosen = parse_split_name(split_file.stem)
    if chosen is None:
        return [split_file]
    siblings = _named_after_splits(split_file.parent.glob(f"*{split_file.suffix}"))
    family = [path for path in siblings if (parsed := parse_split_name(path.stem)) and parsed.family == chosen.family]
    return family or [split_file]


def _named_after_splits(paths: Iterable[Path]) -> list[Path]:
    visible = [path for path in paths if not path.name.startswith(".")]
    return sorted(path for path in visible if path.suffix.lower() in TABLE_SUFFIXES and parse_split_name(path.stem))


def _cut_at_spaces(line: str) -> list[str]:
    """Cut a line in Caffe's format: a file's name, which may hold spaces, and then numbers or a class name."""
    match = _NAME_THEN_CELLS.fullmatch(line.strip())
    name, rest = match.groups("") if match else ("", "")
    only_numbers = re.fullmatch(r"[-\d\s.]*", rest)
    return [name, *rest.split()] if only_numbers else [name, rest]
