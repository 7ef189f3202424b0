"""`gemd data`: what a dataset holds, and what is wrong with it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from statistics import median_low
from typing import TYPE_CHECKING

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, plain_text, say

if TYPE_CHECKING:
    from gemd_plugin.data.source import ImageSet
    from gemd_plugin.inspection.copies import Member

_MOST_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder, whose layout is detected, or a table of labels")
    add("--out", default="contact-sheet.png", metavar="FILE", help="the contact sheet, a PNG; default: %(default)s")
    add("--no-sheet", dest="out", action="store_const", const=None, help="write no contact sheet")
    add("--split-file", metavar="FILE", help="the class names of each split, or a split's list, or a folder of lists")
    add_table_arguments(parser)
    add("--images-per-class", type=int, metavar="N", help="check at most this many of each class; default: all")
    add("--all", action="store_true", help=f"list every class and finding, and not only {_MOST_LINES} of each kind")
    add("--quiet", action="store_true", help="no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from gemd_plugin.data.subset import limit_images
    from gemd_plugin.inspection.contact_sheet import CONTACT_SHEET, write_contact_sheet
    from gemd_plugin.inspection.copies import check_images

    if arguments.out and not arguments.out.lower().endswith(".png"):
        raise ValueError(f"The contact sheet is a PNG, so --out must end in .png, unlike {arguments.out}.")
    sets, faults = _open_splits(located(arguments, arguments.data), arguments.split_file)
    check_outputs(Output(arguments.out, CONTACT_SHEET), inputs=[arguments.data, arguments.split_file])
    limit, most = arguments.images_per_class, None if arguments.all else _MOST_LINES
    checked = sets if limit is None else [limit_images(images, limit) for images in sets]
    for line in (*(images.summary() for images in sets), "", *_class_sizes(sets, most)):
        say(line)
    if arguments.out:
        write_contact_sheet(sets, arguments.out)
        note(f"Wrote {arguments.out}")

    found = check_images(checked, not arguments.quiet)
    say(f"\nChecked {sum(sum(images.class_sizes) for images in checked):,} images.")
    _list("Unreadable files", found.unreadable, most)
    across = [group for group in found.copies if len({member.images.split for member in group}) > 1]
    within = [group for group in found.copies if len({member.images.split for member in group}) == 1]
    _list("Duplicates within a split", [_copies(group) for group in within], most)
    if len(sets) > 1:
        _list("Duplicates across splits", [_copies(group) for group in across], most)
    _list("Look-alikes, as from resizing or saving again", [_copies(group, " ~ ") for group in found.lookalikes], most)
    for fault in faults:
        note(f"gemd: error: {fault}")
    return int(bool(faults))


def _open_splits(data: PathLike, split_file: str | None) -> tuple[list[ImageSet], list[str]]:
    """The splits that open, and why the others do not."""
    from gemd_plugin.data.source import EmptySplitError
    from gemd_plugin.plugins import open_dataset

    sets, faults = [], []
    for split in ("train", "valid", "test"):
        try:
            sets.append(open_dataset(data, split, split_file))
        except EmptySplitError:
            continue
        except DataError as error:
            faults.append(str(error))
            continue
        if sets[-1].unsplit:
            break
    if faults and not sets:
        raise DataError(faults[0])
    return sets or [open_dataset(data, "all", split_file)], list(dict.fromkeys(faults))


def _class_sizes(sets: Sequence[ImageSet], most: int | None) -> list[str]:
    """A table of classes by splits. A long one keeps the smallest and the largest classes."""
    sizes = [dict(zip(images.class_names, map(int, images.class_sizes), strict=True)) for images in sets]
    names = list(dict.fromkeys(name for own in sizes for name in own))
    rows = [[plain_text(name), *(f"{own[name]:,}" if name in own else "-" for own in sizes)] for name in names]
    if most and len(names) > most:
        order = sorted(range(len(names)), key=lambda row: sum(own.get(names[row], 0) for own in sizes))
        gap = [f"... {len(names) - most:,} more, which --all lists", *[""] * len(sets)]
        rows = [*(rows[row] for row in order[: most // 2]), gap, *(rows[row] for row in order[-most // 2 :])]
        for word, measure in (("fewest", min), ("median", median_low), ("most", max)):
            rows.append([f"({word})", *(f"{measure(list(own.values())):,}" for own in sizes)])  # type: ignore[operator]
    rows.insert(0, ["Class", *("images" if images.unsplit else images.split for images in sets)])
    width = max(len(row[0]) for row in rows)
    return [(row[0].ljust(width) + "".join(f"{cell:>10}" for cell in row[1:])).rstrip() for row in rows]


def _copies(group: Sequence[Member], sign: str = " = ") -> str:
    splits, classes = ({member.images.split for member in group}, {member.class_name for member in group})
    names = [member.name + f" ({member.images.split})" * (len(splits) > 1) for member in group[:_MOST_LINES]]
    more = f" and {len(group) - len(names):,} more" if len(group) > len(names) else ""
    return sign.join(names) + more + (f", in {len(classes)} different classes" if len(classes) > 1 else "")


def _list(title: str, lines: Sequence[str], most: int | None) -> None:
    say(f"{title}: {f'{len(lines):,}' if lines else 'none'}")
    for line in lines[:most]:
        say(f"  {plain_text(line)}")
    if most and len(lines) > most:
        say(f"  ... {len(lines) - most:,} more, which --all lists")
