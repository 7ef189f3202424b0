"""The episodes that have finished, on disk. An interrupted evaluation resumes from them."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EpisodeResult:
    """One head's answers in one episode.

    Attributes:
        content: A hash of the episode's images and their classes.
        accuracy: In percent.
        seconds: The time to fit and score, without the time to describe the images.
        predicted: The predicted target of each query.
        probabilities: The softmax probability of each prediction.
        copies: The number of queries that are copies of a support image.
        overlapped: Whether the backbone worked at the same time, so that `seconds` is more than the head needs.
    """

    index: int
    content: str
    accuracy: float
    seconds: float
    predicted: list[int]
    probabilities: list[float]
    copies: int = 0
    overlapped: bool = False


class Journal:
    """A folder with a file of JSON lines for each job and process, and a results file for each finished job.

    The runs of an experiment share the folder, and the files of each start with its own `prefix`. Its rows get the
    display name `name`.
    """

    def __init__(self, folder: Path, prefix: str = "", name: str | None = None) -> None:
        self.folder, self.prefix, self.name = folder, prefix, name
        self._writer = uuid.uuid4().hex
        self._job_keys: set[str] = set()

    def read(self, job_key: str) -> list[EpisodeResult]:
        """Read a job's episodes. An episode occurs more than once if its images changed between runs."""
        self._job_keys.add(job_key)
        results = []
        for file in self.folder.glob(f"{self.prefix}{job_key}-*.jsonl"):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a killed process may have written half a line
                    results.append(EpisodeResult(**json.loads(line)))
        return results

    def append(self, job_key: str, result: EpisodeResult) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{self.prefix}{job_key}-{self._writer}.jsonl").open("a") as file:
            file.write(json.dumps(vars(result)) + "\n")

    def row_path(self, job_key: str) -> Path:
        return self.folder / f"{self.prefix}{job_key}-row.json"

    def discard(self) -> None:
        """Remove the files of this run's jobs, once the results are written. Those of other runs stay."""
        for job_key in self._job_keys:
            for file in self.folder.glob(f"{self.prefix}{job_key}-*"):
                file.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
