"""All the data that a backbone is known to have seen: that of its published weights, and that of its checkpoint."""

import re

from gemd_plugin.backbones.names import joined_names
from gemd_plugin.evaluation.records import Result

IMAGENET = "all of ImageNet-1k"

# A word in the tag of timm's weights, such as "laion2b_ft_in12k_in1k", and the data that it stands for.
_TAGS = {
    "in1k": IMAGENET,
    "in12k": "ImageNet-12k",
    "in2[12]k": "ImageNet-21k",
    "laion2b": "LAION-2B",
    "laion400m": "LAION-400M",
    "laiona": "LAION-Aesthetics",
    "openai": "OpenAI's WIT",
    "datacompxl": "DataComp-1B",
    "dfn[25]b": "DFN",
    "metaclip": "MetaCLIP's data",
    "webli": "WebLI",
    "lvd142m": "LVD-142M",
    "lvd1689m": "LVD-1689M",
    "swsl|ig1b|wsl|swag": "Instagram photos",
    "ssl|yfcc100m": "YFCC100M",
    "jft": "JFT",
}
_REPOSITORIES = {
    "facebook/dinov2": "lvd142m",
    "facebook/dinov3.*lvd1689m": "lvd1689m",
    "google/siglip": "webli",
    "openai/clip": "openai",
    r"google/vit-.*-in21k": "in21k",
    r"google/vit-\w+-patch\d+-\d+$": "in21k_in1k",
    r"microsoft/resnet-\d+$": "in1k",
}


def training_data(run: Result) -> list[str]:
    """Return the datasets in the order in which they were seen, as far as they are known."""
    published = _published_weights(run)
    if published is None:
        return list(run.training_data)
    members = [member for member, _ in joined_names(published)] or [published]
    words = [word for member in members for word in _tag_words(member)]
    seen = [data for word in words for pattern, data in _TAGS.items() if re.fullmatch(pattern, word)]
    if not seen and run.training_data:
        seen = [f"the data of {published}"]
    return list(dict.fromkeys([*seen, *run.training_data]))


def _tag_words(published: str) -> list[str]:
    tag = next((tag for pattern, tag in _REPOSITORIES.items() if re.match(pattern, published)), None)
    return re.split("[_.]", tag or published.partition(".")[2])


def _published_weights(run: Result) -> str | None:
    """Files of earlier releases have this only in the backbone's name, or in the recipe."""
    if run.checkpoint is None:
        return run.pretrained_weights or run.backbone
    recipe = run.checkpoint.get("recipe")
    of_recipe = recipe.get("backbone") if isinstance(recipe, dict) and recipe.get("pretrained") else None
    name = run.checkpoint.get("pretrained_weights") or of_recipe
    return None if name is None else str(name)
