"""The flags that every command with a dataset shares."""

import argparse

from gemd_plugin.data.read_options import OPTION_NAMES, ReadOptions

_LAYOUTS = "folders, table, parquet, pixels, features, records, pickles, omniglot, cub, aircraft, cars, flowers, digits"


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data").add_argument
    add("--layout", metavar="NAME", help=f"{_LAYOUTS}; default: the first that fits")
    add("--image-column", metavar="COLUMN", help="the column that names the images, by name or by number from 1")
    add("--label-column", metavar="COLUMN", help="the column that holds the classes, or one-hot")
    add(
        "--split-column",
        metavar="COLUMN",
        help="the column that holds the splits, if need be with their meaning, as in fold:0=test,*=train; or none",
    )
    add("--skip-bad-rows", action="store_true", help="go on without the rows of a table that cannot be used")


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**{name: getattr(arguments, name) for name in OPTION_NAMES})
