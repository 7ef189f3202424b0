"""`gemd cache`: show or clear the disk cache of feature maps."""

import argparse

from gemd_plugin.describing.disk_cache import DiskCache
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "clear"),
        default="show",
        help="show the cache's folder and size, or delete its feature maps; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> None:
    cache = DiskCache()
    count, size = cache.usage()
    if arguments.action == "clear":
        cache.clear()
    verb = "Removed" if arguments.action == "clear" else "Holding"
    say(f"{verb} {count:,} feature maps ({size / 2**30:.2f} GB) in {cache.folder}")
