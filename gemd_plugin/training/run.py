"""One run's saved state. The first process does all reading and writing, and tells the others how it went."""

import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from tqdm import tqdm

from gemd_plugin.errors import GemdError, ResultWarning
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.printing import note
from gemd_plugin.storage.checkpoints import FINAL_FILE, FORMAT_VERSION, KIND, LATEST_FILE, model_to_parts
from gemd_plugin.storage.tensor_files import read_tensor_file, write_tensor_file
from gemd_plugin.training.logs import Logs, Row
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.recipe import Runtime
from gemd_plugin.training.run_folder import START_FILE, Identity, claim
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
    steps: int = 0
    """This stage's length, which stays when damaged images are removed."""
    validated: int = 0
    """The step of this stage's latest validation."""
    best: float | None = None
    window: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """The sums of loss and accuracy since the latest row of the log, and the steps that they cover."""
    rows: list[Row] = field(default_factory=list)
    result: str | None = None
    """The file that is the run's result so far."""
    to_beat: float | None = None
    """Its validation accuracy, in a run that was given trained weights."""


class Run:
    """A claimed folder. `resumed` holds its latest save until the stage that it belongs to takes it."""

    def __init__(self, folder: Path, fabric: "Fabric", runtime: Runtime) -> None:
        self.folder, self.fabric, self.runtime = folder, fabric, runtime
        self.talks = runtime.progress and fabric.is_global_zero
        self.position = Position()
        self.resumed: Saved | None = None
        self.signals: list[int] = []
        self._logs = Logs(folder, self.position.rows)

    @contextmanager
    def opened(self, identity: Identity, inputs: Sequence[PathLike | None]) -> Iterator[None]:
        """Claim the folder, take up its latest save, and defer signals to the ends of steps."""
        with ExitStack() as stack:
            self.on_first(lambda: stack.enter_context(claim(self.folder, identity, inputs)))
            if self.on_first((self.folder / LATEST_FILE).exists):
                self.resumed = self.read(LATEST_FILE)
                self.position = Position(**self.resumed[1]["position"])
            self._logs = Logs(self.folder, self.position.rows)
            self.on_first(self._logs.begin)
            self.signals = stack.enter_context(deferred_signals())
            try:
                yield
            finally:
                if self.fabric.is_global_zero:
                    with suppress(OSError):  # a missing picture must not hide why the run ended
                        self._logs.plot()

    def say(self, line: str) -> None:
        if self.talks:
            with tqdm.external_write_mode(sys.stderr):
                note(line)

    def log(self, row: Row) -> None:
        self.position.rows.append(row)
        self.on_first(self._logs.note_last_row)

    def log_validation(self, stage: str, accuracy: float, remark: str = "") -> None:
        self.log({"stage": stage, "step": self.position.step, "validation_accuracy": accuracy})
        self.say(f"{stage}, step {self.position.step}{remark}: {accuracy:.2f}% on validation episodes")

    def read(self, name: str) -> Saved:
        return self.on_first(lambda: read_tensor_file(self.folder / name, KIND, FORMAT_VERSION))

    def save_latest(self, objective: Objective, optimizer: dict[str, Tensor], precision: dict[str, Any]) -> None:
        entries = {"position": asdict(self.position), "precision": precision}
        self._write(LATEST_FILE, objective.model, objective.saved_tensors() | optimizer, entries)
        self.on_first(lambda: self._logs.plot(unless_within=_PLOT_SECONDS))

    def save_best(self, stage: str, objective: Objective) -> None:
        tensors, accuracy = objective.saved_tensors(), self.position.best
        self._write(f"{stage}.safetensors", objective.model, tensors, {}, validation_accuracy=accuracy)

    def save_start(self, model: FewShotModel, softmax: dict[str, Tensor], accuracy: float) -> None:
        """Keep the weights that the run was given. They are its result until a stage does as well."""
        self._write(START_FILE, model, model.state_dict() | softmax, {}, validation_accuracy=accuracy)
        self.position.result, self.position.to_beat = START_FILE, accuracy

    def finish_stage(self, stage: str) -> None:
        """Write the run's result so far, and stand at the start of the next stage."""
        done = self.position
        if done.to_beat is None or done.best is None or done.best >= done.to_beat:
            done.result, done.to_beat = f"{stage}.safetensors", None if done.to_beat is None else done.best
        elif self.fabric.is_global_zero:
            warnings.warn(
                f"{stage} reached {done.best:.2f}% on validation episodes, below the {done.to_beat:.2f}% of "
                f"{done.result}, which stays the result. Try a lower --lr; for pretrained weights, --recipe adapt.",
                ResultWarning,
                stacklevel=2,
            )

        def copy() -> None:
            with atomic_path(self.folder / FINAL_FILE) as scratch:
                shutil.copyfile(self.folder / Path(str(done.result)).name, scratch)

        self.on_first(copy)
        self.position = Position(stage=done.stage + 1, rows=done.rows, result=done.result, to_beat=done.to_beat)

    def what_is_kept(self) -> str:
        latest = self.folder / LATEST_FILE
        return f"The last good checkpoint, {latest}, is intact." if latest.exists() else "Nothing had been saved."

    def _write(
        self, name: str, model: FewShotModel, tensors: dict[str, Tensor], entries: dict[str, Any], **metadata: Any
    ) -> None:
        _, description = model_to_parts(model)
        description["metadata"] |= {"step": self.position.step, **metadata}
        self.on_first(
            lambda: write_tensor_file(self.folder / name, KIND, FORMAT_VERSION, tensors, description | entries)
        )

    def on_first(self, action: Callable[[], _Result]) -> _Result:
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
