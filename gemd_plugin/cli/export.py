"""`gemd export`."""

import argparse
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gemd_plugin.cli.predict import add_model_and_data, load_model
from gemd_plugin.errors import GemdError, ResultWarning, a_few
from gemd_plugin.files import user_path
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note

if TYPE_CHECKING:
    from gemd_plugin.classifier.export_checks import Int8Check
    from gemd_plugin.classifier.fitted import FittedClassifier
    from gemd_plugin.data.photo import Photo

_ACCEPTABLE_SHARE = 0.05  # of changed labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data(parser)
    add = parser.add_argument
    add("--out", metavar="FILE", help="the ONNX file; default: MODEL with the extension .onnx")
    add("--int8", action="store_true", help="store the weights in 8 bits, for a file of about a third of the size")
    add("--check-on", action="append", default=[], metavar="PATH",
        help="a photo or a folder on which to count the labels that --int8 changes; default: up to 100 of the "
        "classifier's own photos")  # fmt: skip
    add("--quiet", action="store_true", help="no progress bar")
    parser.set_defaults(device="cpu")  # for `load_model`


def run(arguments: argparse.Namespace) -> None:
    if len(arguments.paths or ()) != 1:
        arguments.usage_error("give one MODEL")
    if arguments.check_on and not arguments.int8:
        arguments.usage_error("--check-on checks the file of --int8; add --int8, or leave it out")
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]
    if missing:
        raise GemdError(
            f"Exporting needs {', '.join(missing)}. Install gemd-plugin's extra onnx: pip install '.[onnx]' in the "
            f"checkout, or pip install {' '.join(missing)}"
        )
    from gemd_plugin.classifier.estimator import fitted_state
    from gemd_plugin.classifier.export import EXPORT, export_classifier

    out = arguments.out or str(user_path(arguments.paths[0])).removesuffix(".safetensors") + ".onnx"
    check_outputs(Output(out, EXPORT), inputs=[*arguments.paths, *arguments.check_on])
    classifier = load_model(arguments)
    fitted = fitted_state(classifier)
    photos = _photos_to_check(fitted, arguments.check_on) if arguments.int8 else None
    exported = export_classifier(
        fitted, out, classifier.reject, arguments.threshold, int8_photos=photos, show=not arguments.quiet
    )
    if exported.int8 is None:
        within = f"{exported.difference:.0e}"
        note(f"Wrote {out}. On trial pictures its probabilities are within {within} of the classifier's.")
    else:
        size = user_path(out).stat().st_size / 1e6
        note(f"Wrote {out}: {size:.1f} MB in place of {exported.full_bytes / 1e6:.1f} MB.")
        _report_int8(exported.int8, on_own_photos=not arguments.check_on)


def _photos_to_check(fitted: "FittedClassifier", paths: Sequence[str]) -> list["Photo"]:
    from gemd_plugin.classifier.export_checks import own_photos

    if not paths:
        return own_photos(fitted)
    photos = list(fitted.find_photos(paths))
    for photo in photos:
        photo.load()  # an unreadable photo must stop the command now, and not after the slow export
    return photos


def _report_int8(check: "Int8Check", on_own_photos: bool) -> None:
    moved = f"a probability moved by at most {check.difference:.2g}"
    if not check.photos:
        message = (
            "The 8-bit file was not checked on real photos, because the classifier's own are not where they were at "
            f"the fit. Give some with --check-on FOLDER. On made-up pictures, {moved}."
        )
        warnings.warn(message, ResultWarning, stacklevel=2)
        return
    names = f" ({a_few(check.changed)})" if check.changed else ""
    note(f"With 8-bit weights, {len(check.changed):,} of {check.photos:,} labels changed{names}, and {moved}.")
    if on_own_photos:
        note("Those are the classifier's own photos, which are easy for it. --check-on FOLDER checks on new ones.")
    if len(check.changed) > _ACCEPTABLE_SHARE * check.photos:
        message = f"More than {_ACCEPTABLE_SHARE:.0%} of the labels changed. If that matters, export without --int8."
        warnings.warn(message, ResultWarning, stacklevel=2)
