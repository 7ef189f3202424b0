"""Ways of varying a training image. Each draws from torch's global generator, which callers seed."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional as TF

from gemd_plugin.data.preprocessing import Preprocessing, to_tensor


class Augmentation:
    """No change. `decode` is the part that is the same every time, so its result may be kept."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing

    def decode(self, picture: Image.Image) -> Tensor | Image.Image:
        return self.preprocessing.resized(picture)

    def vary(self, image: Tensor) -> Tensor:
        """What `decode` gave, to [3, size, size] on the scale of 0 to 1."""
        return image


class MetaDatasetJitter(Augmentation):
    """SUR's and URL's: saturation, contrast and hue, unclipped, then a shift of up to 8 pixels.

    Their change of brightness, 0.125 on a scale of 255, is left out.
    """

    def vary(self, image: Tensor) -> Tensor:
        saturation, contrast, hue = _uniform(3).tolist()
        value, lowest = image.amax(0), image.amin(0)
        # Scaling HSV's S, up to 1, moves every channel away from V in proportion.
        factor = (value / (value - lowest).clamp_min(1e-8)).clamp_max(1 + 0.2 * saturation)
        image = value - factor * (value - image)
        mean = image.mean((1, 2), keepdim=True)
        image = mean + (1 + 0.2 * contrast) * (image - mean)
        # torchvision clips to 0..1. Hue ignores an offset and a scale, so it is turned in that range.
        image = TF.adjust_hue((image + 0.5) / 2, 0.03 * hue) * 2 - 0.5
        return _shifted(image, min(8, image.shape[-1] - 1))


class ResizedCrop(Augmentation):
    """A random resized crop, a flip, and brightness, contrast and saturation changed by up to 40%."""

    smallest_area, jitter = 0.08, 0.4

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.steps = transforms.Compose(
            [
                transforms.RandomResizedCrop(preprocessing.size, (self.smallest_area, 1.0)),
                transforms.ColorJitter(self.jitter, self.jitter, self.jitter),
                transforms.RandomHorizontalFlip(),
            ]
        )

    def decode(self, picture: Image.Image) -> Image.Image:
        return picture

    def vary(self, image: Tensor) -> Tensor:
        return to_tensor(self.steps(image))


class MildCrop(ResizedCrop):
    """For short runs from pretrained weights: a crop of 60% of the area or more and a flip, in the same colours."""

    smallest_area, jitter = 0.6, 0.0


class Shift(Augmentation):
    """For short runs on small photos: a flip, and a shift of up to a sixteenth of the side."""

    def vary(self, image: Tensor) -> Tensor:
        return _shifted(image.flip(-1) if torch.rand(()) < 0.5 else image, image.shape[-1] // 16)


class AffineWarp(Augmentation):
    """For handwriting: stretch, shear and turn a little, and shift by up to 7.5% of the side."""

    def vary(self, image: Tensor) -> Tensor:
        turn = 0.2 * _uniform(1)
        rotation = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()]).view(2, 2)
        warp = torch.cat([rotation @ (torch.eye(2) + 0.15 * _uniform(2, 2)), 0.15 * _uniform(2, 1)], dim=1)
        grid = F.affine_grid(warp[None], [1, *image.shape], align_corners=False)
        return F.grid_sample(image[None], grid, padding_mode="border", align_corners=False)[0]


AUGMENTATIONS = {
    "none": Augmentation,
    "meta_dataset": MetaDatasetJitter,
    "resized_crop": ResizedCrop,
    "mild_crop": MildCrop,
    "shift": Shift,
    "affine": AffineWarp,
}


def apply_symmetry(image: Tensor, symmetry: int) -> Tensor:
    """One of the square's eight symmetries: 0 to 3 are quarter turns, and 4 to 7 their mirror images."""
    turned = image.rot90(symmetry % 4, (-2, -1))
    return turned.flip(-1) if symmetry >= 4 else turned


def _shifted(image: Tensor, margin: int) -> Tensor:
    size = image.shape[-1]
    top, left = torch.randint(2 * margin + 1, (2,)).tolist()
    return F.pad(image, [margin] * 4, mode="reflect")[:, top : top + size, left : left + size]


def _uniform(*shape: int) -> Tensor:
    return torch.rand(shape) * 2 - 1
