"""The moments and the histogram of one tensor: accurate, and with few passes over its memory."""

import math
import threading
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.rows import widest_float
from ...utils.tensors import in_memory_order, widened

_CHUNK = 1 << 19  # elements; later passes over a chunk find it in the cache
_ABOVE = torch.ops.aten.threshold_backward.grad_input
_OUTSIDE = torch.ops.aten.hardshrink_backward.grad_input


@dataclass(frozen=True)
class NearZero:
    """The rule for which values count as near zero."""

    threshold: float
    signed: bool  # as fastai does, which counts every negative value

    def others(self, values: Tensor, one: Tensor, scratch: Tensor) -> Tensor:
        """Write 1 into `scratch` where a value is not near zero, and 0 elsewhere.

        The backward kernels of `threshold` and `hardshrink` make just that comparison.
        """
        compare = _ABOVE if self.signed else _OUTSIDE
        return compare(one, values, self.threshold, grad_input=scratch)


def _as_floats(values: Tensor) -> Tensor:
    return widened(values) if values.is_floating_point() else values.to(widest_float(values.device))


@lru_cache(maxsize=4)
def _workspace(dtype: torch.dtype, thread: int) -> tuple[Tensor, Tensor]:
    """Return a scalar 1 and a scratch buffer for one thread.

    They are cached, since touching fresh memory for each layer would cost more than the arithmetic.
    """
    with torch.inference_mode(False):
        scratch = torch.empty(_CHUNK, dtype=dtype, device="cpu")
        return scratch.new_ones(()), scratch


def _centre_and_spread(chunk: Tensor, scratch: Tensor) -> tuple[float, float]:
    """Return the mean and the sum of squared deviations, by the cheapest way that is accurate."""
    size = chunk.numel()
    origin, values = 0.0, chunk
    for _ in range(2):  # around zero, and if that cancels too many digits, around the mean
        centre = values.sum().item() / size
        squares = torch.dot(values, values).item()
        if not 1e-20 < squares < math.inf:
            break
        spread = squares - size * centre * centre
        if spread > 0.3 * squares:
            return origin + centre, spread
        origin = chunk.new_tensor(centre).item()
        values = torch.sub(chunk, origin, out=scratch)
    exact = chunk.double()
    centre = exact.mean().item()
    return centre, (exact - centre).square_().sum().item()


def _on_cpu(flat: Tensor, near_zero: NearZero) -> list[float]:
    count = 0
    mean = squares = small = nonfinite = 0.0
    for chunk in map(_as_floats, flat.split(_CHUNK) if flat.numel() > _CHUNK else [flat]):
        size = chunk.numel()
        one, scratch = _workspace(chunk.dtype, threading.get_ident())
        scratch = scratch if size == _CHUNK else scratch[:size]
        centre, spread = _centre_and_spread(chunk, scratch)
        if not math.isfinite(centre):
            nonfinite += size - chunk.isfinite().sum().item()
            chunk = chunk.nan_to_num(math.inf)
        small += size - near_zero.others(chunk, one, scratch).sum().item()
        shift = centre - mean
        squares += spread + shift * shift * count * size / (count + size)
        count += size
        mean = mean + shift * size / count if math.isfinite(mean) else mean + centre
    sd = math.sqrt(squares / (count - 1)) if count > 1 else math.nan
    return [mean, sd, small / count, nonfinite]


def _on_device(flat: Tensor, near_zero: NearZero) -> Tensor:
    """Compute the moments without reading any value, as that would wait for the device.

    A norm of order 0 counts what is not zero in one pass, where summing flags would first turn them
    all into 64-bit integers.
    """
    flat = _as_floats(flat)
    sd, mean = torch.std_mean(flat)  # by Welford's method, which keeps its digits
    if near_zero.signed:
        scratch = F.threshold(flat, near_zero.threshold, 0)
    else:
        scratch = F.hardshrink(flat, near_zero.threshold)
    others = torch.linalg.vector_norm(scratch, 0)
    nonfinite = torch.linalg.vector_norm(torch.sub(flat, flat, out=scratch), 0)
    return torch.stack([mean, sd, others, nonfinite])


def moments(tensor: Tensor, near_zero: NearZero) -> Tensor | list[float]:
    """Return the mean, sd, share near zero and non-finite count.

    Off the CPU, the result is a tensor, whose numbers go to `finished` once they have been copied.
    """
    return (_on_cpu if tensor.is_cpu else _on_device)(in_memory_order(tensor), near_zero)


def finished(from_device: list[float], size: int) -> list[float]:
    """Turn the numbers from a device into moments, for a tensor of `size` elements."""
    mean, sd, others, nonfinite = from_device
    return [mean, sd, max(size - others, 0) / size, nonfinite]


def merged(one: list[float], size: int, other: list[float], other_size: int) -> list[float]:
    """Combine the moments of two tensors into those of all their values together."""
    count = size + other_size
    shift = other[0] - one[0]
    within = sum(m[1] ** 2 * (n - 1) for m, n in ((one, size), (other, other_size)) if n > 1)
    squares = within + shift * shift * size * other_size / count
    share = (one[2] * size + other[2] * other_size) / count
    mean = (one[0] * size + other[0] * other_size) / count
    return [mean, math.sqrt(squares / (count - 1)), share, one[3] + other[3]]


_SAMPLE = 1 << 16
_REACH = 14  # bins go from 2^-14 to 2^14 on each side of zero
_BIAS, _EXPONENTS = 127, 256  # of float32


def histogram_edges(linear: bool) -> list[float]:
    """Return the edges of the bins that `histogram` counts in."""
    if linear:
        return [i / 4 for i in range(41)]
    side = [2.0**power for power in range(-_REACH, _REACH + 1)] + [math.inf]
    return [-edge for edge in reversed(side)] + side


def _sample(flat: Tensor) -> Tensor:
    """Take an evenly spaced sample.

    The step shares no factor with the length, so it meets every column.
    """
    step = max(len(flat) // _SAMPLE, 1)
    while math.gcd(step, len(flat)) > 1:
        step += 1
    return flat[::step].float()


def _counts(values: Tensor, bins: int, top: float) -> Tensor:
    """Count the values in equal bins from 0 to `top`.

    CUDA has no deterministic `histc`, so in deterministic mode they are added up by index.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return values.histc(bins, 0, top)
    inside = (values >= 0) & (values <= top)
    places = (values.where(inside, 0) * (bins / top)).long().clamp_(max=bins - 1)
    return places.new_zeros(bins).index_add_(0, places, inside.long()).float()


def histogram(tensor: Tensor, linear: bool) -> Tensor:
    """Count values in fastai's 40 `linear` bins from 0 to 10, or in bins of a factor of two.

    The latter counts are estimated from a sample.
    """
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
