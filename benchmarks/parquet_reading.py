"""Speed and memory of episodes from Parquet files and from a `datasets.Dataset`, beside the same images in folders.

    python benchmarks/parquet_reading.py [--images 10000 100000] [--episodes 600] [--folder SCRATCH]

The images are generated JPEGs of 84 x 84 pixels in 100 classes, and the datasets library writes the Parquet files.
Every case runs in a new process. Linux only, since it reads /proc.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
from PIL import Image

CLASSES, SHARDS = 100, 4


def generate(root: Path, count: int) -> None:
    import datasets

    datasets.disable_progress_bars()
    rng, names = np.random.default_rng(0), [f"n{label:03}" for label in range(CLASSES)]
    for name in names:
        (root / "folders" / name).mkdir(parents=True)
    paths = [root / "folders" / names[row % CLASSES] / f"{row:07}.jpg" for row in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (28, 28, 3), np.uint8)).resize((84, 84)).save(path, quality=95)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
    for shard, rows in enumerate(np.array_split(np.arange(count), SHARDS)):
        images = [{"bytes": paths[row].read_bytes(), "path": paths[row].name} for row in rows]
        data = datasets.Dataset.from_dict({"image": images, "label": rows % CLASSES}, features)
        data.to_parquet(root / "parquet" / f"test-{shard:05}-of-{SHARDS:05}.parquet")
    files = sorted(map(str, (root / "parquet").iterdir()))
    datasets.Dataset.from_parquet(files, cache_dir=str(root / "library")).save_to_disk(root / "Dataset")


def own_megabytes() -> float:
    """The process's own memory. Pages of mapped files are left out, since the system takes them back at will."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def measure(location: Path, episodes: int) -> tuple[float, float, float]:
    """Return the seconds to the first episode, the episodes per second after it, and the growth of memory in MiB."""
    import datasets

    import gemd_plugin as gp
    from gemd_plugin.adapters.meta_dataset import Episodes

    Episodes("digits", episodes=1, ways=2, shots=1, queries=1)[0]  # loads all code
    samples = [own_megabytes()]

    def watch() -> None:
        while True:
            samples.append(own_megabytes())
            time.sleep(0.02)

    Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    images = gp.open_dataset(datasets.load_from_disk(location) if location.name == "Dataset" else location)
    stream = Episodes(images, episodes=episodes + 1, ways=5, shots=5, queries=15)
    stream[0]
    first = time.perf_counter()
    for index in range(1, episodes + 1):
        stream[index]
    return first - start, episodes / (time.perf_counter() - first), max(samples) - samples[0]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--folder", help="where to generate the data; default: the system's temporary folder")
    arguments = parser.parse_args()
    print("| Images | MiB | Source | First episode, s | Episodes/s | Against folders | Added memory, MiB |")
    print("|--:|--:|---|--:|--:|--:|--:|")
    for count in arguments.images:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            root = Path(scratch)
            os.environ["GEMD_CACHE"] = str(root / "cache")
            in_new_process(generate, root, count)
            os.sync()  # or the first source would share the disk with the writing
            size = sum(path.stat().st_size for path in (root / "parquet").iterdir()) / 2**20
            rates = []
            for source in ("folders", "parquet", "Dataset"):
                seconds, rate, memory = in_new_process(measure, root / source, arguments.episodes)
                rates.append(rate)
                figures = f"{seconds:.1f} | {rate:.1f} | {rate / rates[0]:.2f} | {memory:.0f}"
                print(f"| {count:,} | {size:.0f} | {source} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
