"""`evaluate`: several heads on the same episodes of several datasets."""

import copy
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gemd_plugin.backbones.create import DEFAULT_BACKBONE, Backbone, frozen_backbone
from gemd_plugin.contract import Head, evaluating
from gemd_plugin.data.episodes import EpisodeSampler, Protocol, default_protocol
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.data.source import ImageSet
from gemd_plugin.data.subset import limit_images
from gemd_plugin.data.torch_dataset import from_torch_dataset
from gemd_plugin.devices import choose_device
from gemd_plugin.errors import check_choice, check_integer, check_number
from gemd_plugin.evaluation.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB, DiskCache
from gemd_plugin.evaluation.episodes import episode_content, run_episodes
from gemd_plugin.evaluation.features import Embedder, MapStore, weights_fingerprint
from gemd_plugin.evaluation.journal import Journal, Outcome
from gemd_plugin.evaluation.predictions import write_predictions
from gemd_plugin.evaluation.results import FORMAT_VERSION, mean_and_interval, write_results
from gemd_plugin.files import PathLike, check_writable, digest
from gemd_plugin.finetuning.finetune import FineTuning, parse_finetuning
from gemd_plugin.models.assembly import build_head
from gemd_plugin.plugins import open_dataset
from gemd_plugin.progress import progress_bar
from gemd_plugin.storage.checkpoints import load_checkpoint, warn_if_trained_on
from gemd_plugin.version import __version__

if TYPE_CHECKING:
    from lightning.fabric import Fabric


