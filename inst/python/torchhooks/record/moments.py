"""The statistics of one tensor: accurate, and with few passes over its memory."""

import math
import threading
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..core.tensors import in_memory_order, widened

_CHUNK = 1 << 19  # elements; later passes over a chunk find it in the cache


@dataclass(frozen=True)
class NearZero:
    threshold: float
    signed: bool  # as fastai does, which counts every negative value

    def count(self, values: Tensor, scratch: Tensor) -> Tensor:
        """The gradients of these two activations are the comparison that we need, in one pass."""
        aten = torch.ops.aten
        compare = aten.threshold_backward if self.signed else aten.hardshrink_backward
        ones = values.new_ones(()).expand_as(values)
        compare.grad_input(ones, values, self.threshold, grad_input=scratch)
        return len(values) - scratch.sum(dtype=None if values.is_cpu else torch.float64)


def _as_floats(values: Tensor) -> Tensor:
    return widened(values) if values.is_floating_point() else values.double()


@lru_cache(maxsize=4)
def _scratch(dtype: torch.dtype, thread: int) -> Tensor:
    """Kept, since touching fresh memory for each layer would cost more than the arithmetic."""
    with torch.inference_mode(False):
        return torch.empty(_CHUNK, dtype=dtype, device="cpu")


def _centre_and_spread(chunk: Tensor, scratch: Tensor) -> tuple[float, float]:
    """The mean and the sum of squared deviations, by the cheapest way that keeps their digits."""
    size, origin, values = len(chunk), 0.0, chunk
    for _ in range(2):
        centre, squares = values.sum().item() / size, torch.dot(values, values).item()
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
    count, mean, squares, small, nonfinite = 0, 0.0, 0.0, 0.0, 0.0
    for chunk in map(_as_floats, flat.split(_CHUNK)):
        size = len(chunk)
        scratch = _scratch(chunk.dtype, threading.get_ident())[:size]
        centre, spread = _centre_and_spread(chunk, scratch)
        if math.isfinite(centre):
            small += near_zero.count(chunk, scratch).item()
        else:
            nonfinite += size - chunk.isfinite().sum().item()
            small += near_zero.count(chunk.nan_to_num(math.inf), scratch).item()
        shift = centre - mean
        squares += spread + shift * shift * count * size / (count + size)
        count += size
        mean = mean + shift * size / count if math.isfinite(mean) else mean + centre
    sd = math.sqrt(squares / (count - 1)) if count > 1 else math.nan
    return [mean, sd, small / count, nonfinite]


def moments(tensor: Tensor, near_zero: NearZero) -> Tensor | list[float]:
    """Mean, sd, share near zero and non-finite count. Off the CPU they stay on the device."""
    flat = in_memory_order(tensor)
    if flat.is_cpu:
        return _on_cpu(flat, near_zero)
    flat = _as_floats(flat)
    origin = flat[0].nan_to_num(0, 0, 0)
    scratch = flat - origin
    sd, mean = torch.std_mean(scratch)
    share = near_zero.count(flat, scratch) / len(flat)
    return torch.stack([mean.double() + origin, sd.double(), share, (~flat.isfinite()).sum()])
