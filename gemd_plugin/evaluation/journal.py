"""The record of finished episodes, from which an interrupted evaluation goes on."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    """One head's answers in one episode. `content` is a hash of that episode's images."""

    index: int
    content: str
    accuracy: float
    seconds: float
    predicted: list[int]
    probabilities: list[float]


class Journal:
    """JSON lines in a folder, one file per job and process. A job's key holds all that its answers depend on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = uuid.uuid4().hex
        self._jobs: set[str] = set()

    def read(self, job: str) -> dict[int, Outcome]:
        self._jobs.add(job)
        outcomes = {}
        for file in self.folder.glob(f"{job}-*.jsonl"):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a kill can cut the last line
                    outcome = Outcome(**json.loads(line))
                    outcomes[outcome.index] = outcome
        return outcomes

    def append(self, job: str, outcome: Outcome) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{job}-{self._writer}.jsonl").open("a") as file:
            file.write(json.dumps(vars(outcome)) + "\n")

    def discard(self) -> None:
        """Remove this run's jobs, once their results are safe. Another run's stay."""
        for job in self._jobs:
            for file in self.folder.glob(f"{job}-*.jsonl"):
                file.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
