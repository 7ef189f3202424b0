"""Writes a fitted classifier as one ONNX file, after checking that the file answers as the classifier does."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnxruntime import InferenceSession
from torch import Tensor, nn

from gemd_plugin.classifier.export_checks import Int8Check, check_int8, session_of, trial_pictures
from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import label_array
from gemd_plugin.classifier.novelty import DEFAULT_REJECT
from gemd_plugin.classifier.onnx_graph import trace_batched
from gemd_plugin.classifier.onnx_int8 import with_int8_weights
from gemd_plugin.classifier.prediction import AnswerRule
from gemd_plugin.data.photo import Photo
from gemd_plugin.describing.views import mean_description
from gemd_plugin.errors import GemdError
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.schemas import without_numpy
from gemd_plugin.version import __version__

FORMAT_VERSION = 2
"""Version 2 adds a threshold, which a reader of version 1 would ignore. A file without one is still of version 1."""

EXPORT = Kind("an exported classifier", starts_like(rb"\x08.\x12\x0bgemd-plugin"))  # the file's producer_name

_MAX_TENSOR_BYTES = 2**31 - 2**26  # a protobuf message holds at most 2 GiB
_TOLERANCE = 5e-4  # for probabilities and distances
_LOG_TOLERANCE = 0.05  # for the logarithms of probabilities, which show errors even where a probability is tiny
_REMEDY = "Fit with a head such as gemd_multi or gemd_t, or serve this classifier with gemd predict."


class _ExportedModule(nn.Module):
    """What the file computes for one picture. It holds a copy of the classifier, on the CPU."""

    def __init__(self, fitted: FittedClassifier, rule: AnswerRule) -> None:
        super().__init__()
        decision, novelty = fitted.decision, fitted.decision.novelty
        self.model = copy.deepcopy(fitted.model).cpu().eval().requires_grad_(False)
        self.state = {name: value.detach().cpu().clone() for name, value in decision.state.items()}
        self.novelty_tensors = {name: value.cpu() for name, value in vars(novelty).items() if isinstance(value, Tensor)}
        self.novelty = replace(novelty, **self.novelty_tensors)  # type: ignore[arg-type]
        self.views = fitted.views
        self.scale = decision.scale
        self.rate = DEFAULT_REJECT if rule.reject is None else rule.reject
        self.limit = novelty.limit(self.rate)
        self.rule = rule
        self.output_names = ["probabilities", "none_of_these", "distance"]
        if rule.threshold is not None:
            self.output_names.append("unsure")

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Take pixels [3, S, S] from 0 to 1. Return the probabilities [ways], and the other outputs as scalars."""
        images = self.model.backbone.with_its_channels(self.model.preprocessing.normalise(pixels[None]))
        description = mean_description(self.model, images, self.views)
        logits = self.model.head.score(self.state, description)[0].double()
        distance = self.novelty.distances(self.model.head, description)[0].float().clamp_min(0)
        probabilities, rejected = (self.scale * logits).softmax(0), distance > self.limit
        if self.rule.threshold is None:
            return probabilities.float(), rejected, distance
        unsure = probabilities.max() < self.rule.threshold
        return probabilities.float(), rejected, distance, unsure if self.rule.reject is None else unsure & ~rejected

    def size_in_bytes(self) -> int:
        tensors = [*self.model.state_dict().values(), *self.state.values(), *self.novelty_tensors.values()]
        return sum(tensor.nbytes for tensor in tensors)


class Exported(NamedTuple):
    """What the checks of an export found.

    Attributes:
        difference: The largest difference between the full file's probabilities and the classifier's.
        full_bytes: The size of the full file.
        int8: How the file with 8-bit weights differs from the full one, if that was asked for.
    """

    difference: float
    full_bytes: int
    int8: Int8Check | None = None


