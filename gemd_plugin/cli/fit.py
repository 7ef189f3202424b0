"""`gemd fit`, and the model flags that other commands share with it."""

import argparse
from typing import Any

from gemd_plugin.cli.data_options import add_reading_arguments, read_options
from gemd_plugin.files import locked
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, say

BACKBONE_HELP = (
    "a name of timm or Hugging Face, a folder or file of weights, or package.module:function; FIRST+SECOND joins "
    "backbones, and SECOND@128 gives one its own image size"
)
MODEL_SETTINGS = ("backbone", "checkpoint", "image_size", "crop", "views")


def add_model_arguments(group: Any) -> None:
    """Add a flag for each of `MODEL_SETTINGS`, and --device."""
    add = group.add_argument
    default = "facebook/dinov2-small+resnet18.a1_in1k@128, or only the first for a head that reads one backbone"
    add("--backbone", metavar="NAME", help=f"{BACKBONE_HELP}; default: {default}")
    add("--checkpoint", metavar="FILE", help="trained weights or a run's folder, instead of --backbone")
    add("--image-size", type=int, metavar="N", help="the side in pixels; smaller is faster; default: the backbone's")
    add("--crop", action="store_true", help="use a square from the centre of each photo, and not the whole photo")
    add("--views", nargs="+", action="extend", metavar="KIND",
        help="average each photo with changed copies: mirror adds 1 copy, zoom 2, shift 4 and turn 2")  # fmt: skip
    add_device_argument(group)


def add_own_backbone_argument(group: Any) -> None:
    text = "package.module:function, if the classifier was fitted on your own network"
    group.add_argument("--backbone", metavar="FUNCTION", help=text)


def add_device_argument(group: Any) -> None:
    group.add_argument("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")


def refuse_model_arguments(arguments: argparse.Namespace, file: str) -> None:
    """Raise a ValueError if a flag chooses a model, although the model comes from the classifier in `file`."""
    for name in ("head", *MODEL_SETTINGS):
        if getattr(arguments, name) not in (None, False) and name != "backbone":  # loading checks that one
            raise ValueError(f"{file} holds its own model, so --{name.replace('_', '-')} cannot apply. Leave it out.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DATA",
        help="class folders, or any layout of gemd eval; of train and test images, the train ones")  # fmt: skip
    add("--out", metavar="FILE", help="the classifier to write; default: model.safetensors, or the file of --add-to")
    add("--add-to", metavar="FILE", help="add these photos and classes to a classifier that was fitted before")
    add("--unlabelled", nargs="+", action="extend", metavar="FOLDER",
        help="more photos to learn from, without labels and mostly of the same classes")  # fmt: skip
    add("--folds", type=int, metavar="N", help="the number of cross-validation folds, or 0 for none; default: 5")
    add("--compare", action="store_true",
        help="cross-validate five models from small to most accurate, and the one that your flags choose; with --out, "
        "write the model of your flags; not with --add-to or --unlabelled")  # fmt: skip
    add("--quiet", action="store_true", help="no progress bar")
    add("--split-file", metavar="FILE", help="a list such as train1.txt, or a folder of lists, that splits the images")
    add_reading_arguments(parser)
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

    if arguments.add_to:
        refuse_model_arguments(arguments, arguments.add_to)
    if arguments.compare:
        _check_comparison(arguments)
    out = arguments.out or arguments.add_to or (None if arguments.compare else "model.safetensors")
    inputs = [arguments.folder, arguments.checkpoint, arguments.backbone, arguments.split_file]
    check_outputs(Output(out, CLASSIFIER), inputs=inputs, announce=out != arguments.add_to)
    photos, labels = labelled_photos(arguments.folder, None, "fit", True, read_options(arguments), arguments.split_file)

    given = {name: getattr(arguments, name) for name in ("head", *MODEL_SETTINGS)}
    settings = {name: value for name, value in given.items() if value is not None and value is not False}
    common = {"device": arguments.device, "verbose": False if arguments.quiet else "progress"}  # we print the report
    folds = {} if arguments.folds is None else {"folds": arguments.folds}
    classifier = _compare(settings, photos, labels, common | folds) if arguments.compare else None
    if out is None:
        return
    with locked(out):
        if arguments.add_to:
            classifier = ImageClassifier.load(arguments.add_to, backbone=arguments.backbone, **common)
            labels = as_classes(labels, classifier.classes_.tolist())
            classifier.set_params(**folds).partial_fit(photos, labels, unlabelled=arguments.unlabelled)
        elif classifier is None:
            classifier = ImageClassifier(**settings, **common, **folds)
            classifier.partial_fit(photos, labels, unlabelled=arguments.unlabelled)
        classifier.save(out)
    say(classifier.report_)
    note(f"Wrote {out}")
    if arguments.compare:
        note(f"It holds {'the model of your flags' if settings else 'the default model'}, whichever row was best.")


def _check_comparison(arguments: argparse.Namespace) -> None:
    if arguments.add_to:
        raise ValueError("--compare cannot go with --add-to, which keeps that file's model. Leave out one of them.")
    if arguments.unlabelled:
        raise ValueError("--compare cannot go with --unlabelled, which the linear probe cannot use. Compare first.")
    if arguments.folds == 0:
        raise ValueError("--compare needs cross-validation, which --folds 0 switches off. Leave out one of them.")


def _compare(settings: dict[str, Any], photos: list[Any], labels: list[Any], common: dict[str, Any]) -> Any:
    """Print the comparison, and return the classifier that was fitted with `settings`."""
    from gemd_plugin.classifier.estimator import ImageClassifier
    from gemd_plugin.classifier.presets import PRESETS, comparison_text, measure_model

    # The user's own model comes first, so that a mistake in her flags stops the command at once.
    models = PRESETS if settings in PRESETS.values() else {"your flags": settings, **PRESETS}
    trials = []
    for number, (name, chosen) in enumerate(models.items(), start=1):
        if common["verbose"]:
            note(f"Model {number} of {len(models)}: {name}")
        classifier = ImageClassifier(**chosen, **common).fit(photos, labels)  # the same photos give the same folds
        trials.append(measure_model(name, chosen, classifier, photos))
        if chosen == settings:
            own = classifier
        del classifier  # frees its descriptions before the next fit
    say(comparison_text(trials))
    return own
