"""Channels-last input, on which the CPU convolves and pools faster."""

import torch
from torch import Tensor, nn

from ..hooks.lifetime import list_hooks
from .batch import Placement


def may_try_channels_last(model: nn.Module) -> bool:
    """Some models fail on it or give other results, so whoever tries it must also check."""
    convolves = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not convolves or Placement(model).device.type != "cpu":
        return False
    return not list_hooks(model)  # they should see the layout that they would without us


def channels_last_copy(tensor: Tensor) -> Tensor:
    if tensor.ndim != 4 or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.clone()
    return tensor.clone(memory_format=torch.channels_last)
