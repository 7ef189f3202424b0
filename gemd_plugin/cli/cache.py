"""`gemd cache`: show or clear the disk cache of feature maps, and of the images of Parquet files."""

import argparse

from gemd_plugin.describing.disk_cache import DiskCache
from gemd_plugin.files import cache_root
from gemd_plugin.printing import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "clear"),
        default="show",
        help="show the cache's folder and size, or empty it; default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> None:
    cache = DiskCache()
    count, size = cache.usage()
    if arguments.action == "clear":
        cache.clear()
    verb = "Removed" if arguments.action == "clear" else "Holding"
    say(f"{verb} {count:,} feature maps ({size / 2**30:.2f} GB) in {cache.folder}")

    copies = list((cache_root() / "parquet").glob("*.images"))
    if copies:
        size = sum(path.stat().st_size for path in copies)
        for path in copies if arguments.action == "clear" else ():
            path.unlink()
        say(f"{verb} the images of {len(copies):,} Parquet files ({size / 2**30:.2f} GB) in {copies[0].parent}")
