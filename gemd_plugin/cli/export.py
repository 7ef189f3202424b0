"""`gemd export`."""

import argparse
from importlib.util import find_spec

from gemd_plugin.cli.predict import add_model_and_data, load_model
from gemd_plugin.errors import GemdError
from gemd_plugin.files import user_path
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_data(parser)
    parser.add_argument("--out", metavar="FILE", help="the ONNX file; default: MODEL with the extension .onnx")
    parser.set_defaults(device="cpu", quiet=True)  # for `load_model`


def run(arguments: argparse.Namespace) -> None:
    if len(arguments.paths or ()) != 1:
        arguments.usage_error("give one MODEL")
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]
    if missing:
        raise GemdError(
            f"Exporting needs {', '.join(missing)}. Install gemd-plugin's extra onnx: pip install '.[onnx]' in the "
            f"checkout, or pip install {' '.join(missing)}"
        )
    from gemd_plugin.classifier.estimator import fitted_state
    from gemd_plugin.classifier.export import EXPORT, export_classifier

    out = arguments.out or str(user_path(arguments.paths[0])).removesuffix(".safetensors") + ".onnx"
    check_outputs(Output(out, EXPORT), inputs=arguments.paths)
    classifier = load_model(arguments)
    difference = export_classifier(fitted_state(classifier), out, classifier.reject)
    note(f"Wrote {out}. On trial pictures its probabilities are within {difference:.0e} of the classifier's.")
