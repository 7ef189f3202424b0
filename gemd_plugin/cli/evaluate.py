"""`gemd eval`."""

import argparse
import time
from collections.abc import Callable, Collection
from itertools import product, takewhile
from typing import Any

from gemd_plugin.cli.data_options import add_reading_arguments
from gemd_plugin.cli.fit import BACKBONE_HELP
from gemd_plugin.data.read_options import OPTION_NAMES
from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB
from gemd_plugin.errors import BusyError
from gemd_plugin.printing import note, say
from gemd_plugin.specs import parse_spec

_PROTOCOL_FLAGS = ("ways", "queries", "sampler", "min_class_size")
_SAME_IN_EVALUATE = (
    *("backbone", "checkpoint", "image_size", "downsample", "decoding", "finetune", "views"),
    *("split", "split_file", *OPTION_NAMES, "images_per_class", "episodes", "seed"),
)
MACHINE_FLAGS = ("device", "batch_size", "cache", "disk_gb", "memory_gb")


class _Shots(argparse.Action):
    """Takes the numbers after --shots. Any words after them are DATA, as in `gemd eval --shots 1 photos`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        numbers = list(takewhile(lambda word: word.lstrip("+-").isdecimal(), values))
        if not numbers:
            raise argparse.ArgumentError(self, f"invalid int value: {values[0]!r}")
        namespace.shots = [int(word) for word in numbers]
        if rest := values[len(numbers) :]:
            namespace.data = [*(namespace.data or []), *rest]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="+",
        action="extend",
        metavar="DATA",
        help="a folder, a table, an .npz or .safetensors file, hf://OWNER/NAME, or the built-in 'digits'",
    ).required = False  # --shots may take the words, and --experiment needs none
    add(
        "--experiment",
        metavar="FILE",
        help="a YAML file of several runs; a results file to run again and compare; or all-heads, dinov2-heads, "
        "gemd-table-1, gemd-table-2 or small-benchmarks. Other flags override it",
    )
    add("--only", nargs="+", metavar="NAME", help="run only the experiment's rows of these names")
    add("--out", default="results.json", metavar="FILE", help="the results file; default: %(default)s")
    add("--predictions", metavar="FILE", help="also write every query's answer, as CSV")
    add("--quiet", action="store_true", help="no progress bars")
    parser.set_defaults(usage_error=parser.error)
    add_reading_arguments(parser)
    _add_model_arguments(parser.add_argument_group("model").add_argument)
    _add_episode_arguments(parser.add_argument_group("episodes").add_argument)
    _add_tuning_arguments(parser.add_argument_group("tuning").add_argument)
    _add_machine_arguments(parser.add_argument_group("machine").add_argument)


def _add_model_arguments(add: Callable[..., object]) -> None:
    add(
        "--head",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="NAME or NAME:option=value,... (see `gemd heads`); default: the checkpoint's, or gemd_t",
    )
    add("--backbone", metavar="NAME", help=f"{BACKBONE_HELP}; default: resnet18.a1_in1k")
    add(
        "--checkpoint",
        metavar="FILE",
        help="trained weights or a run's folder; bare weights, and your own network, also need --backbone",
    )
    add(
        "--image-size",
        type=int,
        metavar="N",
        help="the side of the backbone's input in pixels; default: the backbone's",
    )
    add(
        "--downsample",
        choices=("dilate", "remove", "keep"),
        help="what to do with a ResNet's last down-sampling; default: dilate if pretrained, else remove",
    )
    add(
        "--decoding",
        choices=("auto", "official", "backbone"),
        default="auto",
        help="resize images as Meta-Dataset does, or as the backbone expects; "
        "auto is official for records without --checkpoint",
    )
    add(
        "--finetune",
        nargs="+",
        action="extend",
        metavar="STRATEGY",
        help="adapt the backbone to each episode: frozen, all, second_conv or tsa; options follow as :lr=0.01,...",
    )
    add(
        "--views",
        nargs="+",
        action="extend",
        default=[],
        metavar="KIND",
        help="add views of each support image: mirror (1), zoom (2), shift (4) or turn (2)",
    )


def _add_episode_arguments(add: Callable[..., object]) -> None:
    add("--split", default="test", help="train, valid, test (default) or all")
    add("--split-file", metavar="FILE", help="a file with the class names of each split")
    add("--ways", type=int, metavar="N", help="classes per episode; default with the fixed sampler: 5")
    add(
        "--shots",
        nargs="+",
        action=_Shots,
        metavar="K",
        help="support images per class; each number gives a run; default with the fixed sampler: 5",
    )
    add("--queries", type=int, metavar="Q", help="queries per class; default with the fixed sampler: 15")
    add(
        "--dirichlet",
        nargs="+",
        type=concentration,
        metavar="ALPHA",
        help="share the queries unevenly among the classes, by Dirichlet(ALPHA); `even 2` runs both protocols",
    )
    add(
        "--sampler",
        choices=("auto", "official", "fixed"),
        default="auto",
        help="official draws ways, shots and queries as Meta-Dataset does; "
        "auto is official for records if none of them is given",
    )
    add("--sampler-options", default="", metavar="OPTION=VALUE,...", help="change the official sampler's constants")
    add("--min-class-size", type=int, metavar="N", help="leave out classes with fewer images")
    add("--images-per-class", type=int, metavar="N", help="draw episodes from at most this many images of each class")
    add(
        "--episodes",
        type=int,
        default=600,
        metavar="N",
        help="episodes for each dataset and protocol; default: %(default)s",
    )
    add("--seed", type=int, default=0, help="decides the episodes; default: %(default)s")


def _add_tuning_arguments(add: Callable[..., object]) -> None:
    add("--tune", action="store_true", help="choose each head's options on each dataset's validation classes")
    add(
        "--tune-on",
        nargs="+",
        metavar="DATA",
        help="tune once for all DATA, on the validation classes of these datasets",
    )
    add("--tune-trials", type=int, metavar="N", help="the most settings that each head may try; default: 12")
    add("--tune-episodes", type=int, metavar="N", help="episodes for each setting and dataset; default: 100")


def _add_machine_arguments(add: Callable[..., object]) -> None:
    add("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")
    add("--devices", type=int, default=1, metavar="N", help="processes per machine that share the episodes")
    add("--nodes", type=int, default=1, metavar="N", help="the number of machines")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="images in one pass of the backbone; default: as many as fit in the free memory",
    )
    add("--no-cache", dest="cache", action="store_false", help="keep no feature maps on disk")
    limit = "the limit of the cache of {}; default: %(default)s"
    add("--disk-gb", type=float, default=DEFAULT_DISK_GB, metavar="GB", help=limit.format("maps on disk"))
    add("--memory-gb", type=float, default=DEFAULT_MEMORY_GB, metavar="GB", help=limit.format("descriptions in memory"))


def concentration(word: str) -> float | None:
    """The type of --dirichlet. argparse shows this function's name when a value is wrong."""
    return None if word == "even" else float(word)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.data and not arguments.experiment:
        arguments.usage_error("the following arguments are required: DATA")
    if arguments.only and not arguments.experiment:
        arguments.usage_error("--only applies to --experiment")
    from gemd_plugin.devices import is_distributed, launch
    from gemd_plugin.evaluation.invocation import command_words
    from gemd_plugin.evaluation.run import evaluate
    from gemd_plugin.reporting.table import format_results

    fabric = None
    if arguments.devices != 1 or arguments.nodes != 1 or is_distributed():
        fabric = launch(arguments.device, arguments.devices, arguments.nodes)
    is_first_process = fabric is None or fabric.is_global_zero
    machine = {name: getattr(arguments, name) for name in MACHINE_FLAGS}
    machine |= {"fabric": fabric, "progress": "notes" if arguments.quiet else True}
    started = time.time()
    token = command_words.set(["gemd", *arguments.words])
    try:
        if arguments.experiment:
            from gemd_plugin.cli import experiment

            experiment.run(arguments, machine, is_first_process)
        else:
            outputs = {"out": arguments.out, "predictions": arguments.predictions}
            results = evaluate(arguments.data, **evaluation_arguments(arguments), **machine, **outputs)
            if is_first_process:
                say(format_results([results]))
    except BaseException as stop:
        if is_first_process and not isinstance(stop, BusyError):
            # After an error, an earlier run's episodes are of no interest. File times may be a second behind.
            _show_unfinished(arguments.out, since=0 if isinstance(stop, KeyboardInterrupt) else started - 1)
        raise
    finally:
        command_words.reset(token)
    if is_first_process:
        note(f"Wrote {arguments.out}")


