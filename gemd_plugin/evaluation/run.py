"""`evaluate`: several heads on the same episodes of several datasets."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from gemd_plugin.assembly import load_backbone
from gemd_plugin.contract import Head
from gemd_plugin.data.features import FeatureSet
from gemd_plugin.data.source import ImageSet
from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB
from gemd_plugin.describing.embedder import Embedder
from gemd_plugin.devices import choose_device
from gemd_plugin.evaluation import record
from gemd_plugin.evaluation.datasets import Dataset, embedders, open_sets
from gemd_plugin.evaluation.forecast import Load, forecast
from gemd_plugin.evaluation.jobs import Job, entrants
from gemd_plugin.evaluation.journal import Journal
from gemd_plugin.evaluation.predictions import PREDICTIONS, Answers, write_predictions
from gemd_plugin.evaluation.results import RESULTS, partial_folder, results_content, write_results
from gemd_plugin.evaluation.runner import Runner
from gemd_plugin.evaluation.settings import Counts, Machine, Sampling, Tuning, listed
from gemd_plugin.evaluation.tuning import Search, validation_set
from gemd_plugin.files import PathLike
from gemd_plugin.finetuning.finetune import FineTuning
from gemd_plugin.outputs import Output, check_outputs

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def evaluate(
    datasets: Any,
    heads: str | Sequence[str] | Mapping[str, Head] | None = None,
    backbone: str | nn.Module | None = None,
    *,
    checkpoint: PathLike | None = None,
    trained: Head | None = None,
    image_size: int | None = None,
    downsample: str | None = None,
    decoding: str = "auto",
    split: str = "test",
    split_file: PathLike | None = None,
    images_per_class: int | None = None,
    protocol: Counts | Sequence[Counts] = None,
    episodes: int = 600,
    seed: int = 0,
    finetune: str | FineTuning | Sequence[str | FineTuning] | None = None,
    views: str | Sequence[str] = (),
    tune: bool | Mapping[str, Any] = False,
    device: str | torch.device = "auto",
    fabric: "Fabric | None" = None,
    batch_size: int | None = None,
    cache: bool = True,
    disk_gb: float = DEFAULT_DISK_GB,
    memory_gb: float = DEFAULT_MEMORY_GB,
    out: PathLike | None = None,
    predictions: PathLike | None = None,
    progress: bool | Literal["notes"] = True,
) -> dict[str, Any]:
    """Evaluate `heads` on the same seeded episodes, and return the content of results.json.

    The arguments are the flags of `gemd eval`. Modules that are passed in, and torch's generators, stay as they are.

    Args:
        datasets: a folder, a file of ready features, a built-in name, an `ImageSet` or a labelled torch Dataset,
            or a list of them.
        heads: specs such as "gemd_t:dim=128", or modules by label. By default the checkpoint's, or gemd_t.
        trained: a head trained with `backbone`, which passes on its reduction and weights as a checkpoint's does.
        protocol: the counts, such as {"ways": 5, "shots": 1}, with "sampler" and "dirichlet". A list runs several.
        views: kinds of further views of each support image: "mirror", "zoom", "shift" or "turn".
        tune: choose each head's options on validation classes. A mapping may set "on", "trials" and "episodes".
        fabric: shards the episodes over its processes. Each of them gets the whole result.
        batch_size: images in one pass of the backbone. By default it follows the free memory.
        out: where to write the results. An interrupted run with the same `out` goes on where it stopped.
        progress: show progress bars, what was read and chosen, and how long a long run will take.
            "notes" leaves the bars out.
    """
    sampling = Sampling(split, split_file, images_per_class, listed(protocol), episodes, seed, decoding)
    tuning, given = Tuning.parse(tune), listed(datasets)
    rank, world = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
    place, notes = choose_device(device) if fabric is None else fabric.device, bool(progress) and rank == 0
    machine = Machine(
        place, rank, world, disk_gb if cache else 0, memory_gb, batch_size, notes and progress != "notes", notes
    )
    inputs = [backbone, checkpoint, split_file, *given, *listed(tuning and tuning.on)]
    check_outputs(
        Output(out, RESULTS),
        Output(predictions, PREDICTIONS, "--predictions"),
        inputs=[path for path in inputs if isinstance(path, str | os.PathLike)],
        announce=notes,
    )
    runner = Runner(machine, None if out is None else Journal(partial_folder(out)))

    with torch.random.fork_rng(devices=[place] if place.type == "cuda" else []):
        sets = open_sets(given, sampling)
        _require_distinct("dataset", [images.name for images in sets])
        model: dict[str, Any] = {"backbone": backbone, "checkpoint": checkpoint}
        model |= {"image_size": image_size, "downsample": downsample}
        pictures = [images for images in sets if not isinstance(images, FeatureSet)]
        if not pictures and (idle := [name for name, value in model.items() if value is not None]):
            raise ValueError(f"Ready features pass no backbone, so {idle[0]} would change nothing. Leave it out.")
        base = functools.cache(lambda: load_backbone(trained_head=trained, **model))
        embed = embedders(base, decoding, machine)
        tested = [Dataset(images, sampling, embed) for images in sets]
        validation = [] if tuning is None else _validation(given, sets, tuning, sampling, embed)
        for dataset in dict.fromkeys([*tested, *(own for group in validation for own in group)]):
            runner.say(dataset.whole.summary())
        for images in pictures:
            base().provenance.warn_if_trained_on(images)

        if pictures:
            trained = base().trained_head if heads else base().default_head()
        lineup = entrants(heads, finetune, listed(views), trained)
        _require_distinct("head", [entrant.label for entrant in lineup])
        _require_distinct("protocol", [sampler.protocol.title for sampler in tested[0].samplers])
        jobs = [entrant.job(own, sampler) for own in tested for entrant in lineup for sampler in own.samplers]
        for job in jobs:
            job.check(episodes)
        searches = {} if tuning is None else _searches(jobs, dict(zip(tested, validation, strict=True)), tuning)
        settings = record.model_settings(base() if pictures else None, checkpoint)
        settings |= record.run_settings(jobs, sampling, place)
        for dataset in tested:
            dataset.search_for_copies()
        rows, answers = _run(runner, jobs, searches, episodes, settings, keep=predictions is not None)

    if rank == 0 and out is not None:
        write_results(out, settings, rows)
    if rank == 0 and predictions is not None:
        write_predictions(predictions, answers, protocols=len(sampling.protocols) > 1)
    if rank == 0 and runner.journal is not None:
        runner.journal.discard()
    return results_content(settings, rows)


def _require_distinct(kind: str, names: list[str]) -> None:
    if not names:
        raise ValueError(f"Give at least one {kind}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The {kind} name {repeated[0]!r} occurs twice, so its results could not be told apart.")


def _validation(
    given: list[Any], sets: list[ImageSet], tuning: Tuning, sampling: Sampling, embed: Callable[[ImageSet], Embedder]
) -> list[tuple[Dataset, ...]]:
    """For each tested set, the datasets on which its heads are tuned."""

    def opened(data: Any, tested: list[ImageSet]) -> Dataset:
        split_file = sampling.split_file if any(data is own or data == own for own in given) else None
        images = validation_set(data, split_file, tested, named=tuning.on is not None)
        return Dataset(images, sampling, embed, validating=True)

    if tuning.on is None:
        return [(opened(data, [images]),) for data, images in zip(given, sets, strict=True)]
    return [tuple(opened(data, sets) for data in listed(tuning.on))] * len(sets)


def _searches(jobs: list[Job], validation: dict[Dataset, tuple[Dataset, ...]], tuning: Tuning) -> dict[Job, Search]:
    """Each job's search. Jobs of one entrant and protocol share it, if they are tuned on the same data."""
    shared: dict[object, Search] = {}
    searches = {}
    for job in jobs:
        datasets, protocol = validation[job.dataset], job.dataset.samplers.index(job.sampler)
        if (key := (job.entrant.label, datasets, protocol)) not in shared:
            shared[key] = Search(job.entrant, [(own, own.samplers[protocol]) for own in datasets], tuning)
        searches[job] = shared[key]
    return searches


def _run(
    runner: Runner, jobs: list[Job], searches: dict[Job, Search], episodes: int, settings: dict[str, Any], keep: bool
) -> tuple[list[dict[str, Any]], list[Answers]]:
    """Every job's row, which the journal gets as soon as it is finished, and its answers if they are to be kept."""
    if runner.machine.notes:
        trials = {job: Load(own.episodes, own.trials) for own in searches.values() for job in own.first if own.trials}
        forecast(runner, trials | dict.fromkeys(jobs, Load(episodes)))
    rows = []
    answers: list[Answers] = []
    for _, alike in groupby(jobs, lambda job: (job.dataset, job.entrant.label)):
        for job in alike:
            tuning = searches[job].record(runner) if searches else None
            if tuning and tuning["chosen"]:
                job = job.entrant.given(tuning["chosen"]).job(job.dataset, job.sampler)
                job.check(episodes)
            outcomes = runner.finish(job, episodes)
            rows.append(record.row(job, outcomes, tuning))
            if runner.journal is not None and runner.machine.rank == 0:
                write_results(runner.journal.row_path(job.key), settings, rows[-1:])
            if keep:
                answers.append((job.sampler, job.entrant.label, outcomes))
        runner.forget()
    return rows, answers
