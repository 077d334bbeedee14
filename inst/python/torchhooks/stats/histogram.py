"""Histograms with fixed bins, so that steps can be compared."""

import math

import torch
from torch import Tensor

from ..core.tensors import in_memory_order

_SAMPLE = 1 << 16
_REACH = 14  # bins go from 2^-14 to 2^14 on each side of zero
_BIAS, _EXPONENTS = 127, 256  # of float32


def histogram_edges(linear: bool) -> list[float]:
    if linear:
        return [i / 4 for i in range(41)]
    side = [2.0**power for power in range(-_REACH, _REACH + 1)] + [math.inf]
    return [-edge for edge in reversed(side)] + side


def _sample(flat: Tensor) -> Tensor:
    """An even sample. The step shares no factor with the length, so it meets every column."""
    step = max(len(flat) // _SAMPLE, 1)
    while math.gcd(step, len(flat)) > 1:
        step += 1
    return flat[::step].float()


def _counts(values: Tensor, bins: int, top: float) -> Tensor:
    """In even bins from 0 to `top`. CUDA has no deterministic `histc`."""
    if not torch.are_deterministic_algorithms_enabled():
        return values.histc(bins, 0, top)
    inside = (values >= 0) & (values <= top)
    places = (values.where(inside, 0) * (bins / top)).long().clamp_(max=bins - 1)
    return places.new_zeros(bins).index_add_(0, places, inside.long()).float()


def histogram(tensor: Tensor, linear: bool) -> Tensor:
    """Counts in fastai's 40 bins from 0 to 10, or estimated counts in bins of a factor of two."""
    flat = in_memory_order(tensor)
    if linear:
        return _counts(flat.float(), 40, 10)
    sample = _sample(flat)
    # A float's first nine bits are its sign and exponent, which spares a logarithm.
    codes = (sample.view(torch.int32) >> 23).add_(_EXPONENTS)
    if codes.is_cpu:
        counts = codes.bincount(minlength=2 * _EXPONENTS)
    else:  # bincount would wait for the device
        counts = _counts(codes.float(), 2 * _EXPONENTS, 2 * _EXPONENTS)
    by_sign = counts.view(2, _EXPONENTS)[:, :-1]  # the last exponent is for NaN and infinity
    low, high = _BIAS - _REACH, _BIAS + _REACH
    sides = torch.cat([by_sign[:, low:high], by_sign[:, high:].sum(1, keepdim=True)], 1)
    bins = torch.cat([sides[0].flip(0), by_sign[:, :low].sum()[None], sides[1]])
    return bins * (len(flat) / len(sample))
