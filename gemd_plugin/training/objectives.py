"""The losses: a softmax over all classes, with or without a teacher, and cross-entropy within episodes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from gemd_plugin.files import PathLike
from gemd_plugin.maths.precision import full_precision
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.storage.foreign import load_strictly
from gemd_plugin.training.batches import Batch
from gemd_plugin.training.recipe import Recipe

SOFTMAX_WEIGHT, SOFTMAX_STATISTICS = "softmax.2.weight", "softmax.0.running_mean"
"""A checkpoint holds the first if it can teach, and the second if its vectors were standardised."""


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

    def guidance(self, batches: list[Batch]) -> Tensor | None:
        """What `forward` needs from outside this module: a teacher's logits."""
        return None


class SoftmaxObjective(Objective):
    """descriptor vector -> dropout -> linear layer -> cross-entropy.

    With a teacher the loss is (1 - w) CE + w T^2 KL(teacher | student), both at temperature T.
    """

    def __init__(self, model: FewShotModel, recipe: Recipe, classes: int) -> None:
        super().__init__(model, recipe)
        size = model.preprocessing.size
        with torch.no_grad():
            width = model.head.vector(model.eval().describe(torch.zeros(1, 3, size, size))).shape[1]
        linear = nn.Linear(width, classes)
        nn.init.zeros_(linear.bias)
        standardise = nn.BatchNorm1d(width, affine=False) if recipe.standardise else nn.Identity()
        self.softmax = nn.Sequential(standardise, nn.Dropout(recipe.dropout), linear)
        self._teachers: list[SoftmaxObjective] = []  # in a list, so that it is neither trained nor saved

    def learn_from(self, teacher: "SoftmaxObjective") -> None:
        self._teachers = [teacher]
        teacher.requires_grad_(False).train(self.recipe.teacher_mode == "train")

    def logits(self, images: Tensor) -> Tensor:
        return self.softmax(self.model.head.vector(self.model.describe(images))).float()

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
        classifier, losses, accuracies = self.model.head.classifier, [], []
        for images, targets, support in batches:
            descriptions = self.model.describe(images)
            with full_precision(images.device):
                state = classifier.fit(descriptions[:support], targets[:support], int(targets.max()) + 1)
                logits = classifier.score(state, descriptions[support:])
                losses.append(F.cross_entropy(logits, targets[support:]))
            accuracies.append((logits.argmax(1) == targets[support:]).float().mean())
        return torch.stack(losses).sum(), torch.stack(accuracies).sum()
