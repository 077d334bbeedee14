"""Spearman's correlation between the distances of two layers (Kriegeskorte et al. 2008)."""

import torch
from torch import Tensor

from ...utils.errors import warn
from .distances import distances_of
from .pairs import above_diagonal
from .representation import Representation, tracked

_TIED = 1e-12  # of the largest distance: rounding must not put equal distances in an order
_CELLS_AT_ONCE = 2**18


def _doubled_ranks(layer: Representation, distance: str) -> Tensor:
    """Twice the mid-rank less one, which is a whole number. All are equal if there are none."""
    cells = distances_of(layer, distance)[above_diagonal(len(layer))]
    if cells.isnan().any():
        return torch.full_like(cells, len(cells), dtype=torch.int32)
    order = torch.from_numpy(cells.numpy().argsort())
    cells = cells[order]
    rises = cells.diff(prepend=cells[:1]) > _TIED * max(float(cells.abs().max()), 1e-300)
    sizes = rises.cumsum(0).bincount()
    if len(sizes) == 1:
        warn("constant", f"RSA is undefined for {layer}, where all rows are equally far apart.")
    ranks = (2 * sizes.cumsum(0) - sizes).int().repeat_interleave(sizes)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def _correlations(products: Tensor) -> Tensor:
    own = products.diagonal().sqrt()
    return products / own.outer(own)


def _resampled(ranks: Tensor, weights: Tensor) -> Tensor:
    """With each pair of rows as often as it was drawn. Ranking again takes no sorting."""
    weighted, roots = torch.empty_like(ranks, dtype=torch.float64), weights.sqrt()
    for own, row in zip(ranks, weighted, strict=True):
        sizes = own.bincount(weights)
        centred = sizes.cumsum(0).sub_(sizes, alpha=0.5).sub_(weights.sum() / 2)
        torch.mul(centred.index_select(0, own), roots, out=row)
    return _correlations(weighted @ weighted.T)


def rsa(
    given: list[Representation], distance: str, counts: Tensor, progress: bool
) -> tuple[Tensor, Tensor | None]:
    """[layer, layer], and the same for each resample, which `counts` gives as [sample, row]."""
    size = len(given[0])
    cells = size * (size - 1) // 2
    ranks = torch.empty(len(given), cells, dtype=torch.int32, device="cpu")
    for layer, own in zip(tracked(given, progress), ranks, strict=True):
        own.copy_(_doubled_ranks(layer, distance))
    parts = (part.double() - cells for part in ranks.split(_CELLS_AT_ONCE, dim=1))
    found = _correlations(torch.stack([part @ part.T for part in parts]).sum(0))
    if not len(counts):
        return found, None
    # Only pairs of different rows: a row and its own copy agree in every layer.
    rows, columns = above_diagonal(size).nonzero().T
    samples = [
        _resampled(ranks, own[rows] * own[columns]) for own in tracked(list(counts), progress)
    ]
    return found, torch.stack(samples)
