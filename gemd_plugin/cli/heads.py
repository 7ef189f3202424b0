"""`gemd heads`: list the installed heads, or explain one of them."""

import argparse
import inspect

from gemd_plugin.plugins import head_abilities, head_factory, head_options, head_summary, list_heads
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="explain this head, and list its options with their defaults"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.name is not None:
        say(head_manual(arguments.name))
        return
    width = max(map(len, list_heads()), default=0)
    for name in list_heads():
        say(f"{name:<{width}}  {head_summary(name)}")


def head_manual(name: str) -> str:
    """Return the docstring of the head's function, followed by its options and their defaults."""
    lines = [inspect.getdoc(head_factory(name)) or name, "", f"Options, as in --head {name}:option=value,option=value"]
    tunable = head_abilities(name).tunable
    for option, default in head_options(name).items():
        tried = f"  (--tune tries {', '.join(map(str, tunable[option]))})" if option in tunable else ""
        lines.append(f"  {option}={default}{tried}")
    return "\n".join(lines)
