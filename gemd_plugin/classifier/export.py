"""Writes a fitted classifier as one ONNX file, after checking that the file answers as the classifier does."""

import copy
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from gemd_plugin.classifier.fitted import FittedClassifier
from gemd_plugin.classifier.labels import label_array
from gemd_plugin.classifier.novelty import DEFAULT_REJECT
from gemd_plugin.classifier.onnx_graph import trace_batched
from gemd_plugin.describing.views import mean_description
from gemd_plugin.errors import GemdError
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.schemas import without_numpy
from gemd_plugin.version import __version__

FORMAT_VERSION = 1
EXPORT = Kind("an exported classifier", starts_like(rb"\x08.\x12\x0bgemd-plugin"))  # the file's producer_name

_MAX_TENSOR_BYTES = 2**31 - 2**26  # a protobuf message holds at most 2 GiB
_TOLERANCE = 5e-4  # for probabilities and distances
_LOG_TOLERANCE = 0.05  # for the logarithms of probabilities, which show errors even where a probability is tiny
_REMEDY = "Fit with a head such as gemd_multi or gemd_t, or serve this classifier with gemd predict."


class _ExportedModule(nn.Module):
    """What the file computes for one picture. It holds a copy of the classifier, on the CPU."""

    def __init__(self, fitted: FittedClassifier, rate: float) -> None:
        super().__init__()
        decision, novelty = fitted.decision, fitted.decision.novelty
        self.model = copy.deepcopy(fitted.model).cpu().eval().requires_grad_(False)
        self.state = {name: value.detach().cpu().clone() for name, value in decision.state.items()}
        self.novelty_tensors = {name: value.cpu() for name, value in vars(novelty).items() if isinstance(value, Tensor)}
        self.novelty = replace(novelty, **self.novelty_tensors)  # type: ignore[arg-type]
        self.views = fitted.views
        self.scale = decision.scale
        self.limit = novelty.limit(rate)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take pixels [3, S, S] from 0 to 1. Return the probabilities [ways], "none of these", and the distance."""
        images = self.model.backbone.with_its_channels(self.model.preprocessing.normalise(pixels[None]))
        description = mean_description(self.model, images, self.views)
        logits = self.model.head.score(self.state, description)[0].double()
        distance = self.novelty.distances(self.model.head, description)[0].float().clamp_min(0)
        return (self.scale * logits).softmax(0).float(), distance > self.limit, distance

    def size_in_bytes(self) -> int:
        tensors = [*self.model.state_dict().values(), *self.state.values(), *self.novelty_tensors.values()]
        return sum(tensor.nbytes for tensor in tensors)


def export_classifier(fitted: FittedClassifier, path: PathLike, reject: float | None = None) -> float:
    """Write the ONNX file. `reject` is as in `ImageClassifier`.

    Returns:
        The largest difference between the file's probabilities and the classifier's, on a few trial pictures.
    """
    head, preprocessing = fitted.model.head, fitted.model.preprocessing
    head_name = head.name or type(head.classifier).__name__
    _check_exportable(fitted, head_name)
    rate = DEFAULT_REJECT if reject is None else reject
    module = _ExportedModule(fitted, rate)
    if module.size_in_bytes() > _MAX_TENSOR_BYTES:
        raise GemdError("This classifier is larger than the 2 GB of one ONNX file. Use a smaller backbone or dim.")
    metadata = {
        "format_version": FORMAT_VERSION,
        "head": head_name,
        "classes": label_array(fitted.classes, fitted.classes).tolist(),  # as in `classes_`
        "preprocessing": asdict(preprocessing),
        "reject": {"applied": reject is not None, "rate": rate, "distance": module.limit},
    }

    pictures = _trial_pictures(preprocessing.size)
    pixels = torch.stack([preprocessing.resized(picture) for picture in pictures])
    try:
        content = _serialised(module, pixels[0], metadata)
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        probabilities, _, distances = session.run(None, {"pixels": pixels.numpy()})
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
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
    return difference


def _check_exportable(fitted: FittedClassifier, head_name: str) -> None:
    if not fitted.model.head.abilities.exportable:
        raise GemdError(f"The head {head_name} cannot be exported: ONNX lacks the operations that it needs. {_REMEDY}")
    if torch.__version__ < "2.7":
        raise GemdError(f"The exporter of torch {torch.__version__} is too old. Upgrade it: pip install -U torch")
    if fitted.awaited:
        raise ValueError("Some declared classes have no photos yet. Add photos of them before exporting.")


def _serialised(module: _ExportedModule, example: Tensor, metadata: Mapping[str, Any]) -> bytes:
    model = trace_batched(module, example, "pixels", ["probabilities", "none_of_these", "distance"])
    model.producer_name, model.producer_version = "gemd-plugin", __version__
    onnx.helper.set_model_props(model, {key: json.dumps(without_numpy(value)) for key, value in metadata.items()})
    return model.SerializeToString()


def _trial_pictures(size: int) -> list[Image.Image]:
    """Make pictures of coloured blobs, from coarse to fine. The fitted photos may not be available any more."""
    random = np.random.default_rng(0)
    grids = [random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 6, 12, 24)]
    return [Image.fromarray(grid).resize((size, size), Image.Resampling.BICUBIC) for grid in grids]
