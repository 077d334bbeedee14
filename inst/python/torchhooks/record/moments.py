"""The statistics of one tensor: accurate, and with few passes over its memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.tensors import widened

_CHUNK = 1 << 18  # elements; later passes over a chunk find it in the cache
_SAMPLE = 1 << 16
_STEPS_PER_DECADE, _SMALLEST, _BINS_PER_SIDE = 4, 1e-4, 33


@dataclass(frozen=True)
class NearZero:
    threshold: float
    signed: bool  # as fastai does, which counts every negative value

    def flags(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        size = values if self.signed else torch.abs(values, out=out)
        return torch.le(size, self.threshold, out=out)


def _flat(tensor: Tensor) -> Tensor:
    """The elements in memory order, which for a permuted tensor saves a copy."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).reshape(-1)


def _chunks(flat: Tensor) -> Iterator[Tensor]:
    for chunk in flat.split(_CHUNK):
        yield widened(chunk) if chunk.is_floating_point() else chunk.double()


def _on_cpu(flat: Tensor, near_zero: NearZero) -> list[float]:
    count, mean, squares, small, nonfinite = 0, 0.0, 0.0, 0.0, 0.0
    scratch = None
    for chunk in _chunks(flat):
        size = len(chunk)
        scratch = torch.empty_like(chunk) if scratch is None else scratch[:size]
        centre, raw = chunk.sum().item() / size, torch.dot(chunk, chunk).item()
        spread = raw - size * centre * centre
        # Plain sums lose the spread of values far from zero, and overflow or underflow early.
        if not (1e-20 < raw < math.inf and spread > 0.3 * raw):
            exact = chunk.double()
            centre = exact.mean().item()
            spread = (exact - centre).square_().sum().item()
            nonfinite += 0 if math.isfinite(centre) else size - chunk.isfinite().sum().item()
        small += near_zero.flags(chunk, scratch).sum().item()
        shift = centre - mean
        squares += spread + shift * shift * count * size / (count + size)
        count += size
        mean = mean + shift * size / count if math.isfinite(mean) else mean + centre
    return [
        mean,
        math.sqrt(squares / (count - 1)) if count > 1 else math.nan,
        small / count,
        nonfinite,
    ]


def moments(tensor: Tensor, near_zero: NearZero) -> Tensor | list[float]:
    """Mean, sd, share near zero and non-finite count. Off the CPU they stay on the device."""
    flat = _flat(tensor)
    if flat.is_cpu:
        return _on_cpu(flat, near_zero)
    flat = widened(flat) if flat.is_floating_point() else flat.float()
    origin = flat[0].nan_to_num(0, 0, 0)
    sd, mean = torch.std_mean(flat - origin)
    counts = near_zero.flags(flat).sum().double() / len(flat), (~flat.isfinite()).sum().double()
    return torch.stack([mean.double() + origin, sd.double(), *counts])


def histogram_edges(linear: bool) -> list[float]:
    if linear:
        return [i / 4 for i in range(41)]
    side = [_SMALLEST * 10 ** (i / _STEPS_PER_DECADE) for i in range(_BINS_PER_SIDE)] + [math.inf]
    return [-edge for edge in reversed(side)] + side


def _sample(flat: Tensor) -> Tensor:
    """An even sample. The step shares no factor with the length, so it meets every column."""
    step = max(len(flat) // _SAMPLE, 1)
    while math.gcd(step, len(flat)) > 1:
        step += 1
    return flat[::step].float()


def histogram(tensor: Tensor, linear: bool) -> Tensor:
    """Counts in fastai's 40 bins from 0 to 10, or estimated counts in signed logarithmic bins."""
    flat = _flat(tensor)
    if linear:
        return flat.float().histc(40, 0, 10)
    sample = _sample(flat).contiguous()
    level = (sample.abs() / _SMALLEST).log10_().mul_(_STEPS_PER_DECADE).floor_().add_(1)
    level = level.clamp_(0, _BINS_PER_SIDE).copysign_(sample).nan_to_num_(1000)
    reach = _BINS_PER_SIDE + 0.5
    return level.histc(2 * _BINS_PER_SIDE + 1, -reach, reach) * (len(flat) / len(sample))
