"""Spearman's correlation between the distances of two layers (Kriegeskorte et al. 2008)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...representations.representation import Representation, tracked
from ...utils.errors import warn
from .distances import distances_of
from .pairs import Pair, above_diagonal, normalised

MISSING = 0  # the rank of a missing distance

_TIED = 1e-12  # a share of the largest distance, so that rounding cannot break a tie
_CELLS_AT_ONCE = 2**18
_FEWEST_PAIRS = 3


def ranked(cells: Tensor) -> Tensor:
    """Rank distances as twice the mid-rank less one, which is a whole number from 1."""
    ranks = torch.full_like(cells, MISSING, dtype=torch.int32)
    order = torch.from_numpy(cells.numpy().argsort())[: int(cells.isfinite().sum())]
    if len(order) < _FEWEST_PAIRS:
        return ranks
    cells = cells[order]
    rises = cells.diff(prepend=cells[:1]) > _TIED * max(float(cells.abs().max()), 1e-300)
    tie_sizes = rises.cumsum(0).bincount()
    doubled = (2 * tie_sizes.cumsum(0) - tie_sizes).int().repeat_interleave(tie_sizes)
    return ranks.scatter_(0, order, doubled)


def _layer_ranks(layer: Representation, distance: str) -> Tensor:
    """Rank a layer's distances. If one between features is undefined, all the ranks are equal."""
    cells = distances_of(layer, distance)[above_diagonal(len(layer))]
    if not layer.distance and cells.isnan().any():
        return torch.full_like(cells, len(cells), dtype=torch.int32)
    ranks = ranked(cells)
    if ranks.max() <= ranks.count_nonzero():
        cause = "all rows are equally far apart" if ranks.any() else "the distances are missing"
        warn("constant", f"RSA is undefined for {layer}, where {cause}.")
    return ranks


def ranks_of(layers: list[Representation], distance: str, progress: bool) -> Tensor:
    """Return the ranks of each layer's distances, as [layer, pair of rows]."""
    size = len(layers[0])
    ranks = torch.empty(len(layers), size * (size - 1) // 2, dtype=torch.int32, device="cpu")
    for layer, layer_ranks in zip(tracked(layers, progress), ranks, strict=True):
        layer_ranks.copy_(_layer_ranks(layer, distance))
    return ranks


def _weighted(ranks: list[Tensor], weights: Tensor) -> Tensor:
    """Return the correlations [sample, layer, layer] under `weights` [sample, pair of rows].

    The new ranks follow from the old ones and the weights, without sorting.
    """
    samples, count = weights.shape
    weighted = weights.new_empty(len(ranks), samples, count)
    roots, middle = weights.sqrt(), weights.sum(1, keepdim=True) / 2
    for layer_ranks, rows in zip(ranks, weighted, strict=True):
        places = (layer_ranks // 2).long().expand(samples, -1)  # halving keeps ties apart
        tie_sizes = torch.zeros_like(weights).scatter_add_(1, places, weights)
        centred = tie_sizes.cumsum(1).sub_(tie_sizes, alpha=0.5).sub_(middle)
        torch.mul(centred.gather(1, places), roots, out=rows)
    return normalised(weighted.transpose(0, 1) @ weighted.permute(1, 2, 0))


def spearman(first: Tensor, second: Tensor) -> float:
    """Correlate two sets of ranks over the distances that both have."""
    shared = (first != MISSING) & (second != MISSING)
    return float(_weighted([first, second], shared.double()[None])[0, 0, 1])


def _teams(ranks: Tensor, pairs: Iterable[Pair]) -> list[tuple[Tensor, Tensor, list[int]]]:
    """Group the pairs of layers by the distances that both have, so that each is ranked once.

    A team is a mask of those distances, its pairs as [2, pair] of places among its members, and
    those members.
    """
    masks = [own != MISSING for own in ranks]
    keys = [mask.numpy().tobytes() for mask in masks]
    first = [keys.index(key) for key in keys]
    by_masks: dict[frozenset[int], list[Pair]] = {}
    for i, j in pairs:
        by_masks.setdefault(frozenset((first[i], first[j])), []).append((i, j))
    teams = []
    for kinds, own in by_masks.items():
        members, places = torch.tensor(own).T.unique(return_inverse=True)
        teams.append((masks[min(kinds)] & masks[max(kinds)], places, members.tolist()))
    return teams


def resampled(ranks: Tensor, pairs: list[Pair], counts: Tensor, progress: bool) -> Tensor:
    """Return RSA as [sample, layer, layer], where `counts` [sample, row] weighs the rows.

    Only the cells of `pairs` and their mirror images are filled. Each pair of layers is ranked anew
    over the distances that both have.
    """
    # Only pairs of different rows: a row and its own copy agree in every layer.
    rows, columns = above_diagonal(counts.shape[1]).nonzero().T
    samples = counts.new_full((len(counts), len(ranks), len(ranks)), torch.nan)
    teams, step = _teams(ranks, pairs), max(1, _CELLS_AT_ONCE // 4 // len(rows))
    parts = list(zip(counts.split(step), samples.split(step), strict=True))
    for drawn, filled in tracked(parts, progress):
        weights = drawn[:, rows] * drawn[:, columns]
        for shared, (down, across), members in teams:
            own = _weighted([ranks[i] for i in members], weights * shared)[:, down, across]
            left, right = torch.tensor(members)[down], torch.tensor(members)[across]
            filled[:, left, right] = filled[:, right, left] = own
    return samples


def correlations(ranks: Tensor, pairs: list[Pair], size: int) -> Tensor:
    """Return RSA between layers of `size` rows, as [layer, layer]."""
    if (ranks.amin(1) == MISSING).any():
        once = torch.ones(1, size, dtype=torch.float64, device="cpu")
        return resampled(ranks, pairs, once, False)[0]
    parts = (part.double() - ranks.shape[1] for part in ranks.split(_CELLS_AT_ONCE, dim=1))
    return normalised(torch.stack([part @ part.T for part in parts]).sum(0))
