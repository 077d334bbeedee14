"""The one accumulator of a layer's mean, and the standard error of a mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rows import widest_float


def grown(tensor: Tensor, shape: Sequence[int], filling: float = 0) -> Tensor:
    """Pad a tensor at the end of each axis to at least `shape`."""
    missing = [max(size - current, 0) for size, current in zip(shape, tensor.shape, strict=True)]
    ends = [count for extra in reversed(missing) for count in (0, extra)]
    return torch.nn.functional.pad(tensor, ends, value=filling) if any(missing) else tensor


def standard_errors(sums: Tensor, squares: Tensor, count: int) -> Tensor:
    """Return the standard errors of means of `count` numbers, which are NaN for one number."""
    spread = (squares - sums.square() / count).clamp(min=0)
    return (spread / (count * (count - 1) or torch.nan)).sqrt()


class Mean:
    """A running mean over some axes of batches that may differ in size.

    The averaged axes stay, with a size of one.
    """

    def __init__(self) -> None:
        self.sums: Tensor | None = None
        self.counts = torch.zeros(())

    def add(self, batch: Tensor, axes: Sequence[int], real: Tensor | None = None) -> "Mean":
        """Add a batch. The mask `real` broadcasts against it, and is false where it has padding."""
        real = batch.new_ones((), dtype=torch.bool) if real is None else real
        dtype = torch.promote_types(batch.dtype, widest_float(batch.device))
        sums = batch.where(real, 0).sum(list(axes), True, dtype=dtype)
        counts = real.expand(batch.shape).sum(list(axes), True)
        if self.sums is not None:
            sums = grown(sums, self.sums.shape) + grown(self.sums, sums.shape)
            counts = grown(counts, sums.shape) + grown(self.counts, sums.shape)
        self.sums, self.counts = sums, counts
        return self

    @property
    def value(self) -> Tensor:
        """Return the mean so far, which is zero where there was nothing but padding."""
        assert self.sums is not None
        return self.sums / self.counts.clamp(min=1)
