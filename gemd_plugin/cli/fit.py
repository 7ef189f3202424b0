"""`gemd fit`."""

import argparse
from typing import Any

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.files import locked
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

MODEL_SETTINGS = ("backbone", "checkpoint", "image_size", "crop")


def add_model_arguments(group: Any) -> None:
    """What `gemd explain` takes too."""
    add = group.add_argument
    add("--backbone", metavar="NAME", help="a timm name, a folder or a file of weights; default: facebook/dinov2-small")
    add("--checkpoint", metavar="FILE", help="trained weights or a run's folder, instead of --backbone")
    add("--image-size", type=int, metavar="N", help="default: the backbone's own; smaller is faster")
    add("--crop", action="store_true", help="see a square from the centre of each photo, and not the whole photo")
    add_device_argument(group)


def add_device_argument(group: Any) -> None:
    group.add_argument("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")


def refuse_model_arguments(arguments: argparse.Namespace, file: str) -> None:
    for name in ("head", *MODEL_SETTINGS):
        if getattr(arguments, name) not in (None, False):
            raise ValueError(f"{file} holds its own model, so --{name.replace('_', '-')} cannot apply. Leave it out.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DATA", help="class folders, or any layout of gemd eval; of train and test parts, the first")
    add("--out", metavar="FILE", help="default: model.safetensors, or the file of --add-to")
    add("--add-to", metavar="FILE", help="a fitted classifier that gains these photos and classes")
    add("--unlabelled", nargs="+", action="extend", metavar="FOLDER",
        help="more photos to learn from, without labels and mostly of the same classes")  # fmt: skip
    add("--folds", type=int, metavar="N", help="of the cross-validation; 0 skips it; default: 5")
    add("--quiet", action="store_true", help="no progress bar")
    add_table_arguments(parser)
    model = parser.add_argument_group("model")
    model.add_argument(
        "--head",
        metavar="NAME",
        help="NAME or NAME:option=value,... (see `gemd heads`); default: the checkpoint's, or gemd_multi",
    )
    add_model_arguments(model)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.labels import as_classes, labelled_photos
    from gemd_plugin.classifier.storage import CLASSIFIER

    out, verbose = arguments.out or arguments.add_to or "model.safetensors", not arguments.quiet and "progress"
    if arguments.add_to:
        refuse_model_arguments(arguments, arguments.add_to)
    inputs = [arguments.folder, arguments.checkpoint, arguments.backbone]
    check_outputs(Output(out, CLASSIFIER), inputs=inputs, announce=out != arguments.add_to)
    with locked(out):
        if arguments.add_to:
            classifier = ImageClassifier.load(arguments.add_to, device=arguments.device)
        else:
            classifier = ImageClassifier(
                **{name: getattr(arguments, name) for name in ("head", "device", *MODEL_SETTINGS)}
            )
        if arguments.folds is not None:
            classifier.set_params(folds=arguments.folds)
        photos, labels = labelled_photos(located(arguments, arguments.folder), None, "fit", show=True)
        labels = as_classes(labels, classifier.classes_.tolist()) if arguments.add_to else labels
        classifier.set_params(verbose=verbose).partial_fit(photos, labels, unlabelled=arguments.unlabelled).save(out)
    say(classifier.report_)
    note(f"Wrote {out}")
