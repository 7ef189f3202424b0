"""Runs an ONNX export before it is written, and compares its answers with those that it should give."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime
from PIL import Image

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.prediction import AnswerRule
from gemd_plugin.data.photo import Photo
from gemd_plugin.data.preprocessing import Preprocessing
from gemd_plugin.errors import GemdError
from gemd_plugin.progress import progress_bar

_MOST_OWN_PHOTOS = 100
_REJECTED, _UNSURE = -1, -2  # answers beside the columns of the classes


class Int8Check(NamedTuple):
    """How the 8-bit file's answers differ from those of the full one.

    Attributes:
        photos: The number of real photos that were tried. If it is 0, the trial pictures were used.
        changed: The names of the photos whose answer changed, to another class or to or from no class.
        difference: The largest change of a probability.
    """

    photos: int
    changed: list[str]
    difference: float


def session_of(content: bytes) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def trial_pictures(size: int) -> list[Image.Image]:
    """Make pictures of coloured blobs, from coarse to fine. The fitted photos may not be available any more."""
    random = np.random.default_rng(0)
    grids = [random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 6, 12, 24)]
    return [Image.fromarray(grid).resize((size, size), Image.Resampling.BICUBIC) for grid in grids]


def own_photos(fitted: FittedClassifier) -> list[Photo]:
    """Return some of the classifier's photos whose files are still in place."""
    photos = []
    for entry in sorted([*fitted.gallery.entries, *fitted.pool_entries], key=lambda entry: entry.key):  # as if shuffled
        if photo := entry.find():
            photos.append(photo)
        if len(photos) == _MOST_OWN_PHOTOS:
            break
    return photos


def check_int8(
    sessions: Sequence[onnxruntime.InferenceSession],
    photos: Sequence[Photo],
    preprocessing: Preprocessing,
    rule: AnswerRule,
    show: bool,
) -> Int8Check:
    """`sessions` are those of the full file and of the 8-bit one."""
    pictures = (photo.load() for photo in photos) if photos else trial_pictures(preprocessing.size)
    changed, difference = [], 0.0
    with progress_bar(len(photos), "checking", "photo", show=show and bool(photos)) as bar:
        for index, picture in enumerate(pictures):
            pixels = preprocessing.resized(picture)[None].numpy()
            (answer, full), (new_answer, rounded) = (_answer(session, pixels, rule) for session in sessions)
            if not np.isfinite(rounded).all():
                raise GemdError("With 8-bit weights the probabilities are not finite. Export without --int8.")
            difference = max(difference, float(np.abs(full - rounded).max()))
            if photos and answer != new_answer:
                changed.append(photos[index].name)
            bar.update()
    return Int8Check(len(photos), changed, difference)


def _answer(session: onnxruntime.InferenceSession, pixels: np.ndarray, rule: AnswerRule) -> tuple[int, np.ndarray]:
    [probabilities], [rejected] = session.run(["probabilities", "none_of_these"], {"pixels": pixels})
    if rejected and rule.reject is not None:
        return _REJECTED, probabilities
    return _UNSURE if rule.is_unsure(probabilities.max()) else int(probabilities.argmax()), probabilities
