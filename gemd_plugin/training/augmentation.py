"""Ways of varying a training image. They draw from torch's global generator, which the caller seeds."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional as TF

from gemd_plugin.data.preprocessing import Preprocessing, to_tensor


class Augmentation:
    """The base class, which changes nothing.

    An augmentation has two steps. `decode` gives the same result every time, so it may be cached. `vary` is random.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing

    def decode(self, picture: Image.Image) -> Tensor | Image.Image:
        return self.preprocessing.resized(picture)

    def vary(self, image: Tensor) -> Tensor:
        """Turn the result of `decode` into an image [3, size, size] with values from 0 to 1."""
        return image


class MetaDatasetJitter(Augmentation):
    """The augmentation of SUR and URL: saturation, contrast and hue without clipping, then a shift of up to 8 pixels.

    Their change of brightness is left out, because it is only 0.125 on a scale of 255.
    """

    def vary(self, image: Tensor) -> Tensor:
        saturation, contrast, hue = _uniform(3).tolist()
        value, lowest = image.amax(0), image.amin(0)
        # In HSV, scaling the saturation scales each channel's distance from the value. It must not pass 1.
        factor = (value / (value - lowest).clamp_min(1e-8)).clamp_max(1 + 0.2 * saturation)
        image = value - factor * (value - image)
        mean = image.mean((1, 2), keepdim=True)
        image = mean + (1 + 0.2 * contrast) * (image - mean)
        # torchvision clips to 0..1. An offset and a scale do not change the hue, so move the image there first.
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
    """For short runs from pretrained weights: a crop of at least 60% of the area, and a flip. Colours stay."""

    smallest_area, jitter = 0.6, 0.0


class Shift(Augmentation):
    """For short runs on small photos: a flip, and a shift of up to a sixteenth of the side."""

    def vary(self, image: Tensor) -> Tensor:
        if torch.rand(()) < 0.5:
            image = image.flip(-1)
        return _shifted(image, image.shape[-1] // 16)


class AffineWarp(Augmentation):
    """For handwriting: stretch, shear and turn a little, and shift by up to 7.5% of the side."""

    def vary(self, image: Tensor) -> Tensor:
        turn = 0.2 * _uniform(1)
        rotation = torch.stack([turn.cos(), -turn.sin(), turn.sin(), turn.cos()]).view(2, 2)
        stretch = torch.eye(2) + 0.15 * _uniform(2, 2)
        shift = 0.15 * _uniform(2, 1)  # the grid runs from -1 to 1
        warp = torch.cat([rotation @ stretch, shift], dim=1)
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
    """Random numbers from -1 to 1."""
    return torch.rand(shape) * 2 - 1
