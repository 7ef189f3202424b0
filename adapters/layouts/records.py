"""Meta-Dataset's records: `dataset_spec.json` and a .tfrecords file for each class."""

from pathlib import Path

from gemd_plugin.adapters.meta_dataset.spec import SPEC_NAME
from gemd_plugin.adapters.request import Request
from gemd_plugin.adapters.splits import refuse_split_file
from gemd_plugin.data.source import ImageSet
from gemd_plugin.errors import DataError


def read(request: Request) -> ImageSet | None:
    for place in request.places():
        if (place / SPEC_NAME).exists():
            from gemd_plugin.adapters.meta_dataset.records import RecordSet

            refuse_split_file(place, request.split_file)
            return RecordSet(place, request.split)
        _refuse_records_without_spec(place)
    return None


def _refuse_records_without_spec(root: Path) -> None:
    old_spec = root / "dataset_spec.pkl"
    if old_spec.exists():
        raise DataError(
            f"{old_spec} is a spec in the old pickle format, which could run code and is never read. Put the "
            f"dataset's {SPEC_NAME} beside it: Meta-Dataset's repository has them under "
            "dataset_conversion/dataset_specs."
        )
    if any(root.glob("*.tfrecords")):
        raise DataError(
            f"{root} holds records but no {SPEC_NAME}, so its conversion or copy did not finish. Repeat it."
        )
    specs_below = [*root.glob(f"[!.]*/{SPEC_NAME}"), *root.glob(f"[!.]*/{old_spec.name}")]
    datasets = sorted({spec.parent.name for spec in specs_below})
    if datasets:
        raise DataError(
            f"{root} holds datasets of records: {', '.join(datasets)}. Give one, such as "
            f"{root / datasets[0]}, or all of them as {root / '*'}."
        )
