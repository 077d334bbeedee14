"""What a pretrained model's configuration says about it."""

from typing import Any

from torch import nn

from ..modules.models import given_module, unwrap
from ..utils.packages import require


def timm_config(model: nn.Module) -> dict[str, Any] | None:
    config = getattr(unwrap(model), "pretrained_cfg", None)
    return config if isinstance(config, dict) else None


def transformers_config(model: nn.Module) -> Any:
    config = getattr(unwrap(model), "config", None)
    return config if hasattr(config, "model_type") else None


def configured_image_size(model: nn.Module, fixed_only: bool) -> tuple[int, ...] | None:
    """The height and width that the model was trained on, or with `fixed_only` insists on."""
    if timm := timm_config(model):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        wanted = timm.get("fixed_input_size") or not fixed_only
        return tuple(size or timm.get("input_size", (3, 224, 224))[1:]) if wanted else None
    size = getattr(transformers_config(model) or model, "image_size", None)
    return (size, size) if isinstance(size, int) else tuple(size) if size else None


def class_names(model: Any) -> list[str] | None:
    """The names of a classifier's classes in output order, or None if it has none.

    >>> class_names(resnet)[285]
    'Egyptian cat'
    """
    if (vocab := getattr(getattr(model, "dls", None), "vocab", None)) is not None:
        labels = (
            vocab if isinstance(vocab[-1], str) or not hasattr(vocab[-1], "__len__") else vocab[-1]
        )
        return [str(label) for label in labels]
    module = unwrap(given_module(model))
    if config := transformers_config(module):
        classifies = "Classification" in type(module).__name__
        return [config.id2label[i] for i in sorted(config.id2label)] if classifies else None
    timm = timm_config(module)
    if not timm or timm.get("num_classes") != getattr(module, "num_classes", None):
        return None
    if timm.get("label_names"):
        return list(timm["label_names"])
    data = require("timm.data")
    subset = data.infer_imagenet_subset(timm)
    if subset is None:
        return None
    info = data.ImageNetInfo(subset)
    return [info.index_to_description(i) for i in range(info.num_classes())]


def start_token(model: nn.Module) -> int:
    """What an encoder-decoder's decoder begins with."""
    config = transformers_config(model)
    places = (config, getattr(config, "decoder", None), getattr(model, "generation_config", None))
    tokens = (getattr(place, "decoder_start_token_id", None) for place in places)
    return next((token for token in tokens if token is not None), 0)
