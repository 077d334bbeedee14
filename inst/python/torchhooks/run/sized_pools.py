"""The pools whose size the user chooses, which lie between a mean and "flatten".

A store's identity includes their `repr`, which is therefore part of its format.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..inspection.patch_grid import grid_label
from ..utils.errors import ArgumentError, CaptureError, SizeError, check_count, shape_text
from ..utils.rows import widest_float
from ..values.by_row import RowValue

_OUTPUTS_PER_NUMBER = 4
_MOST_OUTPUTS = 2**20


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.to(widest_float(tensor.device))


def _maps(value: RowValue) -> Tensor | None:
    """Return the value as [row, channel, height, width], or None if it has no such maps."""
    tensor, axes = value.tensor, value.axes
    if value.real() is not None or value.hides_padding:
        return None
    if grid := grid_label(value):
        *sides, before = grid
        patches = tensor[:, before : before + math.prod(sides)].mT
        return patches.unflatten(2, sides) if len(sides) == 2 else None
    if tensor.ndim == 4 and {"height", "width"} <= set(axes):
        return tensor.movedim((axes.index("height"), axes.index("width")), (2, 3))
    return tensor if tensor.ndim == 4 and axes[1:] == ("channel", None, None) else None


def _averager(size: int, cells: int, like: Tensor) -> Tensor:
    """Return the weights [cell, place] of torch's adaptive pooling, which some devices lack."""
    cell, place = torch.arange(cells)[:, None], torch.arange(size)
    covers = (place >= cell * size // cells) & (place * cells < (cell + 1) * size)
    return (covers.double() / covers.sum(1, keepdim=True)).to(like.dtype).to(like.device)


class GridPool:
    """The pool that `pool_grid` describes."""

    def __init__(self, n: int) -> None:
        self.n = n

    def __repr__(self) -> str:
        return f"pool_grid({self.n})"

    def of(self, value: RowValue) -> Tensor:
        """Pool a layer's value to [row, channel * n * n]."""
        if (maps := _maps(value)) is None:
            axes = ", ".join(name or "?" for name in value.axes)
            raise CaptureError(
                f"pool_grid() needs maps or a picture's patches, but layer '{value.layer}' gives "
                f"{shape_text(value.tensor.shape)} as [{axes}]. Use another `pool` for it.",
                value.layer,
            )
        maps = _as_floats(maps)
        down, across = (_averager(size, self.n, maps) for size in maps.shape[2:])
        return (down @ (maps @ across.T)).flatten(1)


@lru_cache(maxsize=16)
def _projection(width: int, k: int, seed: int) -> Tensor:
    """Return where each number goes, as [output of it, number], with k added for a minus sign.

    NumPy never changes this generator, and a narrower layer gets the start of the same draws.
    """
    draws = np.random.RandomState(seed).randint(
        2 * k, size=(width, _OUTPUTS_PER_NUMBER), dtype="i4"
    )
    return torch.from_numpy(draws.T.copy())


class RandomPool:
    """The pool that `pool_random` describes."""

    def __init__(self, k: int, seed: int) -> None:
        self.k, self.seed = k, seed

    def __repr__(self) -> str:
        return f"pool_random({self.k}, seed={self.seed})"

    def of(self, rows: Tensor) -> Tensor:
        """Project [row, ...] without padding to [row, k]."""
        flat = _as_floats(rows).reshape(len(rows), -1)
        sums = flat.new_zeros(len(flat), 2 * self.k)
        for places in _projection(flat.shape[1], self.k, self.seed):
            sums.scatter_add_(1, places.to(flat.device, torch.int64).expand_as(flat), flat)
        return (sums[:, : self.k] - sums[:, self.k :]) / math.sqrt(_OUTPUTS_PER_NUMBER)


SizedPool = GridPool | RandomPool


def pool_grid(n: int) -> GridPool:
    """Describe a `pool` that averages each map over a grid of `n` by `n` cells.

    The result is [row, channel * n * n], in the order of "flatten". The patches of a vision
    transformer count as maps, without its class token. Cells overlap where `n` does not divide a
    side, as in torch's adaptive pooling.

    Args:
        n: The number of cells along each side.

    >>> extract_activations(resnet, photos, "layer4", pool_grid(2))["layer4"].shape
    torch.Size([4, 2048])
    """
    if (n := check_count(n, "n")) ** 2 > _MOST_OUTPUTS:
        raise SizeError(f"`n` can be at most {math.isqrt(_MOST_OUTPUTS):,}.")
    return GridPool(n)


def pool_random(k: int, seed: int = 1) -> RandomPool:
    """Describe a `pool` that projects each flattened row at random to `k` numbers.

    Each number is added to four random outputs, with random signs. Euclidean distances between rows
    are kept, with a relative error of about 1 / sqrt(2 * k).

    Args:
        k: The number of outputs.
        seed: What decides the projection. It is the same in every run, whatever `set_seed` says.

    >>> extract_activations(resnet, photos, "layer1", pool_random(100))["layer1"].shape
    torch.Size([4, 100])
    """
    if (k := check_count(k, "k")) > _MOST_OUTPUTS:
        raise SizeError(f"`k` can be at most {_MOST_OUTPUTS:,}.")
    if (seed := check_count(seed, "seed", 0)) >= 2**32:
        raise ArgumentError("`seed` must be less than 2^32.")
    return RandomPool(k, seed)
