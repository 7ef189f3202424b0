"""Running jobs: this process's share of their episodes, less what the journal holds already."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch

from gemd_plugin.evaluation.descriptions import Descriptions
from gemd_plugin.evaluation.episodes import EpisodeLoop, episode_content
from gemd_plugin.evaluation.jobs import Job
from gemd_plugin.evaluation.journal import Journal, Outcome
from gemd_plugin.evaluation.settings import Machine
from gemd_plugin.printing import note, plain_text
from gemd_plugin.progress import progress_bar


class Runner:
    def __init__(self, machine: Machine, journal: Journal | None) -> None:
        self.machine, self.journal = machine, journal
        self.loop = lru_cache(1)(lambda job: EpisodeLoop(job, self._descriptions))
        self._done: dict[Job, dict[int, Outcome]] = {}
        self._descriptions = Descriptions(machine.cache_gb)

    def say(self, text: str) -> None:
        if self.machine.notes:
            note(plain_text(text))

    def forget(self) -> None:
        """Free the descriptions, which the jobs to come have no use for."""
        self.loop.cache_clear()
        self._descriptions = Descriptions(self.machine.cache_gb)

    def pending(self, job: Job, episodes: int) -> list[int]:
        """The indices that this process has yet to run."""
        share = range(self.machine.rank, episodes, self.machine.world)
        if job not in self._done:
            self._done[job] = self._resumed(job, share)
        return [index for index in share if index not in self._done[job]]

    def advance(self, job: Job, indices: Sequence[int]) -> Iterator[Outcome]:
        """Run some of the pending episodes."""
        for outcome in self.loop(job).outcomes(indices) if indices else ():
            if self.journal is not None:
                self.journal.append(job.key, outcome)
            self._done[job][outcome.index] = outcome
            yield outcome

    def finish(self, job: Job, episodes: int, *, bar: bool = True) -> list[Outcome]:
        """The outcomes of all the job's episodes, from every process, in order."""
        pending, show = self.pending(job, episodes), bar and self.machine.bars
        done = len(self._done[job])
        with progress_bar(done + len(pending), plain_text(job.title), "episode", show=show, initial=done) as shown:
            self._descriptions.on_batch = _counting_images(shown)
            for _ in self.advance(job, pending):
                shown.update()
        shares = [list(self._done.pop(job).values())] * self.machine.world
        if self.machine.world > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        return sorted((outcome for share in shares for outcome in share), key=lambda outcome: outcome.index)

    def _resumed(self, job: Job, share: range) -> dict[int, Outcome]:
        """The journal's outcomes whose images are still the same."""
        held = [own for own in self.journal.read(job.key) if own.index in share] if self.journal else []
        done = {}
        for outcome in held:
            episode = job.sampler[outcome.index]
            if outcome.content == episode_content(
                episode, map(job.dataset.current_key, episode.support + episode.query)
            ):
                done[outcome.index] = outcome
        if held:
            changed = len({outcome.index for outcome in held}) - len(done)
            again = f"; {changed} more had finished, but their images have changed" if changed else ""
            self.say(f"{job.title}: resuming after {len(done)} of {len(share)} episodes{again}")
        return done


def _counting_images(bar: Any) -> Callable[[int], None]:
    """Keeps a bar alive while a batch of episodes waits for its images, which can take minutes."""
    total = 0

    def count(images: int) -> None:
        nonlocal total
        total += images
        bar.set_postfix_str(f"{total:,} images described", refresh=False)
        bar.miniters = 0  # or it would wait for an episode to end
        bar.update(0)

    return count
