"""The record of finished episodes and rows, from which an interrupted evaluation goes on."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    """One head's answers in one episode.

    Attributes:
        content: a hash of that episode's images.
        copies: how many of its queries are copies of a support image.
    """

    index: int
    content: str
    accuracy: float
    seconds: float
    predicted: list[int]
    probabilities: list[float]
    copies: int = 0


class Journal:
    """JSON lines in a folder, one file per job and process, and a results file for each finished row."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = uuid.uuid4().hex
        self._jobs: set[str] = set()

    def read(self, job: str) -> list[Outcome]:
        """Where an episode's images have changed between runs, it has an outcome for each version."""
        self._jobs.add(job)
        outcomes = []
        for file in self.folder.glob(f"{job}-*.jsonl"):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a kill can cut the last line
                    outcomes.append(Outcome(**json.loads(line)))
        return outcomes

    def append(self, job: str, outcome: Outcome) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{job}-{self._writer}.jsonl").open("a") as file:
            file.write(json.dumps(vars(outcome)) + "\n")

    def row_path(self, job: str) -> Path:
        return self.folder / f"{job}-row.json"

    def discard(self) -> None:
        """Remove this run's jobs, once their results are safe. Another run's stay."""
        for job in self._jobs:
            for file in self.folder.glob(f"{job}-*"):
                file.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
