"""Linear CKA with the unbiased HSIC (Song et al. 2012; Kornblith et al. 2019).

It needs tr(KL) for each pair of layers, and takes the cheaper of two exact routes: cross-products
of features, which is linear in the rows, or tiles of the Gram matrices, which is linear in the
features. They hold 128 and 310 MB at a time. Everything is centred and summed in float64. A
bootstrap sample is a weight for each row, so nothing is multiplied or sorted again.
"""

import math
from collections.abc import Iterator
from itertools import combinations, combinations_with_replacement, product
from typing import NamedTuple

import torch
from torch import Tensor

from ...representations.representation import BLOCK_BYTES, Representation, slices, tracked
from ...utils.errors import InputError, listing, warn
from .pairs import Centred, Pair, normalised

_SUMS_BYTES = 128_000_000
_TILES_BYTES = 310_000_000  # each tile reads its rows anew, so larger ones save time
_WIDEST_STRIP = math.isqrt(_SUMS_BYTES // 8)


class Strips(NamedTuple):
    """A range of columns from each of two layers, whose cross-product is computed in one piece."""

    pair: Pair
    left: slice
    right: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.stop - self.left.start, self.right.stop - self.right.start


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device="cpu")


def _passes(layers: list[Centred], pairs: list[Pair]) -> Iterator[list[Strips]]:
    """Yield groups of strips whose cross-products fit into memory together."""
    group: list[Strips] = []
    for pair in pairs:
        for columns in product(*(slices(layers[i].layer.width, _WIDEST_STRIP) for i in pair)):
            strips = Strips(pair, *columns)
            if 8 * sum(math.prod(member.shape) for member in (*group, strips)) > _SUMS_BYTES:
                yield group
                group = []
            group.append(strips)
    yield group


