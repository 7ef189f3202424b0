"""Every query's answer, as CSV."""

import csv
from collections.abc import Iterable, Sequence

from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.evaluation.journal import Outcome
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.printing import spreadsheet_text

COLUMNS = ("path", "label", "probability", "true_label", "dataset", "head", "episode")


def write_predictions(path: PathLike, jobs: Iterable[tuple[EpisodeSampler, str, Sequence[Outcome]]]) -> None:
    """`label` is the predicted class, and `probability` the softmax of the head's logits, not calibrated."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for sampler, head, outcomes in jobs:
            images, names = sampler.images, sampler.images.class_names
            for outcome in outcomes:
                episode = sampler[outcome.index]
                for image, guess, probability in zip(
                    episode.query, outcome.predicted, outcome.probabilities, strict=True
                ):
                    row = [images.image_name(image), names[episode.classes[guess]], probability]
                    row += [names[image.label], images.name, head, outcome.index]
                    writer.writerow(spreadsheet_text(str(cell)) for cell in row)
