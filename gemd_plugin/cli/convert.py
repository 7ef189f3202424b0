"""`gemd convert`: write a folder of images as Meta-Dataset records."""

import argparse

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.files import user_path
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="class folders, Omniglot, or another known layout")
    parser.add_argument(
        "destination", metavar="DEST", type=user_path, help="a new folder for this dataset, such as records/birds"
    )
    splits = parser.add_mutually_exclusive_group()
    splits.add_argument(
        "--split-file",
        metavar="FILE",
        type=user_path,
        help="JSON with class names under train, valid and test (default: SOURCE_splits.json or "
        "SOURCE/splits.json; with neither, all classes are test classes)",
    )
    splits.add_argument("--all-test", action="store_true", help="make all classes test classes, split or not")
    parser.add_argument(
        "--resize", metavar="N", type=int, help="Lanczos-resize to N x N; the benchmark's MNIST and CIFAR use 84"
    )
    parser.add_argument("--lossless", action="store_true", help="encode as PNG, not as the official JPEG")
    add_table_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.plugins import hooks

    options = {name: getattr(arguments, name) for name in ("split_file", "all_test", "resize", "lossless")}
    source = located(arguments, arguments.source)
    say(hooks().gemd_write_records(source=source, destination=arguments.destination, options=options))
