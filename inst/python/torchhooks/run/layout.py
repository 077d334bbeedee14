"""Where an image's channels are: in memory, and among a layer's dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..hooks.lifetime import list_hooks
from .batch import Placement


def may_try_channels_last(model: nn.Module) -> bool:
    """The CPU convolves and pools faster so. Some models then fail or differ: check the result."""
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not convolves or Placement(model).device.type != "cpu":
        return False
    return not list_hooks(model)  # they should see the layout that they would without us


def channels_last_copy(tensor: Tensor) -> Tensor:
    if tensor.ndim != 4 or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.clone()
    return tensor.clone(memory_format=torch.channels_last)


def channel_axis(shape: Sequence[int], image: Sequence[int]) -> int | None:
    """1 or 3, if just one reading of a 4-D shape has the proportions of the image's sides."""
    if len(shape) != 4 or 0 in (*shape, *image):
        return None
    aspect = image[0] / image[1]
    first, last = (abs(math.log(h / w / aspect)) for h, w in (shape[2:], shape[1:3]))
    if min(first, last) < 0.05 and max(first, last) > 0.5:
        return 1 if first < last else 3
    return None
