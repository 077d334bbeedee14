"""`top_rows`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError, LayerError, check_count, listing, position, warn
from ...values.results import Table
from ...values.tokens import TokenColumns
from .inputs import features_of
from .matching import align
from .representation import Representation

_UNIT_AXES = ("channel", "head", "feature")
_PLACE_AXES = ("token", "word")


class TopRow(NamedTuple):
    """`position` is where on the axis of tokens or words the value is, and `token` its text."""

    unit: int
    rank: int
    row: int
    name: str | None
    value: float
    position: int | None
    token: str | None


def _unit_axis(layer: Representation, dim: int | str | None) -> int:
    rank = len(layer.shape) + 1
    if isinstance(dim, str) and dim in layer.axes[1:]:
        return layer.axes.index(dim)
    if isinstance(dim, int) and 0 < abs(dim) < rank:
        return dim % rank
    if dim is not None:
        names = [name for name in layer.axes[1:] if name]
        numbers = f"a dimension from {position(1)} to {position(rank - 1)}"
        raise ArgumentError(f"`dim` must be {numbers}{f', or {listing(names)}' * bool(names)}.")
    if named := [layer.axes.index(name) for name in _UNIT_AXES if name in layer.axes]:
        return named[0]
    if len(rest := [i for i, name in enumerate(layer.axes) if name is None]) == 1 or rank == 2:
        return rest[0] if rank > 2 else 1
    guess = 2 if rank == 3 else 1
    warn(
        "axes",
        f"No axis of {layer} is known to hold the units, so dimension {position(guess)} is taken. "
        "`dim` settles it.",
    )
    return guess


def _as_units(units: Any, count: int) -> Tensor:
    wanted = np.arange(count) if units is None else np.atleast_1d(units)
    if (
        wanted.dtype.kind not in "iu"
        or not wanted.size
        or wanted.min() < 0
        or wanted.max() >= count
    ):
        raise ArgumentError(
            f"`units` must be whole numbers from {position(0)} to {position(count - 1)}."
        )
    return torch.tensor(list(dict.fromkeys(wanted.tolist())))


def _peaks(block: Tensor, axis: int, along: int | None, units: Tensor) -> Tensor:
    """[3, row, unit]: the largest value, its place `along` an axis, and that axis's real length."""
    block = block[..., None].movedim((axis, along or block.ndim), (1, 2))[:, units]
    block = block.reshape(*block.shape[:3], -1).double()
    is_absent = block.isnan()
    values, places = block.masked_fill_(is_absent, -torch.inf).amax(3).max(2)
    lengths = (~is_absent).any(3).sum(2)
    return torch.stack([values.masked_fill(lengths == 0, torch.nan), places, lengths])


def _best(layer: Representation, axis: int, along: int | None, units: Tensor, n: int) -> Tensor:
    """[4, rank, unit]: the peaks, and their rows. Of equal values the earlier row wins."""
    best = torch.empty(4, 0, len(units), dtype=torch.float64, device="cpu")
    for rows, block in layer.blocks(copies=16):
        numbers = layer.order[rows].view(1, -1, 1).expand(1, -1, len(units))
        best = torch.cat([best, torch.cat([_peaks(block, axis, along, units), numbers])], 1)
        order = best[0].neg().argsort(dim=0, stable=True)[:n]  # NaN comes last
        best = best.gather(1, order.expand(4, -1, -1))
    return best


def _labels(columns: TokenColumns, by: str) -> dict[int, list[str]]:
    """By row, the text of each token or word."""
    found: dict[int, dict[int, str]] = {}
    places = columns["word" if by == "word" else "position"].tolist()
    for row, place, token in zip(columns["row"].tolist(), places, columns["token"], strict=True):
        if place >= 0:
            own = found.setdefault(row, {})
            own[place] = own[place] + token.removeprefix("##") if place in own else token
    return {row: list(own.values()) for row, own in found.items()}


def top_rows(
    x: Any,
    layer: str,
    units: int | Sequence[int] | None = None,
    n: int = 9,
    dim: int | str | None = None,
) -> Table[TopRow]:
    """For each unit of a layer, the `n` rows that drive it most.

    >>> top_rows(extract_activations(resnet, photos, "fc"), "fc", units=285, n=1)[0].row  # a cat
    0

    `x` is as for `compare_layers`. A row's value is the unit's largest over its tokens or pixels.
    The units are the channels, heads or features, unless `dim` names another axis.

    The table's attributes are `layer`, `rows` (how many there were to choose from), `by` (whether
    `position` counts a "token" or a "word"), and `files` (the listed rows' pictures, by row).
    """
    n, found = check_count(n, "n"), features_of(x, layer)
    if len(found) > 1:
        names = listing(each.name for each in found)
        raise LayerError(f"`layer` must be one layer, but it matches {names}.", layer)
    own = align(found, 1, "A ranking")
    axis = _unit_axis(own, dim)
    by = next((a for i, a in enumerate(own.axes) if a in _PLACE_AXES and i != axis), None)
    chosen = _as_units(units, own.shape[axis - 1])
    best = _best(own, axis, own.axes.index(by) if by else None, chosen, n)

    result = Table[TopRow]([], TopRow, layer=own.name, rows=own.size, by=by)
    listed = best[3][~best[0].isnan()].long().unique()
    if len(listed) and (columns := own.tokens(listed.tolist())):
        result.token_columns = columns | {"row": listed[columns["row"]]}
    if len(listed) and (files := own.files(listed.tolist())):
        result.files = dict(zip(listed.tolist(), files, strict=True))
    is_labelled = by and not own.has_own_tokens
    labels = (
        _labels(result.token_columns, by) if result.token_columns and is_labelled and by else {}
    )
    for unit, ranking in zip(chosen.tolist(), best.permute(2, 1, 0).tolist(), strict=True):
        for rank, (value, *numbers) in enumerate(ranking):
            place, length, row = map(int, numbers)
            if length:
                texts = labels.get(row, ())
                token = texts[place] if place < length == len(texts) else None
                name = own.names[row] if own.names else None
                result.append(TopRow(unit, rank, row, name, value, place if by else None, token))
    return result
