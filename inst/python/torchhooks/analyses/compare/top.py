"""`top_rows`: the rows in which each unit of a layer is largest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...inputs.files import is_sound
from ...utils.errors import ArgumentError, LayerError, check_count, listing, position, warn
from ...utils.tensors import as_vector
from ...values.results import Table
from ...values.tokens import TokenColumns, rows_are_words
from .inputs import features_of
from .matching import align
from .representation import Representation

_UNIT_AXES = ("channel", "head", "feature")
_PLACE_AXES = ("token", "word")


class TopRow(NamedTuple):
    """One of the rows that drive a unit most, as `top_rows` lists it.

    Attributes:
        unit: The unit's index, from 0.
        rank: The row's place in the unit's ranking, from 0.
        row: The row's index in the input, from 0.
        name: The row's name, or None.
        value: The unit's largest value in that row.
        position: Where on the axis of tokens or words that value is, or None if there is no such
            axis.
        token: The text at that position, or the word if the rows are words. None if unknown.
    """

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
        or_names = f", or {listing(names)}" if names else ""
        raise ArgumentError(f"`dim` must be {numbers}{or_names}.")
    if named := [layer.axes.index(name) for name in _UNIT_AXES if name in layer.axes]:
        return named[0]
    unnamed = [i for i, name in enumerate(layer.axes) if name is None]
    if len(unnamed) == 1 or rank == 2:
        return unnamed[0] if rank > 2 else 1
    guess = 2 if rank == 3 else 1
    warn(
        "axes",
        f"No axis of {layer} is known to hold the units, so dimension {position(guess)} is taken. "
        "`dim` settles it.",
    )
    return guess


def _as_units(units: int | Sequence[int] | None, count: int) -> Tensor:
    wanted = np.arange(count) if units is None else as_vector(units)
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
    """Return [3, row, unit]: the largest value, its place `along` an axis, and that axis's length.

    The length leaves out padding.
    """
    block = block[..., None].movedim((axis, along or block.ndim), (1, 2))[:, units]
    block = block.reshape(*block.shape[:3], -1).double()
    is_absent = block.isnan()
    values, places = block.masked_fill_(is_absent, -torch.inf).amax(3).max(2)
    lengths = (~is_absent).any(3).sum(2)
    return torch.stack([values.masked_fill(lengths == 0, torch.nan), places, lengths])


def _best(layer: Representation, axis: int, along: int | None, units: Tensor, n: int) -> Tensor:
    """Return [4, rank, unit]: the `n` top `_peaks`, and their rows. Ties go to the earlier row."""
    best = torch.empty(4, 0, len(units), dtype=torch.float64, device="cpu")
    for rows, block in layer.blocks(copies=16):
        row_numbers = layer.order[rows].view(1, -1, 1).expand(1, -1, len(units))
        best = torch.cat([best, torch.cat([_peaks(block, axis, along, units), row_numbers])], 1)
        order = best[0].neg().argsort(dim=0, stable=True)[:n]  # NaN comes last
        best = best.gather(1, order.expand(4, -1, -1))
    return best


def _labels(columns: TokenColumns, by: str) -> dict[int, list[str]]:
    """Return the text of each token or word, by row."""
    by_row: dict[int, dict[int, str]] = {}
    places = columns["word" if by == "word" else "position"].tolist()
    spots = zip(columns["row"].tolist(), places, columns["end"].tolist(), strict=True)
    last_spot, last_token = None, ""
    for spot, token in zip(spots, columns["token"], strict=True):
        # Each token of a character that has several shows all of it.
        is_repeated = spot == last_spot and token in last_token
        (row, place, _), last_spot, last_token = spot, spot, token
        if place >= 0 and not is_repeated:
            texts = by_row.setdefault(row, {})
            texts[place] = texts[place] + token.removeprefix("##") if place in texts else token
    return {row: list(texts.values()) for row, texts in by_row.items()}


def top_rows(
    x: object,
    layer: str,
    units: int | Sequence[int] | None = None,
    n: int = 9,
    dim: int | str | None = None,
) -> Table[TopRow]:
    """List the `n` rows that drive each unit of a layer most.

    A row's value is the unit's largest over its tokens or pixels.

    Args:
        x: Activations, hooks, a store's path, a mapping of arrays by name, or one array.
        layer: The address of one layer.
        units: The units' indices, from 0. By default, all.
        n: The number of rows for each unit.
        dim: The axis that holds the units, by name or number. By default the channels, heads or
            features.

    Returns:
        A table of `TopRow`. Its attributes are `layer`, `rows` (how many there were to choose
        from), `by` (whether `position` counts a "token" or a "word"), and `files` (the listed rows'
        pictures, by row).

    >>> top_rows(extract_activations(resnet, photos, "fc"), "fc", units=285, n=1)[0].row  # a cat
    0
    """
    n = check_count(n, "n")
    matches = features_of(x, layer)
    if len(matches) > 1:
        names = listing(match.name for match in matches)
        raise LayerError(f"`layer` must be one layer, but it matches {names}.", layer)
    features = align(matches, 1, "A ranking")
    axis = _unit_axis(features, dim)
    by = next((a for i, a in enumerate(features.axes) if a in _PLACE_AXES and i != axis), None)
    chosen_units = _as_units(units, features.shape[axis - 1])
    best = _best(features, axis, features.axes.index(by) if by else None, chosen_units, n)

    result = Table[TopRow]([], TopRow, layer=features.name, rows=features.size, by=by)
    listed = best[3][~best[0].isnan()].long().unique()
    if len(listed) and (columns := features.tokens(listed.tolist())):
        result.token_columns = columns | {"row": listed[columns["row"]]}
    if len(listed) and (files := features.files(listed.tolist())) and not is_sound(files[0]):
        result.files = dict(zip(listed.tolist(), files, strict=True))
    labels = {}
    if by and result.token_columns and not features.has_own_tokens:
        labels = _labels(result.token_columns, by)
    words = {}
    if by is None and result.token_columns and rows_are_words(result.token_columns):
        words = {
            row: texts[0].strip() for row, texts in _labels(result.token_columns, "word").items()
        }
    for unit, ranking in zip(chosen_units.tolist(), best.permute(2, 1, 0).tolist(), strict=True):
        for rank, (value, *numbers) in enumerate(ranking):
            place, length, row = map(int, numbers)
            if length:
                texts = labels.get(row, ())
                token = texts[place] if place < length == len(texts) else words.get(row)
                name = features.names[row] if features.names else None
                result.append(TopRow(unit, rank, row, name, value, place if by else None, token))
    return result