def _by_features(layers: list[Centred], pairs: list[Pair], progress: bool) -> Tensor:
    """Compute tr(KL) as the sum of the squared cross-products of features.

    The cost is linear in the number of rows.
    """
    traces = _zeros(len(layers), len(layers))
    for group in tracked(list(_passes(layers, pairs)), progress):
        sums = [_zeros(*strips.shape) for strips in group]
        needed = {i for strips in group for i in strips.pair}
        step = max(1, BLOCK_BYTES // (8 * sum(layers[i].layer.width for i in needed)))
        for rows in slices(len(layers[0].layer), step):
            blocks = {i: layers[i].features(rows) for i in needed}
            for ((i, j), left, right), total in zip(group, sums, strict=True):
                total.addmm_(blocks[i][:, left].T, blocks[j][:, right])
        for strips in reversed(group):
            traces[strips.pair] += sums.pop().square_().sum()
    return traces + traces.triu(1).T


def _tiles(size: int, side: int) -> list[tuple[slice, slice]]:
    """Cover the upper triangle of a square matrix with tiles, each a pair of slices.

    Those on the diagonal are smaller, as half of each is wasted.
    """
    runs = slices(size, side)
    tiles = list(combinations(runs, 2))
    for run in runs:
        pieces = slices(run.stop, math.ceil(side / 3) if len(runs) > 1 else side, run.start)
        tiles += combinations_with_replacement(pieces, 2)
    return tiles


def _by_rows(layers: list[Centred], progress: bool) -> Tensor:
    """Compute tr(KL) from the Gram matrices, a tile at a time.

    The cost is linear in the number of features.
    """
    size = len(layers[0].layer)
    traces = _zeros(len(layers), len(layers))
    side = min(size, max(1, math.isqrt(_TILES_BYTES // (8 * len(layers)))))
    side = math.ceil(size / math.ceil(size / side))
    buffer = _zeros(len(layers), side * side)
    for rows, columns in tracked(_tiles(size, side), progress):
        cells = buffer[:, : (rows.stop - rows.start) * (columns.stop - columns.start)]
        for layer, tile in zip(layers, cells, strict=True):
            layer.gram(rows, columns, tile.view(rows.stop - rows.start, -1))
        traces.addmm_(cells, cells.T, alpha=1 if rows == columns else 2)
    return traces


def _traces(layers: list[Centred], pairs: list[Pair], progress: bool) -> Tensor:
    """Compute tr(KL) for the layers' Gram matrices, by the route with fewer multiplications."""
    if any(centred.layer.distance for centred in layers):
        return _by_rows(layers, progress)
    widths = [centred.layer.width for centred in layers]
    if len(layers[0].layer) * sum(widths) < 2 * sum(widths[i] * widths[j] for i, j in pairs):
        return _by_rows(layers, progress)
    return _by_features(layers, pairs, progress)


def _weighted_hsic(grams: list[Tensor], pairs: list[Pair], counts: Tensor) -> Tensor:
    """Return the HSIC of each resample, as [sample, layer, layer].

    It is the U-statistic over rows that are not copies of each other. `twos`, `threes` and `fours`
    count a resample's tuples of so many different rows.
    """
    w, squared = counts, counts.square()
    p1, p2, p3, p4 = (counts.pow(power).sum(1) for power in (1, 2, 3, 4))
    twos, threes = p1**2 - p2, p1**3 - 3 * p1 * p2 + 2 * p3
    fours = p1**4 - 6 * p1**2 * p2 + 3 * p2**2 + 8 * p1 * p3 - 6 * p4
    sums = [w @ gram for gram in grams]
    hsic = _zeros(len(w), len(grams), len(grams))
    for i, j in pairs:
        both, crossed = grams[i] * grams[j], sums[i] * sums[j]
        once = w @ both
        over_twos = (once * w).sum(1)
        over_threes = (crossed * w - once * squared).sum(1)
        over_fours = (sums[i] * w).sum(1) * (sums[j] * w).sum(1)
        over_fours += ((2 * squared @ both - 4 * crossed) * squared).sum(1)
        hsic[:, i, j] = over_twos / twos - 2 * over_threes / threes + over_fours / fours
        hsic[:, j, i] = hsic[:, i, j]
    return hsic.masked_fill(fours[:, None, None] == 0, torch.nan)


def cka(
    representations: list[Representation], pairs: list[Pair], counts: Tensor, progress: bool
) -> tuple[Tensor, Tensor | None]:
    """Return CKA as [layer, layer], and as [sample, layer, layer] if there are resamples.

    `counts` is [sample, row], and says how often each row was drawn. Only the cells of `pairs` and
    their mirror images mean anything.
    """
    for layer in representations:
        if layer.distance not in (None, "euclidean"):
            raise InputError(
                f"CKA needs features or Euclidean distances, but {layer} has other distances. Use "
                "the method 'rsa'."
            )
    layers = [Centred(layer) for layer in representations]
    n = len(representations[0])
    traces = _traces(layers, pairs, progress)
    squares = torch.stack([layer.squares for layer in layers])
    totals = squares.sum(1)
    hsic = traces - n / (n - 2) * squares @ squares.T + totals.outer(totals) / ((n - 1) * (n - 2))
    is_flat = hsic.diagonal() <= 1e-11 * traces.diagonal()
    if flat := [representations[i] for i in is_flat.nonzero().flatten()]:
        warn(
            "constant",
            f"CKA is undefined for {listing(flat, quote='')}, where the rows are all alike or "
            "equally far apart, one row at most aside.",
        )
    if not len(counts):
        return normalised(hsic, is_flat), None
    all_rows = slice(0, n)
    grams = [layer.gram(all_rows, all_rows, _zeros(n, n)).fill_diagonal_(0) for layer in layers]
    parts = tracked(counts.split(200), progress)
    samples = torch.cat([_weighted_hsic(grams, pairs, part) for part in parts])
    return normalised(hsic, is_flat), normalised(samples, is_flat)
