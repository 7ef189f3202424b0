"""`gemd heads`."""

import argparse
import inspect

from gemd_plugin.plugins import head_factory, head_options, head_summary, list_heads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this head's options and their defaults")


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is None:
        width = max(map(len, list_heads()), default=0)
        for name in list_heads():
            print(f"{name:<{width}}  {head_summary(name)}")
        return
    print(inspect.getdoc(head_factory(arguments.name)) or arguments.name)
    print(f"\nOptions, as in --head {arguments.name}:option=value,option=value")
    for option, default in head_options(arguments.name).items():
        print(f"  {option}={default}")
