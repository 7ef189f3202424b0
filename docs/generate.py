"""Writes the reference pages that come from the code: `python -m docs.generate`. A test keeps them current."""

import argparse
import inspect
from pathlib import Path

from gemd_plugin.cli import _COMMANDS, build_parser
from gemd_plugin.cli.heads import head_manual
from gemd_plugin.files import write_text
from gemd_plugin.plugins import head_abilities, head_factory, list_heads
from gemd_plugin.printing import markdown_text

_ORIGIN = "<!-- Written by python -m docs.generate. Edit the code, not this page. -->"
_ABILITIES = {
    "local_features": "Needs maps",
    "metatrainable": "Meta-trains",
    "unlabelled": "Takes a pool",
    "transductive": "Transductive",
    "flows": "Matches patches",
    "exportable": "Exports",
}


def commands_page() -> list[str]:
    lines = ["# Commands", "", "`gemd COMMAND --help` prints the same."]
    pretraining: list[str] = []
    for name, (module, summary) in _COMMANDS.items():
        commands = next(each for each in build_parser([name])._actions if isinstance(each, argparse._SubParsersAction))
        actions = [action for action in commands.choices[name]._actions[1:] if action.help != argparse.SUPPRESS]
        rows = list(map(_row, actions))
        lines += ["", f"## gemd {name}", "", f"{summary[0].upper()}{summary[1:]}."]
        if name == "pretrain":
            pretraining = rows
        elif module == "train":
            lacking = ", ".join(row.split("`")[1].split()[0].join("``") for row in pretraining if row not in rows)
            lines.append(f"It takes the arguments of [`gemd pretrain`](#gemd-pretrain), except {lacking}.")
            rows = [row for row in rows if row not in pretraining]
        lines += ["", "| Argument | Meaning |", "|---|---|", *rows] if rows else []
    return lines


def _row(action: argparse.Action) -> str:
    names = action.metavar if isinstance(action.metavar, tuple) else [action.metavar or action.dest.upper()]
    value = "" if action.nargs == 0 else " ".join(names).replace("|", "/")
    value = f"[{value}]" if action.nargs == "?" else f"{value}..." if action.nargs in ("+", "*") else value
    choices = ", ".join(map(str, action.choices or ()))
    meaning = (action.help or "") % {**vars(action), "choices": choices}
    if choices and "%(choices)s" not in (action.help or ""):
        meaning = "; ".join(filter(None, [meaning, f"one of {choices}"]))
    pieces = [f"`{text}`" if odd % 2 else markdown_text(text) for odd, text in enumerate(meaning.split("`"))]
    return f"| `{' '.join([', '.join(action.option_strings), value]).strip()}` | {''.join(pieces)} |"


def heads_page() -> list[str]:
    lines = ["# Heads and their options", ""]
    lines += ["The table shows what each head declares with its default options."]
    lines += ["Each section gives a head's options, as `gemd heads NAME` does, and then its paper and formula."]
    lines += ["", f"| Head | {' | '.join(_ABILITIES.values())} |", "|---" * (1 + len(_ABILITIES)) + "|"]
    for name in list_heads():
        cells = ["yes" if getattr(head_abilities(name), ability) else "" for ability in _ABILITIES]
        lines.append(f"| [`{name}`](#{name}) | {' | '.join(cells)} |")
    for name in list_heads():
        method = inspect.getdoc(inspect.getmodule(head_factory(name))) or ""
        lines += ["", f"## {name}", "", "```text", head_manual(name), "```", "", "```text", method, "```"]
    return lines


def pages() -> dict[Path, str]:
    made = {"commands.md": commands_page(), "heads.md": heads_page()}
    return {Path(__file__).parent / name: "\n".join([*lines, "", _ORIGIN, ""]) for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        write_text(path, text)
