"""The losses: a softmax over all classes, with or without a teacher, and cross-entropy within episodes."""

from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gemd_plugin.backbones.weight_files import load_strictly
from gemd_plugin.contract import evaluating
from gemd_plugin.files import PathLike
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.training.batches import Batch
from gemd_plugin.training.recipe import Recipe

SOFTMAX_WEIGHT, SOFTMAX_STATISTICS, SOFTMAX_SCALE = "softmax.2.weight", "softmax.0.running_mean", "softmax.0.scale"
"""A checkpoint holds the first if it can teach, and the others if it had `standardise` or `cosine_scale`."""


class Objective(nn.Module):
    """All that a stage trains. `forward` gives the loss and the accuracy, summed over images or episodes."""

    def __init__(self, model: FewShotModel, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.recipe = model.requires_grad_(), recipe
        if recipe.reduction_gain is not None:
            for module in model.head.reduction.modules():
                if isinstance(module, _BatchNorm):
                    module.requires_grad_(False)

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for module in self.modules():
            if self.recipe.freeze_batchnorm and isinstance(module, _BatchNorm):
                module.eval()
        return self

    def saved_tensors(self) -> dict[str, Tensor]:
        """The model's tensors under a checkpoint's names, and any others beside them."""
        return {name.removeprefix("model."): tensor for name, tensor in self.state_dict().items()}

    def load_saved(self, tensors: dict[str, Tensor], origin: PathLike) -> None:
        for name, child in self.named_children():
            prefixes = ("backbone.", "head.") if child is self.model else (f"{name}.",)
            own = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(prefixes)}
            load_strictly(child, own, origin)

    def begin(self, examples: Iterable[Batch]) -> None:
        """Set what depends on the data before the first step. `examples` are loaded only if they are read."""

    def guidance(self, batches: list[Batch]) -> Tensor | None:
        """What `forward` needs from outside this module: a teacher's logits."""
        return None


class _OnSphere(nn.Module):
    """v to scale * unit(unit(v) - centre)."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, scale: float) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.scale * F.normalize(F.normalize(vectors) - self.centre)


class SoftmaxObjective(Objective):
    """descriptor vector -> dropout -> linear layer -> cross-entropy.

    With a teacher the loss is (1 - w) CE + w T^2 KL(teacher | student), both at temperature T.
    """

    def __init__(self, model: FewShotModel, recipe: Recipe, classes: int) -> None:
        super().__init__(model, recipe)
        with evaluating(model):
            width = self._vectors(model.backbone.blank_image()).shape[1]
        linear = nn.Linear(width, classes)
        nn.init.zeros_(linear.bias)
        scaling: nn.Module = nn.BatchNorm1d(width, affine=False) if recipe.standardise else nn.Identity()
        if recipe.cosine_scale is not None:
            scaling = _OnSphere(width, recipe.cosine_scale)
        self.softmax = nn.Sequential(scaling, nn.Dropout(recipe.dropout), linear)
        self._teachers: list[SoftmaxObjective] = []  # in a list, so that it is neither trained nor saved

    def learn_from(self, teacher: "SoftmaxObjective") -> None:
        self._teachers = [teacher]
        teacher.requires_grad_(False).train(self.recipe.teacher_mode == "train")

    def begin(self, examples: Iterable[Batch]) -> None:
        """Point each class's weights at its mean vector. Random ones would first undo what a backbone has learned."""
        if self.recipe.cosine_scale is None or (self._teachers and self.recipe.student == "teacher"):
            return
        sphere, _, linear = cast("tuple[_OnSphere, Any, nn.Linear]", self.softmax)
        with evaluating(self.model):
            sums, counts = torch.zeros_like(linear.weight), torch.zeros_like(linear.bias)
            for images, targets, _ in examples:
                sums.index_add_(0, targets, F.normalize(self._vectors(images)))
                counts.index_add_(0, targets, counts.new_ones(len(targets)))
            means = sums / counts.clamp_min(1)[:, None]
            sphere.centre.copy_(means.mean(0))
            linear.weight.copy_(F.normalize(means - sphere.centre))

    def _vectors(self, images: Tensor) -> Tensor:
        return self.model.head.vector(self.model.describe(images))

    def logits(self, images: Tensor) -> Tensor:
        return self.softmax(self._vectors(images)).float()

    def guidance(self, batches: list[Batch]) -> Tensor | None:
        return self._teachers[0].logits(batches[0].images) if self._teachers else None

    def forward(self, batches: list[Batch], guidance: Tensor | None) -> tuple[Tensor, Tensor]:
        images, targets, _ = batches[0]
        logits, recipe = self.logits(images), self.recipe
        loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=recipe.label_smoothing)
        if guidance is not None:
            heat = recipe.distill_temperature
            student, teacher = (F.log_softmax(each.float() / heat, 1) for each in (logits, guidance))
            divergence = F.kl_div(student, teacher, reduction="sum", log_target=True)
            loss = (1 - recipe.distill_weight) * loss + recipe.distill_weight * heat**2 * divergence
        return loss, (logits.argmax(1) == targets).sum()


class EpisodeObjective(Objective):
    """The queries' cross-entropy under a classifier fitted on the support. Both share one forward pass."""

    def forward(self, batches: list[Batch], guidance: None) -> tuple[Tensor, Tensor]:
        head, losses, accuracies = self.model.head, [], []
        for images, targets, support in batches:
            descriptions = self.model.describe(images)
            state = head.fit(descriptions[:support], targets[:support], int(targets.max()) + 1)
            logits = head.score(state, descriptions[support:])
            losses.append(F.cross_entropy(logits, targets[support:]))
            accuracies.append((logits.argmax(1) == targets[support:]).float().mean())
        return torch.stack(losses).sum(), torch.stack(accuracies).sum()
