"""How closely published models, loaded by name, agree with transformers' own processor and outputs. It downloads them.

python -m benchmarks.transformers_agreement PHOTO...
"""

import sys

import torch
from transformers import AutoImageProcessor, AutoModel

import gemd_plugin as gp
from gemd_plugin.data.images import load_image

NAMES = ("facebook/dinov2-base", "google/siglip-base-patch16-224", "google/vit-base-patch16-224", "microsoft/resnet-50")


@torch.no_grad()
def main() -> None:
    pictures = [load_image(path) for path in sys.argv[1:]]
    print("| Model | Stages | Largest error by name | As a module | Lowest cosine, from the photo |")
    print("|---|---|--:|--:|--:|")
    for name in NAMES:
        theirs = AutoModel.from_pretrained(name).eval()
        inputs = AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")["pixel_values"]
        expected = getattr(theirs, "vision_model", theirs)(inputs).last_hidden_state
        by_name, as_module = gp.create_backbone(name).eval(), gp.create_backbone(theirs)
        maps = by_name(inputs)
        if expected.ndim == 3:
            expected = expected[:, -maps[0, 0].numel() :].mT.reshape(maps.shape)
        errors = [((found - expected).abs().max() / expected.abs().max()) for found in (maps, as_module(inputs))]
        from_photos = by_name(torch.stack([by_name.preprocessing(picture) for picture in pictures]))
        cosine = torch.cosine_similarity(from_photos.mean((2, 3)), expected.mean((2, 3))).min()
        stages = ", ".join(map(str, by_name.channels))
        print(f"| {name} | {stages} | {errors[0]:.0e} | {errors[1]:.0e} | {cosine:.4f} |", flush=True)


if __name__ == "__main__":
    main()
