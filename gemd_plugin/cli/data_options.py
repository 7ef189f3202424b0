"""The flags that every command with a dataset shares."""

import argparse
from typing import Any

from gemd_plugin.data.location import Columns, Location


def add_table_arguments(group: Any) -> None:
    for name, holds in (("image", "names the images"), ("label", "holds the classes")):
        text = f"the column of a table of labels that {holds}, by name or by number from 1; default: detected"
        group.add_argument(f"--{name}-column", metavar="COLUMN", help=text)


def chosen_columns(arguments: argparse.Namespace) -> Columns:
    return Columns(arguments.image_column, arguments.label_column)


def located(arguments: argparse.Namespace, data: Any) -> Any:
    """A path or a list of paths, carrying the columns that the flags picked."""
    columns = Columns(arguments.image_column, arguments.label_column)
    if data is None or not columns:
        return data
    return [Location(each, columns) for each in data] if isinstance(data, list) else Location(data, columns)
