"""A run's log, as CSV, as TensorBoard events, and as a plot."""

import csv
import io
import time
from pathlib import Path
from typing import Any

from gemd_plugin.files import atomic_path, write_text

LogRow = dict[str, Any]
_SCALARS = ("loss", "accuracy", "lr", "images_per_second", "validation_accuracy")
_PANELS = {
    "loss": "Training loss",
    "accuracy": "Training accuracy (%)",
    "validation_accuracy": "Accuracy on validation episodes (%)",
}


class Logs:
    """Writes `rows` into `folder`. The run adds to that list, and saves it in its checkpoints."""

    def __init__(self, folder: Path, rows: list[LogRow]) -> None:
        self.folder, self.rows = folder, rows
        self._events_name = f"events.out.tfevents.{int(time.time())}.gemd"
        self._plotted = time.monotonic()

    def rewrite(self) -> None:
        """Write the logs from the start. A resumed run repeats some steps, which must not be in them twice."""
        for stale in self.folder.glob("tensorboard/*/events.out.tfevents.*.gemd"):
            stale.unlink()
        self._write(self.rows)

    def write_last_row(self) -> None:
        self._write(self.rows[-1:])

    def plot(self, unless_within: float = 0) -> None:
        """Draw curves.png, unless it was drawn or the run began less than `unless_within` seconds ago."""
        if not self.rows or time.monotonic() - self._plotted < unless_within:
            return
        from matplotlib.figure import Figure

        self._plotted = time.monotonic()
        figure = Figure(figsize=(12, 3.5), layout="constrained")
        panels = figure.subplots(1, len(_PANELS))
        for panel, (name, title) in zip(panels, _PANELS.items(), strict=True):
            for stage in dict.fromkeys(row["stage"] for row in self.rows):
                rows = [row for row in self.rows if row["stage"] == stage and name in row]
                marker = "o" if len(rows) < 30 else ""
                panel.plot([row["step"] for row in rows], [row[name] for row in rows], marker=marker, label=stage)
            panel.set(title=title, xlabel="step")
        panels[0].legend()
        with atomic_path(self.folder / "curves.png", durable=False) as scratch:
            figure.savefig(scratch, dpi=100)

    def _write(self, new_rows: list[LogRow]) -> None:
        """Replace the whole CSV file, and append the new rows to the events."""
        table = io.StringIO()
        writer = csv.DictWriter(table, ("stage", "step", *_SCALARS), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write_text(self.folder / "log.csv", table.getvalue())
        for row in new_rows:
            self._append_event(row)

    def _append_event(self, row: LogRow) -> None:
        """Write a TFRecord by hand, because the background thread of `SummaryWriter` would hide a full disk."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), step=row["step"])
        for name in _SCALARS:
            if name in row:
                event.summary.value.add(tag=name, simple_value=row[name])
        payload = event.SerializeToString()
        path = self.folder / "tensorboard" / row["stage"] / self._events_name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            for part in (len(payload).to_bytes(8, "little"), payload):
                file.write(part + masked_crc32c(part).to_bytes(4, "little"))
