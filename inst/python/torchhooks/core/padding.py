"""The marker for padding in rows of unequal length."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Padding is a NaN with a payload of its own, so that a NaN the layer computed stays distinct.
_PADDING = torch.tensor(0x7FC007A2, dtype=torch.int32, device="cpu").view(torch.float32)


WITHOUT_FLOAT64 = ("mps",)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def padding_value(dtype: torch.dtype, device: torch.device = _PADDING.device) -> Tensor:
    """The padding marker, in the narrowest type that holds both it and `dtype`."""
    narrow = dtype.is_floating_point and dtype != torch.float64
    return _PADDING.to(torch.float32 if narrow else widest_float(device)).to(device)


def is_padding(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.float64):
        return torch.zeros_like(tensor, dtype=torch.bool)
    bits = torch.int32 if tensor.dtype == torch.float32 else torch.int64
    return tensor.view(bits) == padding_value(tensor.dtype).view(bits).item()


def padded(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return padding_value(dtype).expand(*shape).clone(memory_format=torch.contiguous_format)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)
