"""Compact vectors of photos: the sketches by which a classifier finds a photo's nearest neighbours."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.neighbours import sketches
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.describer import describe_views


def embeddings(fitted: FittedClassifier, photos: Iterable[Photo]) -> np.ndarray:
    """Return unit vectors [photos, D] in float32."""
    batches = [np.empty((0, embedding_size(fitted)), np.float32)]
    for readings, descriptions in describe_views(fitted.model, photos, fitted.views):
        for reading in readings:
            if reading.fault:
                raise reading.fault
        assert descriptions is not None
        batches.append(_sketches(fitted, descriptions))
    return np.concatenate(batches)


def fitted_embeddings(fitted: FittedClassifier, photos: Sequence[Photo]) -> np.ndarray:
    """The same for photos that the classifier was just fitted on. They need not be described again."""
    row_of = {entry.key: row for row, entry in enumerate(fitted.gallery.entries)}
    keys = [photo.key() for photo in photos]
    if not row_of.keys() >= set(keys):  # the fit has left out a folder of unlabelled photos
        return embeddings(fitted, photos)
    return _sketches(fitted, fitted.gallery.descriptions)[[row_of[key] for key in keys]]


def embedding_size(fitted: FittedClassifier) -> int:
    return _sketches(fitted, fitted.gallery.descriptions[:1]).shape[1]


def _sketches(fitted: FittedClassifier, descriptions: Tensor) -> np.ndarray:
    return sketches(fitted.model.head, descriptions, fitted.decision.familiarity.weights).numpy()
