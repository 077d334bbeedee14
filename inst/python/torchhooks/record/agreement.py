"""Whether two runs give the same values. No hash sees a pooling function, or a layer's slope."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..core.models import Placement
from ..core.rows import join_rows
from ..store.folder import Store

_BUCKETS = 16
_NOISE = 1e-7  # of a number that should be zero


def tolerance(placement: Placement, store: Store) -> float:
    """The relative difference that another batch size or device can explain."""
    if placement.dtype is not None and placement.dtype.itemsize < 4:
        return 5e-2
    if placement.device.type != "cpu" or store.device not in ("cpu", None):
        return 1e-2  # GPUs may round to TF32
    return 1e-4 if store.device else 3e-3


def _finite(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0).clamp(-1e9, 1e9).flatten()


def are_close(stored: Tensor, found: Tensor, tolerance: float) -> bool:
    """Rows that may have been padded to different lengths."""
    if stored.ndim != found.ndim:
        return False
    one, other = map(_finite, join_rows([stored, found]).chunk(2))
    return bool(torch.dist(one, other) <= tolerance * one.norm() + _NOISE * len(one) ** 0.5)


def sketch(values: Mapping[str, Tensor]) -> list[list[float]]:
    """A few signed sums for each layer. They are about as far from another run's as the values."""
    sums = []
    for flat in map(_finite, values.values()):
        codes = torch.arange(1, len(flat) + 1) * 2654435761 % 2**32 >> 16
        signed = torch.where(codes % 2 == 0, flat, -flat)
        sums.append(flat.new_zeros(_BUCKETS).index_add_(0, codes // 2 % _BUCKETS, signed).tolist())
    return sums


def norms(values: Iterable[Tensor]) -> list[float]:
    """What version 1 kept in place of a sketch."""
    numbers = []
    for value in values:
        flat = value.double().nan_to_num(0, 0, 0).flatten()
        ramp = torch.linspace(0, 1, len(flat), dtype=flat.dtype)
        numbers += [flat.norm().item(), (flat * ramp).norm().item(), flat.relu().norm().item()]
    return numbers
