"""Max pooling that is about twice as fast on the CPU, with the very same values and gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.steering import ValueReads

_FEWEST_CHANNELS = 8  # one vector register's worth


def _suits(maps: Any) -> bool:
    if type(maps) is not Tensor or maps.is_nested or maps.layout != torch.strided:
        return False
    ordinary = maps.is_cpu and maps.requires_grad and maps.ndim == 4 and maps.is_contiguous()
    return ordinary and maps.shape[1] >= _FEWEST_CHANNELS


def _max_pool(maps: Tensor, *args: Any, **options: Any) -> Tensor:
    """torch vectorises only over channels that come last, so the maxima are found in a copy."""
    copy = maps.detach().contiguous(memory_format=torch.channels_last)
    places = F.max_pool2d(copy, *args, **options | {"return_indices": True})[1].contiguous()
    return maps.flatten(2).gather(2, places.flatten(2)).view(places.shape)


class QuickPooling(ValueReads):
    """One mode for both jobs, as each mode costs every operation a Python call."""

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.max_pool2d and args and _suits(args[0]):
            return _max_pool(*args, **kwargs)
        return func(*args, **kwargs)
