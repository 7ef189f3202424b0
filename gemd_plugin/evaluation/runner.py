"""Running jobs. Each process runs its share of the episodes, and skips those that are in the journal."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch

from gemd_plugin.data.episodes import Episode
from gemd_plugin.evaluation.descriptions import DescriptionCache
from gemd_plugin.evaluation.episodes import EpisodeLoop, episode_content
from gemd_plugin.evaluation.jobs import EvaluationJob
from gemd_plugin.evaluation.journal import EpisodeResult, Journal
from gemd_plugin.evaluation.settings import Machine
from gemd_plugin.printing import note, plain_text
from gemd_plugin.progress import progress_bar


class Runner:
    """Runs jobs in one or several parts, and keeps their finished episodes until `finish` returns them."""

    def __init__(self, machine: Machine, journal: Journal | None) -> None:
        self.machine, self.journal = machine, journal
        self._finished: dict[EvaluationJob, dict[int, EpisodeResult]] = {}
        self._cache = DescriptionCache(machine.cache_gb)
        self._latest_loop: EpisodeLoop | None = None

    def say(self, text: str) -> None:
        if self.machine.notes:
            note(plain_text(text))

    def loop(self, job: EvaluationJob) -> EpisodeLoop:
        if self._latest_loop is None or self._latest_loop.job is not job:
            self._latest_loop = EpisodeLoop(job, self._cache)
        return self._latest_loop

    def free_descriptions(self) -> None:
        """Call this when the next jobs have another head or dataset."""
        self._latest_loop = None
        self._cache = DescriptionCache(self.machine.cache_gb)

    def pending(self, job: EvaluationJob, episodes: int) -> list[int]:
        """The indices of the episodes that this process has still to run."""
        share = range(self.machine.rank, episodes, self.machine.processes)
        if job not in self._finished:
            self._finished[job] = self._resume(job, share)
        return [index for index in share if index not in self._finished[job]]

    def describe(self, job: EvaluationJob, episodes: Sequence[Episode]) -> None:
        """Put the descriptions that these episodes need into the cache."""
        show = self.machine.bars and len(episodes) > 1
        with progress_bar(None, plain_text(f"describing {job.title}"), "image", show=show) as bar:
            self._cache.on_batch = bar.update
            self.loop(job).describe(episodes)

    def advance(self, job: EvaluationJob, indices: Sequence[int], bar: Any = None) -> list[EpisodeResult]:
        """Run some of the pending episodes, and count them on the progress `bar`."""
        if not indices:
            return []
        self._cache.on_batch = _image_counter(bar)
        with closing(self.loop(job).run(indices)) as results:  # an interruption must stop the threads that work ahead
            for result in results:
                if self.journal is not None:
                    self.journal.append(job.key, result)
                self._finished[job][result.index] = result
                if bar is not None:
                    bar.update()
        return [self._finished[job][index] for index in indices]

    def finish(self, job: EvaluationJob, episodes: int, *, show_bar: bool = True) -> list[EpisodeResult]:
        """Run the pending episodes. Return all the job's episodes, from all processes, in order."""
        pending = self.pending(job, episodes)
        done = len(self._finished[job])
        show = show_bar and self.machine.bars
        with progress_bar(done + len(pending), plain_text(job.title), "episode", show=show, initial=done) as bar:
            self.advance(job, pending, bar)
        results = list(self._finished.pop(job).values())
        if self.machine.processes > 1:
            shares: list[Any] = [None] * self.machine.processes
            torch.distributed.all_gather_object(shares, results)
            results = [result for share in shares for result in share]
        return sorted(results, key=lambda result: result.index)

    def _resume(self, job: EvaluationJob, share: range) -> dict[int, EpisodeResult]:
        """Take from the journal the episodes whose images have not changed."""
        if self.journal is None:
            return {}
        stored = [result for result in self.journal.read(job.key) if result.index in share]
        unchanged = {}
        for result in stored:
            episode = job.sampler[result.index]
            keys = map(job.dataset.current_key, episode.support + episode.query)
            if result.content == episode_content(episode, keys):
                unchanged[result.index] = result
        if stored:
            changed = len({result.index for result in stored}) - len(unchanged)
            if changed:
                self.journal.row_path(job.key).unlink(missing_ok=True)
            remark = f"; {changed} more had finished, but their images have changed" if changed else ""
            self.say(f"{job.title}: resuming after {len(unchanged)} of {len(share)} episodes{remark}")
        return unchanged


def _image_counter(bar: Any) -> Callable[[int], None]:
    """Show the described images on the bar. A batch of episodes can wait minutes for its images."""
    total = 0

    def count(images: int) -> None:
        nonlocal total
        total += images
        if bar is not None:
            bar.set_postfix_str(f"{total:,} images described", refresh=False)
            bar.miniters = 0  # otherwise tqdm redraws only when an episode has finished
            bar.update(0)

    return count
