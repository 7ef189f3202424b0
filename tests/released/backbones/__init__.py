"""Models whose maps have changed since the first release, as that release stored them.

To write them, run this file in a checkout of 8a6d41d.
"""

import json
from pathlib import Path

import torch
from torch import nn

import gemd_plugin as gp

FOLDER = Path(__file__).parent
NAMED = {
    "efficientnet": ("test_efficientnet", {"channel_multiplier": 0.1, "image_size": 64}),
    "dinov2": ("facebook/dinov2-small", {"depth": 1, "embed_dim": 6, "img_size": 84, "image_size": 42}),
    "squash": ("convnext_tiny.fb_in22k_ft_in1k_384", {"depths": (1,) * 4, "dims": (4, 4, 6, 6), "image_size": 64}),
}
KINDS = [*NAMED, "flattening"]


def own_module(kind):
    if kind == "flattening":
        return nn.Sequential(nn.Conv2d(3, 4, 3, 28), nn.ReLU(), nn.Flatten())
    return None


def pictures(count):
    from torchvision.transforms.functional import to_pil_image

    pixels = torch.arange(count * 3 * 5 * 9).square().remainder(251).view(count, 3, 5, 9).byte()
    return [to_pil_image(each).resize((90, 50)) for each in pixels]


@torch.no_grad()
def features(model):
    maps = model.features(model.preprocessing(pictures(1)[0])[None])
    return maps[0].flatten()


def write():
    answers = {}
    for kind in KINDS:
        torch.manual_seed(0)
        backbone = own_module(kind) or gp.create_backbone(NAMED[kind][0], False, **NAMED[kind][1])
        for parameter in backbone.parameters():
            nn.init.normal_(parameter, std=0.5)
        model = gp.FewShotModel(backbone, "gemd_t:steps=20").eval()
        gp.save_checkpoint(model, FOLDER / f"{kind}.safetensors")
        classifier = gp.ImageClassifier(backbone, "rfs", folds=0, verbose=False).fit(pictures(4), list("abab"))
        classifier.save(FOLDER / f"{kind}-classifier.safetensors")
        answers[kind] = features(model).tolist(), classifier.predict_proba(pictures(7)[4:]).tolist()
    (FOLDER / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    write()
