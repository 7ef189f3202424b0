"""DINOv2 from its makers' own repositories on the Hugging Face Hub, loaded into timm's ViT."""

import re

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor

from gemd_plugin.backbones.names import DINOV2_ARCHITECTURES, DINOV2_WIDTHS

NAMES_BY_WIDTH = dict(zip(DINOV2_WIDTHS, DINOV2_ARCHITECTURES, strict=True))

# timm's default size for them is 518 px, but DINOv2's makers evaluate on the central 224 px of 256.
SETTINGS = {"input_size": (3, 224, 224), "crop_pct": 0.875}

_RENAMES = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)


class Dinov2(VisionTransformer):
    """Resizes the position embeddings without antialiasing, as DINOv2's makers do."""

    def _pos_embed(self, x: Tensor) -> Tensor:
        """Patches [N, h, w, C] to tokens [N, 1 + hw, C]."""
        assert self.pos_embed is not None and self.cls_token is not None
        positions = resample_abs_pos_embed(self.pos_embed, list(x.shape[1:3]), antialias=False)
        return self.pos_drop(torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x.flatten(1, 2)], 1) + positions)


def download_weights(repository: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    return renamed(load_file(hf_hub_download(repository, "model.safetensors")))


def renamed(published: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the published weights timm's names. timm holds the query, key and value in one matrix."""
    weights = {}
    for name, tensor in published.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    del weights["mask_token"]
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    return weights
