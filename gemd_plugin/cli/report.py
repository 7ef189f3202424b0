"""`gemd report`: turn results files into the tables of a paper, or into a plot."""

import argparse
from pathlib import Path

from gemd_plugin.evaluation.results import read_results
from gemd_plugin.files import write_text
from gemd_plugin.outputs import Output, check_outputs
from gemd_plugin.printing import note, plain_text, say
from gemd_plugin.reporting.formats import FORMATS, REPORT, render
from gemd_plugin.reporting.published import published_tables
from gemd_plugin.reporting.table import Report, suits_papers

_FORMAT_OF_SUFFIX = {".tex": "latex", ".csv": "csv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        metavar="RESULTS",
        nargs="+",
        type=Path,
        help="files written by gemd eval, or the .partial folder of an unfinished run",
    )
    parser.add_argument("--format", choices=FORMATS, help="default: by the extension of --out, or markdown")
    parser.add_argument(
        "--layout",
        choices=("auto", "papers", "datasets"),
        default="auto",
        help="papers: a row for each head and backbone, with seeds pooled; datasets: a row for each dataset; "
        "auto: papers if there are several shot counts or seeds, or more than six heads",
    )
    parser.add_argument("--out", metavar="FILE", type=Path, help="write the table here, not to the terminal")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="also draw the results, as .png, .pdf or .svg")
    parser.add_argument(
        "--published",
        metavar="TABLE",
        action="append",
        default=[],
        choices=list(published_tables()),
        help="show a paper's accuracies beside yours; may be repeated: %(choices)s; default: the experiment's",
    )
    parser.add_argument(
        "--baseline", metavar="HEAD", help="the head that the others are compared with; default: the first"
    )
    parser.add_argument(
        "--in-domain",
        metavar="DATASET",
        nargs="+",
        help="the datasets that the backbone was trained on; default: those in its checkpoint, or else ImageNet",
    )


def run(arguments: argparse.Namespace) -> None:
    out, plot = arguments.out, arguments.plot
    outputs = [Output(out, REPORT)]
    if plot:
        from gemd_plugin.reporting.plot import PLOT, save_plot  # matplotlib takes a second to load

        outputs.append(Output(plot, PLOT, "--plot"))
    check_outputs(*outputs, inputs=arguments.results)
    results = [result for path in arguments.results for result in read_results(path)]
    format = arguments.format or _FORMAT_OF_SUFFIX.get(out.suffix.lower() if out else "", "markdown")
    papers = arguments.layout == "papers"
    if arguments.layout == "auto" and format != "csv":
        papers = suits_papers(results)
    published = arguments.published or [name for result in results for name in result.published]
    grid, tables, notes = Report(papers, published, arguments.baseline, arguments.in_domain).build(results)
    if plot:
        save_plot(grid, notes, plot)
    text = render(tables, notes, format)
    if out:
        write_text(out, text)
    else:
        say(text, end="")
    if format == "csv":  # a CSV has no place for notes
        for remark in notes:
            note(f"gemd: note: {plain_text(remark)}")
