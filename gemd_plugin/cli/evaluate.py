"""`gemd eval`."""

import argparse
import sys

from gemd_plugin.evaluation.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB

_COUNTS = ("ways", "shots", "queries", "sampler", "min_class_size")
_NOT_PASSED_ON = ("command", "run", "data", "quiet", "head", "sampler_options", "devices", "nodes", *_COUNTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="a folder, whose layout is detected, or the built-in 'digits'")
    add("--out", default="results.json", metavar="FILE", help="default: %(default)s")
    add("--predictions", metavar="FILE", help="also write every query's answer, as CSV")
    add("--quiet", action="store_true", help="no progress bars")

    add = parser.add_argument_group("model").add_argument
    add(
        "--head",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="NAME or NAME:option=value,... (see `gemd heads`); default: the checkpoint's, or gemd_t",
    )
    add("--backbone", metavar="NAME", help="a timm name; default: resnet18.a1_in1k")
    add("--checkpoint", metavar="FILE", help="trained weights or a run's folder, instead of --backbone")
    add("--image-size", type=int, metavar="N", help="default: the backbone's own")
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

    add = parser.add_argument_group("episodes").add_argument
    add("--split", default="test", help="train, valid, test (default) or all")
    add("--split-file", metavar="FILE", help="the class names of each split")
    add("--ways", type=int, metavar="N", help="classes per episode; fixed sampler's default: 5")
    add("--shots", type=int, metavar="K", help="support images per class; fixed sampler's default: 5")
    add("--queries", type=int, metavar="Q", help="queries per class; fixed sampler's default: 15")
    add(
        "--sampler",
        choices=("auto", "official", "fixed"),
        default="auto",
        help="official draws the counts as Meta-Dataset does; auto: official for records when no count is given",
    )
    add("--sampler-options", default="", metavar="OPTION=VALUE,...", help="the official sampler's constants")
    add("--min-class-size", type=int, metavar="N", help="leave out classes with fewer images")
    add("--images-per-class", type=int, metavar="N", help="draw episodes from at most this many of each class")
    add("--episodes", type=int, default=600, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")

    add = parser.add_argument_group("machine").add_argument
    add("--device", default="auto", help="auto (CUDA where present), cpu, cuda or cuda:N")
    add("--devices", type=int, default=1, metavar="N", help="processes per machine that share the episodes")
    add("--nodes", type=int, default=1, metavar="N", help="machines")
    add("--no-cache", dest="cache", action="store_false", help="keep no feature maps on disk")
    add("--disk-gb", type=float, default=DEFAULT_DISK_GB, metavar="GB", help="cache limit; default: %(default)s")
    add("--memory-gb", type=float, default=DEFAULT_MEMORY_GB, metavar="GB", help="cache limit; default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.devices import is_distributed, launch
    from gemd_plugin.evaluation.run import evaluate
    from gemd_plugin.models.assembly import parse_spec
    from gemd_plugin.reporting.table import format_results

    given = vars(arguments)
    protocol = parse_spec(f"sampler:{arguments.sampler_options}")[1]
    protocol |= {name: given[name] for name in _COUNTS if given[name] is not None}
    several = (arguments.devices, arguments.nodes) != (1, 1) or is_distributed()
    fabric = launch(arguments.device, arguments.devices, arguments.nodes) if several else None
    results = evaluate(
        arguments.data,
        arguments.head,
        protocol=protocol,
        fabric=fabric,
        progress=not arguments.quiet,
        **{name: value for name, value in given.items() if name not in _NOT_PASSED_ON},
    )
    if fabric is None or fabric.is_global_zero:
        print(format_results([results]))
        print(f"Wrote {arguments.out}", file=sys.stderr)
