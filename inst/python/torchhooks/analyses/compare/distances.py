"""The distances between the rows of a layer."""

import torch
from torch import Tensor

from ...representations.representation import Representation
from ...utils.errors import warn
from .pairs import Centred, paired

DISTANCES = ("correlation", "cosine", "euclidean")


def _unit_length(block: Tensor) -> Tensor:
    return block.div_(block.norm(dim=1, keepdim=True))


def _standardised(block: Tensor) -> Tensor:
    block -= block[:, :1].clone()  # so that a constant row is exactly zero
    return _unit_length(block.sub_(block.mean(1, keepdim=True)))


def _euclidean(left: Tensor, right: Tensor, out: Tensor) -> None:
    """Write the Euclidean distances between two blocks of rows into `out`.

    They come from dot products, except between rows so close that those would lose their digits.
    """
    sizes = left.norm(dim=1).square()[:, None] + right.norm(dim=1).square()
    squared = torch.addmm(sizes, left, right.T, alpha=-2)
    for pairs in (squared < 1e-4 * sizes).nonzero().split(max(1, 2**20 // left.shape[1])):
        rows, columns = pairs.T
        squared[rows, columns] = (left[rows] - right[columns]).square_().sum(1)
    torch.sqrt(squared, out=out)


def distances_of(layer: Representation, distance: str) -> Tensor:
    """Return a layer's distances as [row, row], with NaN and a warning where one is undefined."""
    rows = slice(0, len(layer))
    matrix = torch.empty(len(layer), len(layer), dtype=torch.float64, device="cpu")
    if distance == "euclidean" and not layer.distance:
        mean = Centred(layer).mean
        return paired(layer, rows, rows, matrix, lambda block: block.sub_(mean), _euclidean)
    layer.check_numbers(allow_missing=bool(layer.distance))
    if layer.distance:
        return layer.matrix(rows)
    paired(layer, rows, rows, matrix, _unit_length if distance == "cosine" else _standardised)
    for place in matrix.diagonal().isnan().nonzero()[:1]:
        cause = f"{layer.row_text(int(place))} is {'zero' if distance == 'cosine' else 'constant'}"
        warn(
            "constant",
            f"The {distance} distance is undefined for {layer}: "
            f"{cause if layer.width > 1 else 'it has one column'}. The Euclidean one is not.",
        )
    return matrix.neg_().add_(1).clamp_(0, 2).fill_diagonal_(0)