def export_classifier(
    fitted: FittedClassifier,
    path: PathLike,
    reject: float | None = None,
    threshold: float | None = None,
    *,
    int8_photos: Sequence[Photo] | None = None,
    show: bool = False,
) -> Exported:
    """Write the ONNX file. With `int8_photos`, even if empty, it has 8-bit weights and is tried on those photos."""
    rule = AnswerRule(reject, threshold)
    model, session, difference = _checked_model(fitted, rule)
    exported = Exported(difference, model.ByteSize())
    if int8_photos is not None:
        model = with_int8_weights(model)
        model.metadata_props.add(key="weights", value=json.dumps("int8"))
        sessions = [session, session_of(model.SerializeToString())]
        exported = exported._replace(int8=check_int8(sessions, int8_photos, fitted.model.preprocessing, rule, show))
    with atomic_path(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    return exported


def _checked_model(fitted: FittedClassifier, rule: AnswerRule) -> tuple[onnx.ModelProto, InferenceSession, float]:
    """Return the full model, its session, and the largest error of its probabilities on a few trial pictures."""
    head, preprocessing = fitted.model.head, fitted.model.preprocessing
    head_name = head.name or type(head.classifier).__name__
    _check_exportable(fitted, head_name)
    module = _ExportedModule(fitted, rule)
    if module.size_in_bytes() > _MAX_TENSOR_BYTES:
        raise GemdError("This classifier is larger than the 2 GB of one ONNX file. Use a smaller backbone or dim.")
    metadata = {
        "format_version": 1,
        "head": head_name,
        "classes": label_array(fitted.classes, fitted.classes).tolist(),  # as in `classes_`
        "preprocessing": asdict(preprocessing),
        "reject": {"applied": rule.reject is not None, "rate": module.rate, "distance": module.limit},
    }
    if rule.threshold is not None:
        metadata |= {"format_version": FORMAT_VERSION, "threshold": rule.threshold}

    pictures = trial_pictures(preprocessing.size)
    pixels = torch.stack([preprocessing.resized(picture) for picture in pictures])
    try:
        model = _traced(module, pixels[0], metadata)
        session = session_of(model.SerializeToString())
        probabilities, distances = session.run(["probabilities", "distance"], {"pixels": pixels.numpy()})
    except Exception as error:  # the tracer and the runtime raise many kinds of errors
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise GemdError(
            f"The head {head_name} on {fitted.model.backbone.name} cannot be exported to ONNX ({cause}). {_REMEDY}"
        ) from error

    expected = np.array([result.probabilities for result in fitted.classify(fitted.listed_photos(pictures))])
    with torch.no_grad():
        expected_distances = [float(module(picture)[2]) for picture in pixels]
    difference = float(np.abs(probabilities - expected).max())
    agrees = (
        difference <= _TOLERANCE
        and np.allclose(np.log(probabilities + 1e-30), np.log(expected + 1e-30), rtol=1e-3, atol=_LOG_TOLERANCE)
        and np.allclose(distances, expected_distances, rtol=0, atol=_TOLERANCE)
    )
    if not agrees:
        raise GemdError(
            f"The export of {head_name} does not answer as the classifier does (its probabilities differ by up to "
            f"{difference:.1e}), so nothing was written. {_REMEDY}"
        )
    return model, session, difference


def _check_exportable(fitted: FittedClassifier, head_name: str) -> None:
    if not fitted.model.head.abilities.exportable:
        raise GemdError(f"The head {head_name} cannot be exported: ONNX lacks the operations that it needs. {_REMEDY}")
    if torch.__version__ < "2.7":
        raise GemdError(f"The exporter of torch {torch.__version__} is too old. Upgrade it: pip install -U torch")
    if fitted.awaited:
        raise ValueError("Some declared classes have no photos yet. Add photos of them before exporting.")


def _traced(module: _ExportedModule, example: Tensor, metadata: Mapping[str, Any]) -> onnx.ModelProto:
    model = trace_batched(module, example, "pixels", module.output_names)
    model.producer_name, model.producer_version = "gemd-plugin", __version__
    onnx.helper.set_model_props(model, {key: json.dumps(without_numpy(value)) for key, value in metadata.items()})
    return model
