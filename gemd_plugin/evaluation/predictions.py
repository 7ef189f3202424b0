"""Every query's answer, as CSV."""

import csv
from collections.abc import Sequence

from gemd_plugin.data.episodes import EpisodeSampler
from gemd_plugin.evaluation.journal import Outcome
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.printing import spreadsheet_text

COLUMNS = ("path", "label", "probability", "true_label", "dataset", "head", "episode")
PREDICTIONS = Kind("a file of episodes' predictions", starts_like(",".join(COLUMNS).encode()))

Answers = tuple[EpisodeSampler, str, Sequence[Outcome]]
"""A head's label, between the episodes that it met and what it answered."""


def write_predictions(path: PathLike, answers: Sequence[Answers], *, protocols: bool) -> None:
    """`label` is the predicted class, and `probability` the softmax of the head's logits, not calibrated.

    A run of several `protocols` gets a last column that names each row's.
    """
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, *["protocol"] * protocols])
        for sampler, head, outcomes in answers:
            images, names, protocol = sampler.images, sampler.images.class_names, [sampler.protocol.title] * protocols
            for outcome in outcomes:
                episode = sampler[outcome.index]
                for image, guess, probability in zip(
                    episode.query, outcome.predicted, outcome.probabilities, strict=True
                ):
                    row = [images.image_name(image), names[episode.classes[guess]], probability]
                    row += [names[image.label], images.name, head, outcome.index, *protocol]
                    writer.writerow(spreadsheet_text(str(cell)) for cell in row)
