"""Every query's answer, as CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.evaluation.journal import EpisodeResult
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.printing import spreadsheet_text

COLUMNS = ("path", "label", "probability", "true_label", "dataset", "head", "episode")
PREDICTIONS = Kind("a file of episodes' predictions", starts_like(",".join(COLUMNS).encode()))


class HeadPredictions(NamedTuple):
    """What one head predicted in the episodes of one sampler."""

    sampler: EpisodeSampler
    head: str
    results: Sequence[EpisodeResult]


def write_predictions(path: PathLike, predictions: Sequence[HeadPredictions], *, with_protocol: bool) -> None:
    """Write one row for each query. `with_protocol` adds a last column that names the protocol.

    `label` is the predicted class. `probability` is the softmax of the head's logits, and is not calibrated.
    """
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, "protocol"] if with_protocol else COLUMNS)
        for of_head in predictions:
            last_cells = [of_head.sampler.protocol.title] if with_protocol else []
            for row in _rows(*of_head):
                writer.writerow(spreadsheet_text(str(cell)) for cell in [*row, *last_cells])


def _rows(sampler: EpisodeSampler, head: str, results: Sequence[EpisodeResult]) -> Iterator[list[object]]:
    images = sampler.images
    for result in results:
        episode = sampler[result.index]
        for image, target, probability in zip(episode.query, result.predicted, result.probabilities, strict=True):
            label = images.class_names[episode.classes[target]]
            true_label = images.class_names[image.label]
            yield [images.image_name(image), label, probability, true_label, images.name, head, result.index]
