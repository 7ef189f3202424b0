"""`gemd cache`."""

import argparse

from gemd_plugin.evaluation.disk_cache import DiskCache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def run(arguments: argparse.Namespace) -> None:
    cache = DiskCache()
    count, size = cache.usage()
    if arguments.action == "clear":
        cache.clear()
    verb = "Removed" if arguments.action == "clear" else "Holding"
    print(f"{verb} {count:,} feature maps ({size / 2**30:.2f} GB) in {cache.folder}")
