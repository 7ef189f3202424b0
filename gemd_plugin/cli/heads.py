"""`gemd heads`."""

import argparse
import inspect

from gemd_plugin.plugins import head_abilities, head_factory, head_options, head_summary, list_heads
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this head's options and their defaults")


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is not None:
        return say(head_manual(arguments.name))
    width = max(map(len, list_heads()), default=0)
    for name in list_heads():
        say(f"{name:<{width}}  {head_summary(name)}")


def head_manual(name: str) -> str:
    lines = [inspect.getdoc(head_factory(name)) or name, "", f"Options, as in --head {name}:option=value,option=value"]
    tunable = head_abilities(name).tunable
    for option, default in head_options(name).items():
        tried = f"  (--tune tries {', '.join(map(str, tunable[option]))})" if option in tunable else ""
        lines.append(f"  {option}={default}{tried}")
    return "\n".join(lines)
