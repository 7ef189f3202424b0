"""`gemd convert`: write a folder of images as Meta-Dataset records."""

import argparse

from gemd_plugin.cli.data_options import add_reading_arguments, read_options
from gemd_plugin.data.read_options import NO_OPTIONS
from gemd_plugin.files import user_path
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="the images: class folders, Omniglot, or another known layout")
    parser.add_argument(
        "destination", metavar="DEST", type=user_path, help="a new folder for this dataset, such as records/birds"
    )
    parser.add_argument(
        "--meta-dataset",
        metavar="NAME",
        help="SOURCE is the download of this official dataset: ilsvrc_2012, omniglot, aircraft, cu_birds, dtd, "
        "quickdraw, fungi, vgg_flower, traffic_sign, mscoco, mnist, cifar10, cifar100 or ilsvrc_2012_v2",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="processes for --meta-dataset; default: every core")
    splits = parser.add_mutually_exclusive_group()
    splits.add_argument(
        "--split-file",
        metavar="FILE",
        type=user_path,
        help="a JSON file that lists the class names under train, valid and test (default: SOURCE_splits.json or "
        "SOURCE/splits.json; data without a split becomes test classes)",
    )
    splits.add_argument("--all-test", action="store_true", help="ignore any split, and make all classes test classes")
    parser.add_argument(
        "--resize",
        metavar="N",
        type=int,
        help="resize every image to N x N with a Lanczos filter; Meta-Dataset uses 84 for MNIST and CIFAR",
    )
    parser.add_argument(
        "--lossless", action="store_true", help="use PNG for images that must be encoded anew; Meta-Dataset uses JPEG"
    )
    add_reading_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from gemd_plugin.plugins import hooks

    options = {name: getattr(arguments, name) for name in ("split_file", "all_test", "resize", "lossless")}
    options["reading"] = read_options(arguments)
    if arguments.meta_dataset is not None:
        if given := [name for name, value in options.items() if value not in (None, False, NO_OPTIONS)]:
            flag = "--layout or a column" if given[0] == "reading" else f"--{given[0].replace('_', '-')}"
            raise ValueError(f"--meta-dataset decides the classes, the split and the images. Leave out {flag}.")
        options = {"meta_dataset": arguments.meta_dataset, "workers": arguments.workers}
    elif arguments.workers is not None:
        raise ValueError("--workers applies only to --meta-dataset. Leave it out.")
    say(hooks().gemd_write_records(source=arguments.source, destination=arguments.destination, options=options))