@dataclass(frozen=True)
class _Entrant:
    """One column of the comparison."""

    label: str
    head: Head
    finetune: FineTuning | None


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
    protocol: Protocol | Mapping[str, Any] | None = None,
    episodes: int = 600,
    seed: int = 0,
    finetune: str | FineTuning | Sequence[str | FineTuning] | None = None,
    device: str | torch.device = "auto",
    fabric: "Fabric | None" = None,
    cache: bool = True,
    disk_gb: float = DEFAULT_DISK_GB,
    memory_gb: float = DEFAULT_MEMORY_GB,
    out: PathLike | None = None,
    predictions: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Evaluate `heads` on the same seeded episodes, and return the content of results.json.

    The arguments are the flags of `gemd eval`. Modules that are passed in stay as they are.

    Args:
        datasets: a folder, a built-in name, an `ImageSet` or a labelled torch Dataset, or a list of them.
        heads: specs such as "gemd_t:dim=128", or modules by label. By default the checkpoint's, or gemd_t.
        trained: a head trained with `backbone`, which passes on its reduction and weights as a checkpoint's does.
        protocol: the counts, such as {"ways": 5, "shots": 1}, and "sampler".
        fabric: shards the episodes over its processes. Each of them gets the whole result.
        out: where to write the results. An interrupted run with the same `out` goes on where it stopped.
    """
    check_integer("episodes", episodes)
    check_number("disk_gb", disk_gb, zero=True)
    check_number("memory_gb", memory_gb, zero=True)
    check_choice("decoding", decoding, ("auto", "official", "backbone"))
    for path in filter(None, (out, predictions)):
        check_writable(path)
    place = choose_device(device) if fabric is None else fabric.device
    rank, world = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
    samplers = _samplers(datasets, split, split_file, images_per_class, protocol, seed, episodes)

    metadata = None
    if checkpoint is not None:
        if backbone is not None:
            raise ValueError("Give a backbone or a checkpoint, not both: a checkpoint holds its own.")
        model = load_checkpoint(checkpoint)
        backbone, trained, metadata = model.backbone, model.head, model.metadata
        for sampler in samplers:
            warn_if_trained_on(model, sampler.images)
    network = frozen_backbone(
        copy.deepcopy(DEFAULT_BACKBONE if backbone is None else backbone), image_size=image_size, downsample=downsample
    )
    network.place(place)
    entrants = _entrants(heads, finetune, network, trained, place)
    journal = None if out is None else Journal(Path(f"{os.fspath(out)}.partial"))

    rows, answers = [], []
    with evaluating(network, *(entrant.head for entrant in entrants)):
        on_disk = cache and disk_gb > 0
        memory_gb /= 1 if on_disk else 2  # maps and descriptions then share it
        store = MapStore(network, place, DiskCache(disk_gb) if on_disk else None, memory_gb)
        wanted = {stage for entrant in entrants for stage in entrant.head.stages}
        for sampler in samplers:
            official = decoding == "official" or (decoding == "auto" and sampler.images.official and trained is None)
            preprocessing = _preprocessing(network.preprocessing, sampler.images, official, metadata or {})
            embedder = Embedder(sampler.images, preprocessing, store, wanted)
            context = _context(sampler, embedder)
            for entrant in entrants:
                row = context | _identity(entrant)
                job = digest(row, store.identity, weights_fingerprint(entrant.head), __version__)
                share = range(rank, episodes, world)
                outcomes = _run(sampler, share, embedder, entrant, journal, job, memory_gb, progress and rank == 0)
                outcomes = _gathered(outcomes, world)
                rows.append(_summary(row, outcomes))
                if predictions is not None:
                    answers.append((sampler, entrant.label, outcomes))

    protocols = {sampler.protocol for sampler in samplers}
    tunings = [entrant.finetune for entrant in entrants if entrant.finetune is not None]
    settings = {
        "backbone": network.name if checkpoint is None else Path(checkpoint).name,
        "backbone_config": network.config,
        "weights": store.weights,
        "checkpoint": metadata and {key: value for key, value in metadata.items() if key != "training_classes"},
        "image_size": network.preprocessing.size,
        **{name: getattr(samplers[0].protocol, name) for name in ("ways", "shots", "queries") if len(protocols) == 1},
        "split": split,
        "episodes": episodes,
        "seed": seed,
        "images_per_class": images_per_class,
        "finetune": {"strategies": sorted({tuning.strategy for tuning in tunings})} if tunings else None,
        "device": torch.cuda.get_device_name(place) if place.type == "cuda" else place.type,
        "version": __version__,
    }
    results = {"format_version": FORMAT_VERSION, "settings": settings, "results": rows}
    if rank == 0 and predictions is not None:
        write_predictions(predictions, answers)
    if rank == 0 and out is not None and journal is not None:
        write_results(out, results)
        journal.discard()
    return results


def _samplers(
    datasets: Any,
    split: str,
    split_file: PathLike | None,
    images_per_class: int | None,
    protocol: Protocol | Mapping[str, Any] | None,
    seed: int,
    episodes: int,
) -> list[EpisodeSampler]:
    samplers = []
    for data in datasets if isinstance(datasets, list | tuple) else [datasets]:
        if isinstance(data, str | os.PathLike):
            data = open_dataset(data, split, split_file)
        elif not isinstance(data, ImageSet):
            data = from_torch_dataset(data, split=split)
        images = data if images_per_class is None else limit_images(data, images_per_class)
        counts = protocol if isinstance(protocol, Protocol) else default_protocol(images, **(protocol or {}))
        samplers.append(EpisodeSampler(images, counts, seed))
        if min(images.class_sizes) < (counts.shot_range or (1, 1))[1] + (counts.queries or 1):
            for index in range(episodes):  # fail now, rather than after hours, if a small class is drawn
                samplers[-1][index]
    _require_distinct("dataset", [sampler.images.name for sampler in samplers])
    return samplers


def _entrants(
    heads: Any, finetune: Any, backbone: Backbone, trained: Head | None, device: torch.device
) -> list[_Entrant]:
    if isinstance(heads, Mapping):
        named = [(label, copy.deepcopy(head)) for label, head in heads.items()]
    else:
        specs = [heads] if isinstance(heads, str) else heads or [(trained and trained.name) or "gemd_t"]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for heads that start from random weights
            named = [(spec, build_head(spec, backbone, trained)) for spec in specs]
    entrants = []
    for label, head in named:
        for spec in finetune if isinstance(finetune, list | tuple) else [finetune]:
            tuning = parse_finetuning(spec)
            suffix = "" if tuning is None else f"+{spec if isinstance(spec, str) else tuning.strategy}"
            entrants.append(_Entrant(label + suffix, head.to(device), tuning and tuning.for_head(head)))
    _require_distinct("head", [entrant.label for entrant in entrants])
    return entrants


def _require_distinct(kind: str, names: list[str]) -> None:
    if not names:
        raise ValueError(f"Give at least one {kind}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The {kind} name {repeated[0]!r} occurs twice, so its results could not be told apart.")


def _preprocessing(own: Preprocessing, images: ImageSet, official: bool, metadata: dict[str, Any]) -> Preprocessing:
    if official:
        own = replace(own, resize="stretch", crop_fraction=1.0, interpolation="bilinear")
    if {metadata.get("omniglot_strokes"), images.omniglot_strokes} == {"black", "white"}:
        warnings.warn(f"The checkpoint was trained on negatives of {images.name}; inverting it to match.", stacklevel=3)
        return own.negative()
    return own


def _context(sampler: EpisodeSampler, embedder: Embedder) -> dict[str, Any]:
    images, data = sampler.images, sampler.images.fingerprint()
    return {
        "dataset": images.name,
        "split": images.split,
        "split_file": images.split_file and Path(images.split_file).name,
        "protocol": asdict(sampler.protocol),
        "preprocessing": asdict(embedder.preprocessing),
        "data_fingerprint": data,
        "episodes_fingerprint": digest(data, images.name, images.split, asdict(sampler.protocol), sampler.seed),
    }


def _identity(entrant: _Entrant) -> dict[str, Any]:
    finetune = entrant.finetune and asdict(entrant.finetune)
    return {"head": entrant.label, "options": entrant.head.options, "finetune": finetune}


def _run(
    sampler: EpisodeSampler,
    indices: range,
    embedder: Embedder,
    entrant: _Entrant,
    journal: Journal | None,
    job: str,
    memory_gb: float,
    progress: bool,
) -> list[Outcome]:
    """The outcomes of `indices`: from the journal where its images are still the same, and otherwise computed."""
    done = {
        index: outcome
        for index, outcome in (journal.read(job) if journal else {}).items()
        if index in indices and outcome.content == episode_content(embedder, sampler[index])
    }
    title = f"{sampler.images.name} {entrant.label}"
    if done and progress:
        print(f"{title}: resuming after {len(done)} of {len(indices)} episodes", file=sys.stderr)
    pending = [index for index in indices if index not in done]
    with progress_bar(len(indices), title, "episode", show=progress, initial=len(done)) as bar:
        for outcome in run_episodes(sampler, pending, embedder, entrant.head, entrant.finetune, memory_gb):
            if journal:
                journal.append(job, outcome)
            done[outcome.index] = outcome
            bar.update()
    return list(done.values())


def _gathered(outcomes: list[Outcome], world: int) -> list[Outcome]:
    shares = [outcomes] * world
    if world > 1:
        torch.distributed.all_gather_object(shares, outcomes)
    return sorted((outcome for share in shares for outcome in share), key=lambda outcome: outcome.index)


def _summary(row: dict[str, Any], outcomes: list[Outcome]) -> dict[str, Any]:
    accuracies = [outcome.accuracy for outcome in outcomes]
    mean, interval = mean_and_interval(accuracies)
    seconds = fmean(outcome.seconds for outcome in outcomes)
    headline = {"dataset": row["dataset"], "head": row["head"], "mean": mean, "ci95": interval}
    return headline | row | {"seconds_per_episode": seconds, "accuracies": accuracies}
