"""Matrices with a number for each pair of rows, computed in bounded memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...representations.representation import BLOCK_BYTES, Representation, slices

Pair = tuple[int, int]  # of layers

_HELD_BYTES = 8 * BLOCK_BYTES  # the more rows are held, the less often the others are read


def _within(outer: slice, step: int) -> Iterator[tuple[slice, slice]]:
    """Cut `outer` into runs, each as a slice relative to its start and as an absolute slice."""
    from_start = slices(outer.stop - outer.start, step)
    return zip(from_start, slices(outer.stop, step, outer.start), strict=True)


def _products(left: Tensor, right: Tensor, out: Tensor) -> None:
    torch.mm(left, right.T, out=out)


def paired(
    layer: Representation,
    rows: slice,
    columns: slice,
    out: Tensor,
    prepare: Callable[[Tensor], Tensor],
    combine: Callable[[Tensor, Tensor, Tensor], None] = _products,
) -> Tensor:
    """Fill `out` with a number for each of `rows` against each of `columns`, and return it.

    Blocks of features go through `prepare` and then `combine`, which must be symmetric.
    """
    for down, left_rows in _within(rows, layer.rows_in(_HELD_BYTES)):
        left = prepare(layer.matrix(left_rows))
        for across, right_rows in _within(columns, layer.rows_in(BLOCK_BYTES)):
            if rows == columns and across.stop <= down.start:
                out[down, across] = out[across, down].T
            else:
                right = left if right_rows == left_rows else prepare(layer.matrix(right_rows))
                combine(left, right, out[down, across])
    return out


def above_diagonal(size: int) -> Tensor:
    """Return a mask that picks cells in the order of R's `dist` and SciPy's `pdist`."""
    return torch.ones(size, size, dtype=torch.bool, device="cpu").triu_(1)


def normalised(products: Tensor, is_flat: Tensor | None = None) -> Tensor:
    """Turn inner products [..., layer, layer] into cosines, with NaN where a layer `is_flat`."""
    norms = products.diagonal(0, -2, -1).sqrt()
    norms = norms if is_flat is None else norms.masked_fill(is_flat, torch.nan)
    return products / (norms[..., :, None] * norms[..., None, :])


class Centred:
    """A layer with its mean subtracted, so that sums of products keep their precision.

    `squares` holds each row's squared distance from the mean.
    """

    def __init__(self, layer: Representation) -> None:
        self.layer = layer
        blocks = slices(len(layer), layer.rows_in(BLOCK_BYTES // 8))
        if layer.distance:
            layer.check_numbers()
            means = torch.cat([layer.matrix(rows).square_().mean(1) for rows in blocks])
            self.squares = means - means.mean() / 2
            return
        # Measured from the first row, a constant unit comes out as exactly zero.
        first = layer.matrix(slice(0, 1))[0]
        total = torch.zeros_like(first)
        for rows, block in layer.blocks():
            layer.check_block(rows, block)
            pieces = block.flatten(1).split(blocks[0].stop)
            total += sum((piece.double() - first).sum(0) for piece in pieces)
        self.mean = first + total / len(layer)
        self.squares = torch.cat([self.features(rows).square_().sum(1) for rows in blocks])

    def features(self, rows: slice) -> Tensor:
        return self.layer.matrix(rows).sub_(self.mean)

    def gram(self, rows: slice, columns: slice, out: Tensor) -> Tensor:
        """Fill `out` with a tile of the Gram matrix, the inner products of centred rows.

        From Euclidean distances, they follow by the law of cosines.
        """
        if self.layer.distance:
            squared = self.layer.matrix(rows)[:, columns].square()
            return out.copy_((self.squares[rows, None] + self.squares[columns] - squared) / 2)
        return paired(self.layer, rows, columns, out, lambda block: block.sub_(self.mean))
