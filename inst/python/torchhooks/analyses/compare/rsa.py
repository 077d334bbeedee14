"""Spearman's correlation between the distances of two layers (Kriegeskorte et al. 2008)."""

import torch
from torch import Tensor

from ...utils.errors import warn
from .distances import distances_of
from .pairs import above_diagonal, normalised
from .representation import Representation, tracked

_TIED = 1e-12  # a share of the largest distance, so that rounding cannot break a tie
_CELLS_AT_ONCE = 2**18


def _doubled_ranks(layer: Representation, distance: str) -> Tensor:
    """Rank the distances between rows, as twice the mid-rank less one, which is a whole number.

    If any distance is undefined, all the ranks are equal.
    """
    cells = distances_of(layer, distance)[above_diagonal(len(layer))]
    if cells.isnan().any():
        return torch.full_like(cells, len(cells), dtype=torch.int32)
    order = torch.from_numpy(cells.numpy().argsort())
    cells = cells[order]
    rises = cells.diff(prepend=cells[:1]) > _TIED * max(float(cells.abs().max()), 1e-300)
    tie_sizes = rises.cumsum(0).bincount()
    if len(tie_sizes) == 1:
        warn("constant", f"RSA is undefined for {layer}, where all rows are equally far apart.")
    ranks = (2 * tie_sizes.cumsum(0) - tie_sizes).int().repeat_interleave(tie_sizes)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


def _resampled(ranks: Tensor, weights: Tensor) -> Tensor:
    """Correlate the layers with each pair of rows counted as often as it was drawn.

    The new ranks follow from the old ones and the weights, without sorting.
    """
    weighted = torch.empty_like(ranks, dtype=torch.float64)
    roots = weights.sqrt()
    for layer_ranks, row in zip(ranks, weighted, strict=True):
        tie_sizes = layer_ranks.bincount(weights)
        centred = tie_sizes.cumsum(0).sub_(tie_sizes, alpha=0.5).sub_(weights.sum() / 2)
        torch.mul(centred.index_select(0, layer_ranks), roots, out=row)
    return normalised(weighted @ weighted.T)


def rsa(
    layers: list[Representation], distance: str, counts: Tensor, progress: bool
) -> tuple[Tensor, Tensor | None]:
    """Return RSA as [layer, layer], and as [sample, layer, layer] if there are resamples.

    `counts` is [sample, row], and says how often each row was drawn.
    """
    size = len(layers[0])
    cells = size * (size - 1) // 2
    ranks = torch.empty(len(layers), cells, dtype=torch.int32, device="cpu")
    for layer, layer_ranks in zip(tracked(layers, progress), ranks, strict=True):
        layer_ranks.copy_(_doubled_ranks(layer, distance))
    parts = (part.double() - cells for part in ranks.split(_CELLS_AT_ONCE, dim=1))
    correlations = normalised(torch.stack([part @ part.T for part in parts]).sum(0))
    if not len(counts):
        return correlations, None
    # Only pairs of different rows: a row and its own copy agree in every layer.
    rows, columns = above_diagonal(size).nonzero().T
    samples = [
        _resampled(ranks, drawn[rows] * drawn[columns]) for drawn in tracked(list(counts), progress)
    ]
    return correlations, torch.stack(samples)
