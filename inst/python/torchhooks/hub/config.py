"""Facts read from a pretrained model's configuration."""

from typing import Any

from torch import nn

from ..modules.call_stack import forward_parameters
from ..modules.models import given_module, unwrap
from ..utils.packages import require
from ..utils.types import Model
from .torchvision_models import categories, weights_of


def timm_config(model: nn.Module) -> dict[str, Any] | None:
    config = getattr(unwrap(model), "pretrained_cfg", None)
    return config if isinstance(config, dict) else None


def transformers_config(model: nn.Module) -> Any:
    config = getattr(unwrap(model), "config", None)
    return config if hasattr(config, "model_type") else None


def main_input(model: nn.Module) -> str | None:
    """Return the name of a transformers model's main argument, such as "input_ids"."""
    model = unwrap(model)
    if (declared := getattr(model, "main_input_name", None)) is not None:
        return str(declared)
    # In transformers 4, the towers of CLIP and its kin declare none.
    is_tower = type(model).__name__.endswith(("TextTransformer", "VisionTransformer"))
    if is_tower and type(model).__module__.startswith("transformers."):
        return next(iter(forward_parameters(model)), None)
    return None


def configured_image_size(model: nn.Module, fixed_only: bool) -> tuple[int, ...] | None:
    """Return the height and width that the model was trained on, if it says.

    With `fixed_only`, a timm model that takes other sizes too gives None.
    """
    if timm := timm_config(model):
        if fixed_only and not timm.get("fixed_input_size"):
            return None
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        return tuple(size or timm.get("input_size", (3, 224, 224))[1:])
    size = getattr(transformers_config(model) or model, "image_size", None)
    if not (size or fixed_only) and (weights := weights_of(model)):
        size = next(iter(getattr(weights.transforms(), "crop_size", ())), None)
    if isinstance(size, int):
        return size, size
    return tuple(size) if size else None


def class_names(model: Model) -> list[str] | None:
    """Return the names of a model's classes in output order, or None if it has none.

    Args:
        model: A timm, transformers or torchvision model from `load_model`, or a fastai Learner.
            It may be a classifier, a detector or a segmenter.

    >>> class_names(resnet)[285]
    'Egyptian cat'
    """
    if (vocab := getattr(getattr(model, "dls", None), "vocab", None)) is not None:
        # A Learner may have several vocabularies, of which the last is that of its classes.
        has_several = not isinstance(vocab[-1], str) and hasattr(vocab[-1], "__len__")
        return [str(label) for label in (vocab[-1] if has_several else vocab)]
    module = unwrap(given_module(model))
    if config := transformers_config(module):
        tasks = ("Classification", "ObjectDetection", "Segmentation")
        classifies = any(task in type(module).__name__ for task in tasks)
        return [config.id2label[i] for i in sorted(config.id2label)] if classifies else None
    if (names := categories(module)) is not None:
        return names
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
    """Return the id of the token that an encoder-decoder's decoder begins with."""
    config = transformers_config(model)
    places = (config, getattr(config, "decoder", None), getattr(model, "generation_config", None))
    tokens = (getattr(place, "decoder_start_token_id", None) for place in places)
    return next((token for token in tokens if token is not None), 0)
