"""`gemd report`: results files as a paper's table, or as a plot."""

import argparse
import sys
from pathlib import Path

from gemd_plugin.files import check_writable, write_text
from gemd_plugin.reporting.formats import FORMATS, render
from gemd_plugin.reporting.published import published_tables

_SUFFIXES = {".tex": "latex", ".csv": "csv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", nargs="+", type=Path, help="files written by gemd eval")
    parser.add_argument("--format", choices=FORMATS, help="default: by the extension of --out, or markdown")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write the table here, not to the terminal")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="also draw it, as .png, .pdf or .svg")
    parser.add_argument(
        "--published",
        metavar="TABLE",
        action="append",
        default=[],
        choices=list(published_tables()),
        help="set a paper's figures beside ours; may be repeated: %(choices)s",
    )
    parser.add_argument(
        "--baseline", metavar="HEAD", help="the column that paired differences start from (default: the first)"
    )
    parser.add_argument(
        "--in-domain",
        metavar="DATASET",
        nargs="+",
        help="the datasets that the backbone was trained on (default: its checkpoint's, or ImageNet)",
    )


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.evaluation.results import read_results
    from gemd_plugin.reporting.table import build_report

    out, plot = arguments.out, arguments.plot
    used = {path.resolve() for path in arguments.results}
    for path in filter(None, (out, plot)):
        if path.resolve() in used:
            raise ValueError(f"{path} is named twice and would be overwritten. Choose another output file.")
        used.add(path.resolve())
        check_writable(path)
    results = [read_results(path) for path in arguments.results]
    tables, notes = build_report(results, arguments.published, arguments.baseline, arguments.in_domain)
    if plot:
        from gemd_plugin.reporting.plot import save_plot

        save_plot(tables[0], notes, plot)
    format = arguments.format or _SUFFIXES.get(out.suffix.lower() if out else "", "markdown")
    text = render(tables, notes, format)
    if out:
        write_text(out, text)
    else:
        print(text, end="")
    if format == "csv":
        print(*(f"gemd: note: {note}" for note in notes), sep="\n", file=sys.stderr)
