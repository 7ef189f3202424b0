"""What the compact forms of a classifier cost.

    python -m benchmarks.shipping int8 DATA... --preset default
    python -m benchmarks.shipping speed DATA --preset default
    python -m benchmarks.shipping embeddings DATA...

Each dataset gives ten test classes. A classifier is fitted on five photos of each, and tried on up to 20 others.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import onnx
import onnxruntime
import torch

import gemd_plugin as gp
from benchmarks.classifier_domains import photos_of
from benchmarks.classifier_quality import row
from gemd_plugin.classifier.estimator import fitted_state
from gemd_plugin.classifier.export import export_classifier
from gemd_plugin.classifier.neighbours import unit_vectors
from gemd_plugin.classifier.onnx_int8 import with_int8_weights
from gemd_plugin.classifier.presets import PRESETS

SHOTS = 5


def fit(classes, preset):
    support = [photo for photos in classes for photo in photos[:SHOTS]]
    classifier = gp.ImageClassifier(**PRESETS[preset], device="cpu", verbose=False)
    return classifier.fit(support, np.arange(len(classes)).repeat(SHOTS))


def exports(location, arguments):
    """Return the full file's bytes, the 8-bit file's, the pixels of the new photos, and their labels."""
    classes = photos_of(location, arguments)
    fitted = fitted_state(fit(classes, arguments.preset))
    with tempfile.TemporaryDirectory() as folder:
        export_classifier(fitted, Path(folder, "full.onnx"))
        full = onnx.load(Path(folder, "full.onnx"))
    new = [photo for photos in classes for photo in photos[SHOTS:]]
    pixels = torch.stack([fitted.model.preprocessing.resized(photo.load()) for photo in new]).numpy()
    labels = np.arange(len(classes)).repeat(len(classes[0]) - SHOTS)
    return full.SerializeToString(), with_int8_weights(full).SerializeToString(), pixels, labels


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def int8(arguments):
    row("data", "photos", "right in full", "right in 8 bits", "classes changed", "rejections changed", "largest move")
    for location in arguments.data:
        *contents, pixels, labels = exports(location, arguments)
        outputs = [session_of(content).run(None, {"pixels": pixels}) for content in contents]
        (full, full_rejected, _), (small, small_rejected, _) = outputs
        counts = [
            np.ones_like(labels),
            full.argmax(1) == labels,
            small.argmax(1) == labels,
            full.argmax(1) != small.argmax(1),
            full_rejected != small_rejected,
        ]
        row(Path(location).name, *(str(count.sum()) for count in counts), f"{np.abs(full - small).max():.3f}")


def speed(arguments):
    """The two files take turns, so that a change in the machine's load meets both."""
    *contents, pixels, _ = exports(arguments.data[0], arguments)
    loading = medians([partial(session_of, content) for content in contents], repeats=7)
    answering = medians([partial(session_of(content).run, None, {"pixels": pixels[:1]}) for content in contents], 40)
    row("file", "MB", "ms to load", "ms a photo")
    for name, content, load, answer in zip(("full", "int8"), contents, loading, answering, strict=True):
        row(name, len(content) / 1e6, 1000 * load, 1000 * answer)


def medians(works, repeats):
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, seconds in zip(works, times, strict=True):
            start = perf_counter()
            work()
            seconds.append(perf_counter() - start)
    return [median(seconds) for seconds in times]


def embeddings(arguments):
    """Search among photos of five classes that the classifier was not fitted on, by short and by whole vectors."""
    row("data", "length of the whole vector", "precision with it", "precision with transform")
    for location in arguments.data:
        classes = photos_of(location, arguments)
        classifier = fit(classes[:5], arguments.preset)
        fitted, others = fitted_state(classifier), [photo for photos in classes[5:] for photo in photos]
        descriptions = torch.stack([result.description for result in fitted.classify(others)])
        whole = unit_vectors(fitted.model.head, descriptions, fitted.decision.familiarity.weights).numpy()
        size = len(classes[0])
        row(
            Path(location).name,
            str(whole.shape[1]),
            precision(whole, size),
            precision(classifier.transform(others), size),
        )


def precision(vectors, class_size):
    """The percentage of each photo's ten nearest neighbours that are of its class."""
    labels = np.arange(len(vectors)) // class_size
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -np.inf)
    return 100 * float((labels[(-cosines).argsort(1)[:, :10]] == labels[:, None]).mean())


def main():
    measurements = {each.__name__: each for each in (int8, speed, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--preset", choices=("default", "small"), default="default")
    parser.set_defaults(split="test", classes=10, photos=250)
    arguments = parser.parse_args()
    with torch.no_grad():
        measurements[arguments.measurement](arguments)


if __name__ == "__main__":
    main()
