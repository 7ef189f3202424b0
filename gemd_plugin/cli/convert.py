"""`gemd convert`: write a folder of images as Meta-Dataset records."""

import argparse

from gemd_plugin.cli.data_options import add_reading_arguments, read_options
from gemd_plugin.files import user_path
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the images: class folders, Omniglot, or another known layout")
    parser.add_argument(
        "destination", metavar="DEST", type=user_path, help="a new folder for this dataset, such as records/birds"
    )
    splits = parser.add_mutually_exclusive_group()
    splits.add_argument(
        "--split-file",
        metavar="FILE",
        type=user_path,
        help="a JSON file that lists the class names under train, valid and test (default: SOURCE_splits.json or "
        "SOURCE/splits.json; data without a split becomes test classes)",
    )
    splits.add_argument("--all-test", action="store_true", help="ignore any split, and make all classes test classes")
    parser.add_argument(
        "--resize",
        metavar="N",
        type=int,
        help="resize every image to N x N with a Lanczos filter; Meta-Dataset uses 84 for MNIST and CIFAR",
    )
    parser.add_argument(
        "--lossless", action="store_true", help="use PNG for images that must be encoded anew; Meta-Dataset uses JPEG"
    )
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.plugins import hooks

    options = {name: getattr(arguments, name) for name in ("split_file", "all_test", "resize", "lossless")}
    options["reading"] = read_options(arguments)
    say(hooks().gemd_write_records(source=arguments.source, destination=arguments.destination, options=options))
