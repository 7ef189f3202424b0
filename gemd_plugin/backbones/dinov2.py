"""DINOv2 from its makers' own repositories on the Hugging Face Hub, loaded into timm's ViT."""

import re

import torch
from torch import Tensor

ARCHITECTURES = {f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}

# Their default size is 518 px; their own evaluation uses 224 of 256.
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


def download_weights(repository: str) -> dict[str, Tensor]:
    """The repository's weights under timm's names."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = {}
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    del weights["mask_token"]
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    return weights
