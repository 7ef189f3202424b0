"""The flags that every command with a dataset shares."""

import argparse
from typing import Any

from gemd_plugin.data.column_choice import Columns


def add_table_arguments(group: Any) -> None:
    for name, holds in (("image", "names the images"), ("label", "holds the classes")):
        text = f"the column of a table of labels that {holds}, by name or by number from 1; default: detected"
        group.add_argument(f"--{name}-column", metavar="COLUMN", help=text)


def chosen_columns(arguments: argparse.Namespace) -> Columns:
    return Columns(arguments.image_column, arguments.label_column)
