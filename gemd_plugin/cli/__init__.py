"""The `gemd` command.

Each sub-command is a module with `add_arguments(parser)` and `run(arguments) -> int | None`. Those modules
import torch inside `run` only, so that `--help` answers at once.
"""

import argparse
import functools
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from gemd_plugin.errors import GemdError
from gemd_plugin.printing import discard, note
from gemd_plugin.version import __version__

# command: (module, summary)
_COMMANDS = {
    "heads": ("heads", "list the installed heads, or one head's options"),
    "data": ("data", "show a dataset: its layout, classes, unreadable files and duplicates"),
    "eval": ("evaluate", "compare heads on the same few-shot episodes"),
    "report": ("report", "turn results files into a table or a plot"),
    "fit": ("fit", "fit a classifier on a folder of a few photos per class"),
    "predict": ("predict", "name the class of each photo"),
    "score": ("score", "measure a classifier on labelled photos, and show its mistakes"),
    "correct": ("correct", "remove or relabel a classifier's photos; rename, merge or drop its classes"),
    "suggest": ("suggest", "choose the unlabelled photos most worth labelling next"),
    "export": ("export", "write a classifier as one ONNX file"),
    "explain": ("explain", "draw patch matches and heat maps"),
    "convert": ("convert", "write Meta-Dataset's records, from its downloads or from any dataset"),
    "pretrain": ("train", "train a backbone under a softmax classifier"),
    "distill": ("train", "improve a trained model by self-distillation"),
    "metatrain": ("train", "train a backbone through a head's fit on episodes"),
    "cache": ("cache", "show or clear the cache of feature maps"),
}


def build_parser(words: Sequence[str]) -> argparse.ArgumentParser:
    """Build the parser. Only the command that `words` starts with is imported and gets its arguments."""
    parser = argparse.ArgumentParser(prog="gemd", description="Few-shot image classification.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gemd-plugin {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:
            module = import_module(f"gemd_plugin.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. GEMD_TRACEBACK=1 shows where an error came from."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = build_parser(words).parse_args(words)
    arguments.words = words
    with warnings.catch_warnings():
        show_once = functools.cache(note)  # data is opened once for each split, and would repeat its warnings
        warnings.showwarning = lambda message, *_, **__: show_once(f"gemd: warning: {message}")
        # Pillow warns of odd metadata, which does no harm, and of large images, which our loader checks itself.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        logging.getLogger("PIL").setLevel(logging.CRITICAL)
        try:
            return arguments.run(arguments) or 0
        except KeyboardInterrupt:
            note("gemd: interrupted")
            return 130
        except BrokenPipeError:  # the reader of our output has stopped, as in `gemd predict ... | head`
            discard(sys.stdout)
            return 141
        except (GemdError, ValueError, OSError) as error:
            if os.environ.get("GEMD_TRACEBACK"):
                raise
            note(f"gemd: error: {error}")
            return 1
