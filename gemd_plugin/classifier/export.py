"""What the exported file computes and records, and the check that it passes before it is written."""

import copy
import json
from dataclasses import asdict, replace

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from gemd_plugin.classifier.estimator import ImageClassifier
from gemd_plugin.classifier.onnx_graph import traced
from gemd_plugin.errors import GemdError, check_number
from gemd_plugin.files import PathLike, atomic_path
from gemd_plugin.outputs import Kind, starts_like
from gemd_plugin.version import __version__

FORMAT_VERSION = 1
USUAL_REJECTION = 0.05
EXPORT = Kind("an exported classifier", starts_like(rb"\x08.\x12\x0bgemd-plugin"))  # its producer's name

_MAX_BYTES = 2**31 - 2**26  # of tensors; a protobuf message ends at 2 GiB
_PROBABILITY_TOLERANCE = 5e-4
_LOGARITHM_TOLERANCE = 0.05  # which still tells where a probability is all but 0 or 1


class _Answer(nn.Module):
    """Pixels [3, S, S] from 0 to 1, to probabilities [ways], "none of these", and the distance behind it."""

    def __init__(self, classifier: ImageClassifier, rate: float) -> None:
        super().__init__()
        fitted = classifier._require_fitted()
        decision, familiarity = fitted.decision, fitted.decision.familiarity
        self.model = copy.deepcopy(fitted.model).cpu().eval().requires_grad_(False)
        self.state = {name: value.detach().cpu().clone() for name, value in decision.state.items()}
        self.familiarity = replace(familiarity, centres=familiarity.centres.cpu().clone())
        self.scale, self.limit = decision.scale, familiarity.limit(rate)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        description = self.model.describe(self.model.preprocessing.normalise(pixels[None]))
        logits = self.model.head.score(self.state, description)[0].double()
        distance = self.familiarity.distances(self.model.head, description)[0].float()
        return (self.scale * logits).softmax(0).float(), distance > self.limit, distance

    def size_in_bytes(self) -> int:
        tensors = [*self.model.state_dict().values(), *self.state.values(), self.familiarity.centres]
        return sum(tensor.nbytes for tensor in tensors)


def export_classifier(classifier: ImageClassifier, path: PathLike) -> float:
    """Write the ONNX file, and return the largest difference from the classifier's probabilities in the check."""
    fitted = classifier._require_fitted()
    head, preprocessing = fitted.model.head, fitted.model.preprocessing
    name = head.name or type(head.classifier).__name__
    remedy = "Fit with a head such as gemd_multi or gemd_t, or serve this one with gemd predict."
    if not head.abilities.exportable:
        raise GemdError(f"The head {name} cannot be exported: ONNX lacks the operations that it needs. {remedy}")
    if torch.__version__ < "2.7":
        raise GemdError(f"The exporter of torch {torch.__version__} is too old. Upgrade it: pip install -U torch")
    if fitted.awaited:
        raise ValueError("Some declared classes have no photos yet. Add photos of them before exporting.")
    rate = USUAL_REJECTION if classifier.reject is None else classifier.reject
    check_number("reject (the share of known photos to lose, such as 0.05)", rate, below=1)
    answer = _Answer(classifier, rate)
    if answer.size_in_bytes() > _MAX_BYTES:
        raise GemdError("This classifier holds more than the 2 GB of one ONNX file. Use a smaller backbone or dim.")

    pictures = _trial_pictures(preprocessing.size)
    pixels = torch.stack([preprocessing.resized(picture) for picture in pictures])
    try:
        model = traced(answer, pixels[0], "pixels", ["probabilities", "none_of_these", "distance"])
        model.producer_name, model.producer_version = "gemd-plugin", __version__
        metadata = {
            "format_version": FORMAT_VERSION,
            "head": name,
            "classes": classifier.classes_.tolist(),
            "preprocessing": asdict(preprocessing),
            "reject": {"applied": classifier.reject is not None, "rate": rate, "distance": answer.limit},
        }
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        content = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        probabilities, _, distances = session.run(None, {"pixels": pixels.numpy()})
    except Exception as error:  # the tracer and the runtime each have many kinds of their own
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise GemdError(
            f"The head {name} on {fitted.model.backbone.name} cannot be exported to ONNX ({cause}). {remedy}"
        ) from error

    expected = classifier.predict_proba(pictures)
    with torch.no_grad():
        expected_distances = [float(answer(each)[2]) for each in pixels]
    difference = float(np.abs(probabilities - expected).max())
    if not (
        difference <= _PROBABILITY_TOLERANCE
        and np.allclose(np.log(probabilities + 1e-30), np.log(expected + 1e-30), 1e-3, _LOGARITHM_TOLERANCE)
        and np.allclose(distances, expected_distances, 0, _PROBABILITY_TOLERANCE)
    ):
        raise GemdError(
            f"The export of {name} does not answer as the classifier does (its probabilities differ by up to "
            f"{difference:.1e}), so nothing was written. {remedy}"
        )
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
    return difference


def _trial_pictures(size: int) -> list[Image.Image]:
    """Coloured blobs, from coarse to fine. The fitted photos need not be at hand."""
    random = np.random.default_rng(0)
    grids = [random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 6, 12, 24)]
    return [Image.fromarray(grid).resize((size, size), Image.Resampling.BICUBIC) for grid in grids]
