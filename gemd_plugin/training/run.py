"""One run's saved state. The first process does all reading and writing, and tells the others how it went."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from gemd_plugin.errors import GemdError
from gemd_plugin.files import atomic_path
from gemd_plugin.storage.checkpoints import FINAL_FILE, FORMAT_VERSION, KIND, LATEST_FILE, model_to_parts
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file
from gemd_plugin.training.logs import Logs, Row
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.recipe import Runtime
from gemd_plugin.training.run_folder import claim
from gemd_plugin.training.stopping import deferred_signals

if TYPE_CHECKING:
    from lightning.fabric import Fabric

Saved = tuple[dict[str, Tensor], dict[str, Any]]
"""The tensors and the description in one of our checkpoints."""

_Result = TypeVar("_Result")
_PLOT_SECONDS = 60


@dataclass
class Position:
    """How far a run has come. It is saved with the weights that it belongs to."""

    stage: int = 0
    step: int = 0
    validated: int = 0
    """The step of this stage's latest validation."""
    best: float | None = None
    window: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """The sums of loss and accuracy since the latest row of the log, and the steps that they cover."""
    rows: list[Row] = field(default_factory=list)


class Run:
    """A claimed folder. `resumed` holds its latest save until the stage that it belongs to takes it."""

    def __init__(self, folder: Path, fabric: "Fabric", runtime: Runtime) -> None:
        self.folder, self.fabric, self.runtime = folder, fabric, runtime
        self.talks = runtime.progress and fabric.is_global_zero
        self.position = Position()
        self.resumed: Saved | None = None
        self.signals: list[int] = []
        self._logs = Logs(folder, self.position.rows)

    @property
    def workers(self) -> int:
        if self.runtime.workers is not None or self.fabric.device.type != "cuda":
            return self.runtime.workers or 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(8, cores // torch.cuda.device_count())

    @contextmanager
    def opened(self, identity: dict[str, Any]) -> Iterator[None]:
        """Claim the folder, take up its latest save, and defer signals to the ends of steps."""
        with ExitStack() as stack:
            self._on_first(lambda: stack.enter_context(claim(self.folder, identity)))
            if self._on_first((self.folder / LATEST_FILE).exists):
                self.resumed = self.read(LATEST_FILE)
                self.position = Position(**self.resumed[1]["position"])
            self._logs = Logs(self.folder, self.position.rows)
            self._on_first(self._logs.begin)
            self.signals = stack.enter_context(deferred_signals())
            try:
                yield
            finally:
                if self.fabric.is_global_zero:
                    with suppress(OSError):  # a missing picture must not hide why the run ended
                        self._logs.plot()

    def say(self, line: str) -> None:
        if self.talks:
            tqdm.write(line, file=sys.stderr)

    def log(self, row: Row) -> None:
        self.position.rows.append(row)
        self._on_first(self._logs.note_last_row)

    def read(self, name: str) -> Saved:
        return self._on_first(lambda: read_tensor_file(self.folder / name, KIND, FORMAT_VERSION))

    def save_latest(self, objective: Objective, momentum: dict[str, Tensor], precision: dict[str, Any]) -> None:
        self._write(LATEST_FILE, objective, momentum, {"position": asdict(self.position), "precision": precision})
        self._on_first(lambda: self._logs.plot(unless_within=_PLOT_SECONDS))

    def save_best(self, stage: str, objective: Objective) -> None:
        self._write(f"{stage}.safetensors", objective, {}, {}, validation_accuracy=self.position.best)

    def finish_stage(self, stage: str) -> None:
        """Make the stage's best weights the run's result, and stand at the start of the next stage."""

        def copy() -> None:
            with atomic_path(self.folder / FINAL_FILE) as scratch:
                shutil.copyfile(self.folder / f"{stage}.safetensors", scratch)

        self._on_first(copy)
        self.position = Position(stage=self.position.stage + 1, rows=self.position.rows)

    def what_is_kept(self) -> str:
        latest = self.folder / LATEST_FILE
        return f"The last good checkpoint, {latest}, is intact." if latest.exists() else "Nothing had been saved."

    def _write(
        self, name: str, objective: Objective, tensors: dict[str, Tensor], entries: dict[str, Any], **metadata: Any
    ) -> None:
        _, description = model_to_parts(objective.model)
        description["metadata"] |= {"step": self.position.step, **metadata}
        tensors = objective.saved_tensors() | tensors
        self._on_first(
            lambda: write_tensor_file(self.folder / name, KIND, FORMAT_VERSION, tensors, description | entries)
        )

    def _on_first(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` in the first process. Every process gets its result, or raises its error."""
        outcome: Any = None
        if self.fabric.is_global_zero:
            try:
                outcome = action()
            except OSError as error:
                outcome = GemdError(
                    f"Cannot use {error.filename or self.folder}: {error.strerror or error}. "
                    f"{self.what_is_kept()} Mend that, and the same command resumes."
                )
            except (GemdError, ValueError) as error:
                outcome = error
        if isinstance(outcome := self.fabric.broadcast(outcome), Exception):
            raise outcome
        return outcome
