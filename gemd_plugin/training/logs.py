"""A run's curves, as CSV, TensorBoard events and a picture."""

import csv
import io
import time
from pathlib import Path
from typing import Any

from gemd_plugin.files import atomic_path, write_text

Row = dict[str, Any]
_SCALARS = ("loss", "accuracy", "lr", "images_per_second", "validation_accuracy")


class Logs:
    """Writes `rows`, the history that checkpoints carry."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self.folder, self.rows = folder, rows
        self._events_name = f"events.out.tfevents.{int(time.time())}.gemd"
        self._plotted = time.monotonic()

    def begin(self) -> None:
        """Write the logs afresh, so that the steps which a resumed run repeats are in them once."""
        for stale in self.folder.glob("tensorboard/*/events.out.tfevents.*.gemd"):
            stale.unlink()
        self._write(self.rows)

    def note_last_row(self) -> None:
        self._write(self.rows[-1:])

    def plot(self, unless_within: float = 0) -> None:
        """Draw curves.png, unless it was drawn, or the run began, within so many seconds."""
        if not self.rows or time.monotonic() - self._plotted < unless_within:
            return
        from matplotlib.figure import Figure

        self._plotted = time.monotonic()
        figure = Figure(figsize=(12, 3.5), layout="constrained")
        titles = {"loss": "Training loss", "accuracy": "Training accuracy (%)"}
        titles["validation_accuracy"] = "Accuracy on validation episodes (%)"
        panels = figure.subplots(1, len(titles))
        for panel, (name, title) in zip(panels, titles.items(), strict=True):
            for stage in dict.fromkeys(row["stage"] for row in self.rows):
                rows = [row for row in self.rows if row["stage"] == stage and name in row]
                marker = "o" if len(rows) < 30 else ""
                panel.plot([row["step"] for row in rows], [row[name] for row in rows], marker=marker, label=stage)
            panel.set(title=title, xlabel="step")
        panels[0].legend()
        with atomic_path(self.folder / "curves.png", durable=False) as scratch:
            figure.savefig(scratch, dpi=100)

    def _write(self, new: list[Row]) -> None:
        table = io.StringIO()
        writer = csv.DictWriter(table, ("stage", "step", *_SCALARS), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write_text(self.folder / "log.csv", table.getvalue())
        for row in new:
            self._append_event(row)

    def _append_event(self, row: Row) -> None:
        """Not through `SummaryWriter`, whose background thread would hide a full disk."""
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
