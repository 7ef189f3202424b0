"""`gemd data`: what a dataset holds, and what is wrong with it."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from statistics import median_low
from typing import TYPE_CHECKING

from gemd_plugin.cli.data_options import add_reading_arguments, read_options
from gemd_plugin.data.read_options import ReadOptions
from gemd_plugin.errors import DataError
from gemd_plugin.files import PathLike
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, plain_text, say

if TYPE_CHECKING:
    from gemd_plugin.data.source import ImageSet
    from gemd_plugin.inspection.copies import Findings, ImageInSet

_MAX_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a folder, a table, an .npz or .safetensors file, or hf://OWNER/NAME")
    add("--out", default="contact-sheet.png", metavar="FILE", help="a PNG of sample images; default: %(default)s")
    add("--no-sheet", dest="out", action="store_const", const=None, help="do not write that PNG")
    add("--split-file", metavar="FILE", help="a JSON file of each split's classes, a list, or a folder of lists")
    add_reading_arguments(parser)
    add("--images-per-class", type=int, metavar="N", help="check at most N images of each class; default: all")
    add("--all", action="store_true", help=f"list every class and finding, and not only {_MAX_LINES} of each kind")
    add("--quiet", action="store_true", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from gemd_plugin.data.subset import limit_images
    from gemd_plugin.inspection.contact_sheet import CONTACT_SHEET, write_contact_sheet
    from gemd_plugin.inspection.copies import check_images

    if arguments.out and not arguments.out.lower().endswith(".png"):
        raise ValueError(f"The contact sheet is a PNG, so --out must end in .png, unlike {arguments.out}.")
    sets, errors = _open_splits(arguments.data, arguments.split_file, read_options(arguments))
    check_outputs(Output(arguments.out, CONTACT_SHEET), inputs=[arguments.data, arguments.split_file])
    checked = sets
    if arguments.images_per_class is not None:
        checked = [limit_images(images, arguments.images_per_class) for images in sets]
    max_lines = None if arguments.all else _MAX_LINES

    for images in sets:
        say(images.summary())
    say("")
    _print_class_sizes(sets, max_lines)
    if arguments.out:
        write_contact_sheet(sets, arguments.out)
        note(f"Wrote {arguments.out}")

    findings = check_images(checked, progress=not arguments.quiet)
    say(f"\nChecked {sum(sum(images.class_sizes) for images in checked):,} images.")
    _print_findings(findings, max_lines, several_splits=len(sets) > 1)
    for error in errors:
        note(f"gemd: error: {error}")
    return 1 if errors else 0


def _open_splits(data: PathLike, split_file: str | None, reading: ReadOptions) -> tuple[list[ImageSet], list[str]]:
    """Return the splits that can be opened, and the error messages of the others."""
    from gemd_plugin.data.source import EmptySplitError
    from gemd_plugin.opening import as_image_set

    sets, errors = [], []
    for split in ("train", "valid", "test"):
        try:
            images = as_image_set(data, split, split_file, reading=reading)
        except EmptySplitError:
            continue
        except DataError as error:
            errors.append(str(error))
            continue
        sets.append(images)
        if images.unsplit:  # every split would hold the same images
            break
    if not sets:
        if errors:
            raise DataError(errors[0])
        sets = [as_image_set(data, "all", split_file, reading=reading)]
    return sets, list(dict.fromkeys(errors))


def _print_class_sizes(sets: Sequence[ImageSet], max_lines: int | None) -> None:
    """Print a row for each class and a column for each split. Of many classes, show the smallest and the largest."""
    split_sizes = [dict(zip(images.class_names, map(int, images.class_sizes), strict=True)) for images in sets]
    names = list(dict.fromkeys(name for sizes in split_sizes for name in sizes))

    def class_row(name: str) -> list[str]:
        return [plain_text(name), *(f"{sizes[name]:,}" if name in sizes else "-" for sizes in split_sizes)]

    rows = [["Class", *("images" if images.unsplit else images.split for images in sets)]]
    if max_lines is None or len(names) <= max_lines:
        rows += map(class_row, names)
    else:
        names.sort(key=lambda name: sum(sizes.get(name, 0) for sizes in split_sizes))
        half = max_lines // 2
        rows += map(class_row, names[:half])
        rows.append([f"... {len(names) - 2 * half:,} more, which --all lists"])
        rows += map(class_row, names[-half:])
        rows.append(["(fewest)", *(f"{min(sizes.values()):,}" for sizes in split_sizes)])
        rows.append(["(median)", *(f"{median_low(sizes.values()):,}" for sizes in split_sizes)])
        rows.append(["(most)", *(f"{max(sizes.values()):,}" for sizes in split_sizes)])
    width = max(len(row[0]) for row in rows)
    for name, *cells in rows:
        say((name.ljust(width) + "".join(cell.rjust(10) for cell in cells)).rstrip())


def _print_findings(findings: Findings, max_lines: int | None, *, several_splits: bool) -> None:
    within = [_group_text(group, " = ") for group in findings.copies if not _crosses_splits(group)]
    across = [_group_text(group, " = ") for group in findings.copies if _crosses_splits(group)]
    lookalikes = [_group_text(group, " ~ ") for group in findings.lookalikes]
    _print_list("Unreadable files", findings.unreadable, max_lines)
    if findings.unfaithful:
        _print_list("Images that are not read faithfully", findings.unfaithful, max_lines)
    _print_list("Duplicates within a split", within, max_lines)
    if several_splits:
        _print_list("Duplicates across splits", across, max_lines)
    _print_list("Look-alikes, as from resizing or saving again", lookalikes, max_lines)


def _crosses_splits(group: Sequence[ImageInSet]) -> bool:
    return len({image.images.split for image in group}) > 1


def _group_text(group: Sequence[ImageInSet], separator: str) -> str:
    shown = group[:_MAX_LINES]
    if _crosses_splits(group):
        text = separator.join(f"{image.name} ({image.images.split})" for image in shown)
    else:
        text = separator.join(image.name for image in shown)
    if len(group) > len(shown):
        text += f" and {len(group) - len(shown):,} more"
    classes = {image.class_name for image in group}
    if len(classes) > 1:
        text += f", in {len(classes)} different classes"
    return text


def _print_list(title: str, lines: Sequence[str], max_lines: int | None) -> None:
    count = f"{len(lines):,}" if lines else "none"
    say(f"{title}: {count}")
    for line in lines[:max_lines]:
        say(f"  {plain_text(line)}")
    if max_lines is not None and len(lines) > max_lines:
        say(f"  ... {len(lines) - max_lines:,} more, which --all lists")
