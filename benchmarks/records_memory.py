"""Peak memory and open files while episodes are read from generated records of several sizes.

    python benchmarks/records_memory.py [--records 50000000] [--folder SCRATCH]

Every case runs in a new process under a limit of 256 open files. The images are one pixel each, so that
50 million of them take 5.4 GB of disk. Linux only, since it reads /proc.
"""

import argparse
import io
import json
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context
from pathlib import Path

from PIL import Image

from gemd_plugin.adapters.meta_dataset.example import serialise_example
from gemd_plugin.adapters.meta_dataset.record_file import framed
from gemd_plugin.adapters.meta_dataset.spec import FILE_PATTERN, SPEC_NAME, spec_content


def generate(folder: Path, classes: int, per_class: int) -> None:
    folder.mkdir()
    pixel = io.BytesIO()
    Image.new("L", (1, 1)).save(pixel, "PNG")
    for label in range(classes):
        record = framed(serialise_example(pixel.getvalue(), label))
        (folder / FILE_PATTERN.format(label)).write_bytes(record * per_class)
    spec = spec_content(folder, {"test": [(str(label), per_class) for label in range(classes)]}, {})
    (folder / SPEC_NAME).write_text(json.dumps(spec))


def peak_megabytes(process: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(folder: Path, episodes: int, workers: int) -> str:
    """The highest peak of any one process, after a tenth of the episodes and after all of them."""
    from torch.utils.data import DataLoader

    from gemd_plugin.adapters.meta_dataset import Episodes
    from gemd_plugin.data.preprocessing import Preprocessing

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    stream = Episodes(folder, episodes=episodes, transform=Preprocessing(8), ways=5, shots=1, queries=1)
    loader = DataLoader(stream, None, num_workers=workers, multiprocessing_context="fork" if workers else None)
    start, peaks, open_files = time.perf_counter(), [], 0
    for _ in loader:
        processes = ["self", *(str(child.pid) for child in active_children())]
        peaks.append(max(map(peak_megabytes, processes)))
        open_files = max(open_files, *(len(list(Path(f"/proc/{own}/fd").iterdir())) for own in processes))
    seconds = time.perf_counter() - start
    return f"{peaks[episodes // 10]:.0f} | {peaks[-1]:.0f} | {open_files} | {seconds:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=50_000_000, help="the larger of the two sizes")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--folder", type=Path, help="where to write the records for the while")
    arguments = parser.parse_args()
    print("| Files | Records | Workers | Index | MiB after a tenth | MiB at the end | Open files | Seconds |")
    for classes, records in ((1623, 32_460), (345, arguments.records // 10), (345, arguments.records)):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            os.environ["GEMD_CACHE"] = f"{scratch}/cache"
            generate(folder := Path(scratch, "records"), classes, per_class := -(-records // classes))
            for workers, index in ((0, "built"), (2, "reused")):
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    figures = process.submit(measure, folder, arguments.episodes, workers).result()
                print(f"| {classes} | {classes * per_class:,} | {workers} | {index} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
