"""What runs in each process of a conversion. This module imports little, so that the processes start quickly."""

import os
import signal
from multiprocessing import parent_process
from pathlib import Path
from threading import Thread

from gemd_plugin.adapters.meta_dataset.example import serialise_example
from gemd_plugin.adapters.meta_dataset.official.sources import Source
from gemd_plugin.adapters.meta_dataset.record_file import framed
from gemd_plugin.files import atomic_path


def start() -> None:
    """Leave Ctrl-C to the parent, and end when it ends, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_end_with_parent, daemon=True).start()


def write_class(path: Path, class_id: int, source: Source) -> tuple[int, int]:
    """Write the records of one class. Return the numbers of images that were written and that were left out."""
    written = left_out = 0
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        for image in source.images():
            if image is None:
                left_out += 1
            else:
                file.write(framed(serialise_example(image, class_id, private=True)))
                written += 1
    return written, left_out


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)