def evaluation_arguments(arguments: argparse.Namespace, only: Collection[str] | None = None) -> dict[str, Any]:
    """Turn the flags into the arguments of `evaluate` that decide its results. `only` names the flags to take."""
    flags = {name: value for name, value in vars(arguments).items() if only is None or name in only}
    result = {name: flags[name] for name in _SAME_IN_EVALUATE if name in flags}
    if "head" in flags:
        result["heads"] = flags["head"]
    if flags.keys() & {*_PROTOCOL_FLAGS, "shots", "dirichlet", "sampler_options"}:
        result["protocol"] = _protocols(flags)
    tuning = _without_none(**{name: flags.get(f"tune_{name}") for name in ("on", "trials", "episodes")})
    if tuning or "tune" in flags:
        result["tune"] = tuning or flags["tune"]
    return result


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _protocols(flags: dict[str, Any]) -> list[dict[str, Any]]:
    """One protocol for each pair of --dirichlet and --shots."""
    common = parse_spec(f"sampler:{flags.get('sampler_options', '')}").options
    common |= _without_none(**{name: flags.get(name) for name in _PROTOCOL_FLAGS})
    pairs = product(flags.get("dirichlet") or [None], flags.get("shots") or [None])
    even = {"dirichlet": None} if flags.get("dirichlet") else {}  # a typed "even" overrides an experiment's value
    return [even | common | _without_none(shots=shots, dirichlet=alpha) for alpha, shots in pairs]


def _show_unfinished(out: str, since: float) -> None:
    """Print the finished rows and how to resume, if an episode has finished `since` that time."""
    from gemd_plugin.evaluation.results import finished_rows, partial_folder, read_results
    from gemd_plugin.reporting.table import format_rows

    folder = partial_folder(out)
    if not any(file.stat().st_mtime >= since for file in folder.glob("*.jsonl")):
        return
    advice = f"The same command resumes this run, whose finished episodes are in {folder}."
    rows = [result for path in finished_rows(folder) for result in read_results(path)]
    if rows:
        say(format_rows(rows))
        advice += f" `gemd report {folder}` shows its finished rows."
    note(f"gemd: note: {advice}")
