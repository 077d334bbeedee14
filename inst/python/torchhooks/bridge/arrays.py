"""The transfer of numbers between tensors and R's column-major vectors, with one copy.

R allocates each array and Python fills it tile by tile, which leaves no temporary tensor for R's
collector to forget.
"""

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import warn
from ..utils.rows import is_padding, padding_value
from ..utils.tensors import borrow, copy_into, dense, unlocked

_NA_BITS = 0x7FF00000000007A2
_LARGEST_EXACT_INTEGER = 2**53


def r_type(tensor: Tensor) -> str:
    """Return the R type for a tensor. Integers become doubles, since R's own stop at 2^31."""
    if tensor.dtype == torch.bool:
        return "logical"
    return "complex" if tensor.is_complex() else "double"


def fill(vector: np.ndarray, tensor: Tensor) -> None:
    """Write into an R vector that was allocated for this purpose and that nothing else shares."""
    source = dense(tensor).cpu().reshape(vector.shape)
    if source.is_complex() or not source.numel():
        unlocked(vector)[...] = source.to(torch.complex128).numpy() if source.numel() else 0
        return
    target = borrow(vector)
    if source.dtype == torch.int64 and source.double().abs().max() > _LARGEST_EXACT_INTEGER:
        warn("rounded", "Integers beyond 2^53 were rounded to the nearest double.")
    copy_into(target, source)
    if source.dtype in (torch.float32, torch.float64) and source.sum().isnan():
        target.view(torch.int64).masked_fill_(is_padding(source), _NA_BITS)


def with_padding(vector: np.ndarray) -> Tensor:
    """Convert an R array into a tensor with its NAs as padding. Other NaNs stay NaN."""
    tensor = borrow(vector)
    if not tensor.is_floating_point() or not tensor.sum().isnan():
        return tensor
    missing = tensor.isnan() & (tensor.view(torch.int64) & 0xFFFFFFFF == _NA_BITS & 0xFFFFFFFF)
    return torch.where(missing, padding_value(tensor.dtype), tensor)
