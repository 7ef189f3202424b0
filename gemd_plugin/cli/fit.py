"""`gemd fit`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from gemd_plugin.errors import DataError
from gemd_plugin.files import check_writable


def add_model_arguments(group: Any) -> None:
    """What `gemd explain` takes too."""
    add = group.add_argument
    add("--backbone", metavar="NAME", help="a timm name; default: facebook/dinov2-small")
    add("--checkpoint", metavar="FILE", help="trained weights or a run's folder, instead of --backbone")
    add("--image-size", type=int, metavar="N", help="default: the backbone's own")
    add("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")


def refuse_model_arguments(arguments: argparse.Namespace, file: str) -> None:
    for name in ("head", "backbone", "checkpoint", "image_size"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"{file} holds its own model, so --{name.replace('_', '-')} cannot apply. Leave it out.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="one sub-folder of photos per class")
    add("--out", metavar="FILE", help="default: model.safetensors, or the file of --add-to")
    add("--add-to", metavar="FILE", help="a fitted classifier that gains these photos and classes")
    add("--folds", type=int, metavar="N", help="of the cross-validation; 0 skips it; default: 5")
    add("--quiet", action="store_true", help="no progress bar")
    model = parser.add_argument_group("model")
    model.add_argument(
        "--head",
        metavar="NAME",
        help="NAME or NAME:option=value,... (see `gemd heads`); default: the checkpoint's, or gemd_multi",
    )
    add_model_arguments(model)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.classifier.estimator import ImageClassifier

    out = Path(arguments.out or arguments.add_to or "model.safetensors").expanduser()
    _check_replaceable(out)
    if arguments.add_to:
        refuse_model_arguments(arguments, arguments.add_to)
        classifier = ImageClassifier.load(arguments.add_to, device=arguments.device)
    else:
        classifier = ImageClassifier(
            **{name: getattr(arguments, name) for name in ("backbone", "head", "checkpoint", "image_size", "device")}
        )
    if arguments.folds is not None:
        classifier.set_params(folds=arguments.folds)
    classifier.set_params(verbose=not arguments.quiet).partial_fit(arguments.folder).save(out)
    if arguments.quiet:
        print(classifier.report_)
    print(f"Wrote {out}", file=sys.stderr)


def _check_replaceable(out: Path) -> None:
    """A training run's result is called model.safetensors too, and costs far more than a classifier."""
    from gemd_plugin.classifier.storage import KIND
    from gemd_plugin.storage.tensor_files import file_kind

    check_writable(out)
    try:
        replaceable = not out.exists() or not out.stat().st_size or file_kind(out) == KIND
    except DataError:  # a damaged file, which fitting again is the remedy for
        replaceable = True
    if not replaceable:
        raise ValueError(f"{out} exists and is not a classifier, so it is not replaced. Choose another --out.")
