"""`gemd eval`."""

import argparse
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from gemd_plugin.cli.data_options import add_table_arguments, located
from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB
from gemd_plugin.printing import note, say

_COUNTS = ("ways", "queries", "sampler", "min_class_size")
_PASSED_ON = (
    *("backbone", "checkpoint", "image_size", "downsample", "decoding", "finetune", "views", "split", "split_file"),
    *("images_per_class", "episodes", "seed", "device", "batch_size", "cache", "disk_gb", "memory_gb"),
    *("out", "predictions"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    data = add(
        "data",
        nargs="+",
        action="extend",
        metavar="DATA",
        help="a folder, whose layout is detected; ready features (.npz or .safetensors); or the built-in 'digits'",
    )
    add("--out", default="results.json", metavar="FILE", help="the results file; default: %(default)s")
    add("--predictions", metavar="FILE", help="also write every query's answer, as CSV")
    add("--quiet", action="store_true", help="no progress bars")
    add_table_arguments(parser)

    class Shots(argparse.Action):
        """Takes the numbers that follow it. Words after them are DATA, as in `gemd eval --shots 1 photos`."""

        def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
            namespace.shots = [int(word) for word in takewhile(lambda word: word.lstrip("+-").isdecimal(), values)]
            if not namespace.shots:
                raise argparse.ArgumentError(self, f"invalid int value: {values[0]!r}")
            if rest := values[len(namespace.shots) :]:
                namespace.data, data.required = [*(namespace.data or []), *rest], False

    add = parser.add_argument_group("model").add_argument
    add(
        "--head",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="NAME or NAME:option=value,... (see `gemd heads`); default: the checkpoint's, or gemd_t",
    )
    add("--backbone", metavar="NAME", help="a timm name, or a local folder or weights file; default: resnet18.a1_in1k")
    add(
        "--checkpoint", metavar="FILE", help="trained weights or a run's folder; bare timm weights also need --backbone"
    )
    add("--image-size", type=int, metavar="N", help="the side of the backbone's input; default: its own")
    add(
        "--downsample",
        choices=("dilate", "remove", "keep"),
        help="a ResNet's last down-sampling; default: dilate if pretrained, else remove",
    )
    add(
        "--decoding",
        choices=("auto", "official", "backbone"),
        default="auto",
        help="resize as Meta-Dataset or as the backbone does; auto: official for records, unless with a checkpoint",
    )
    add(
        "--finetune",
        nargs="+",
        action="extend",
        metavar="STRATEGY",
        help="per episode: frozen, all, second_conv or tsa, each optionally with :option=value,...",
    )
    add(
        "--views",
        nargs="+",
        action="extend",
        default=[],
        metavar="KIND",
        help="add views of each support image: mirror (1), zoom (2), shift (4) or turn (2)",
    )

    add = parser.add_argument_group("episodes").add_argument
    add("--split", default="test", help="train, valid, test (default) or all")
    add("--split-file", metavar="FILE", help="the class names of each split")
    add("--ways", type=int, metavar="N", help="classes per episode; fixed sampler's default: 5")
    add(
        "--shots",
        nargs="+",
        action=Shots,
        metavar="K",
        help="support images per class, with a run for each number; fixed sampler's default: 5",
    )
    add("--queries", type=int, metavar="Q", help="queries per class; fixed sampler's default: 15")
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
        help="official draws the counts as Meta-Dataset does; auto: official for records when no count is given",
    )
    add("--sampler-options", default="", metavar="OPTION=VALUE,...", help="the official sampler's constants")
    add("--min-class-size", type=int, metavar="N", help="leave out classes with fewer images")
    add("--images-per-class", type=int, metavar="N", help="draw episodes from at most this many of each class")
    add("--episodes", type=int, default=600, metavar="N", help="for each dataset and protocol; default: %(default)s")
    add("--seed", type=int, default=0, help="picks the episodes; default: %(default)s")

    add = parser.add_argument_group("tuning").add_argument
    add("--tune", action="store_true", help="choose each head's options on each dataset's validation classes")
    add("--tune-on", nargs="+", metavar="DATA", help="tune once for all datasets, on the validation classes of these")
    add("--tune-trials", type=int, metavar="N", help="the most settings that each head may try; default: 12")
    add("--tune-episodes", type=int, metavar="N", help="episodes for each setting and dataset; default: 100")

    add = parser.add_argument_group("machine").add_argument
    add("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")
    add("--devices", type=int, default=1, metavar="N", help="processes per machine that share the episodes")
    add("--nodes", type=int, default=1, metavar="N", help="machines")
    add("--batch-size", type=int, metavar="N", help="images in one pass of the backbone; default: by the free memory")
    add("--no-cache", dest="cache", action="store_false", help="keep no feature maps on disk")
    limit = "limit of the cache of {}; default: %(default)s"
    add("--disk-gb", type=float, default=DEFAULT_DISK_GB, metavar="GB", help=limit.format("maps on disk"))
    add("--memory-gb", type=float, default=DEFAULT_MEMORY_GB, metavar="GB", help=limit.format("descriptions"))


def concentration(word: str) -> float | None:
    return None if word == "even" else float(word)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.devices import is_distributed, launch
    from gemd_plugin.evaluation.run import evaluate
    from gemd_plugin.reporting.table import format_results

    several = (arguments.devices, arguments.nodes) != (1, 1) or is_distributed()
    fabric = launch(arguments.device, arguments.devices, arguments.nodes) if several else None
    speaks = fabric is None or fabric.is_global_zero
    on = arguments.tune_on and located(arguments, arguments.tune_on)
    tuning = _given(on=on, trials=arguments.tune_trials, episodes=arguments.tune_episodes)
    started = time.time()
    try:
        results = evaluate(
            located(arguments, arguments.data),
            arguments.head,
            protocol=_protocols(arguments),
            tune=tuning or arguments.tune,
            fabric=fabric,
            progress="notes" if arguments.quiet else True,
            **{name: getattr(arguments, name) for name in _PASSED_ON},
        )
    except BaseException as stop:
        if speaks:
            _show_unfinished(arguments.out, 0 if isinstance(stop, KeyboardInterrupt) else started - 1)
        raise
    if speaks:
        say(format_results([results]))
        note(f"Wrote {arguments.out}")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _protocols(arguments: argparse.Namespace) -> Sequence[dict[str, Any]]:
    from gemd_plugin.specs import parse_spec

    common = parse_spec(f"sampler:{arguments.sampler_options}")[1]
    common |= _given(**{name: getattr(arguments, name) for name in _COUNTS})
    return [
        common | _given(shots=shots, dirichlet=alpha)
        for alpha in arguments.dirichlet or [None]
        for shots in arguments.shots or [None]
    ]


def _show_unfinished(out: str, since: float) -> None:
    """The finished rows and how to go on, if any episode has finished `since` then."""
    from gemd_plugin.evaluation.results import finished_rows, partial_folder, read_results
    from gemd_plugin.reporting.table import format_rows

    folder = partial_folder(out)
    if any(file.stat().st_mtime >= since for file in folder.glob("*.jsonl")):
        if rows := [result for path in finished_rows(folder) for result in read_results(path)]:
            say(format_rows(rows))
        shown = f" `gemd report {folder}` shows its finished rows." if rows else ""
        note(f"gemd: note: The same command resumes this run, whose finished episodes are in {folder}.{shown}")
