"""`top_rows`: the rows or tokens in which each unit of a layer is largest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...inputs.files import is_sound
from ...representations.given import one_layer
from ...representations.representation import BLOCK_BYTES, Representation, slices
from ...utils.errors import ArgumentError, ShapeError, check_choice, check_count, position, warn
from ...utils.interrupts import checkpoint
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.tensors import as_vector
from ...values.address import parse
from ...values.dictionary import Dictionary, as_dictionary, poor_fit, wrong_place
from ...values.results import Table, with_labels
from ...values.tokens import TokenColumns, rows_are_words
from .matching import align
from .ranking import Ranking, by_place

_UNIT_AXES = ("channel", "head", "feature")
_PLACE_AXES = ("token", "word")
_FEATURES_AT_ONCE = 4_000_000


class TopRow(NamedTuple):
    """One of the rows that drive a unit most, as `top_rows` lists it.

    Attributes:
        unit: The unit's index, from 0.
        rank: The row's place in the unit's ranking, from 0.
        row: The row's index in the input, from 0.
        name: The row's name, or None.
        value: The unit's largest value in that row, or its value at that token.
        position: Where on the axis of tokens or words that value is, or None if there is no such
            axis. In a map that is ranked per token, it counts the pixels line by line.
        token: The text at that position, or the word if the rows are words. None if unknown.
    """

    unit: int
    rank: int
    row: int
    name: str | None
    value: float
    position: int | None
    token: str | None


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


def _place_axes(layer: Representation, axis: int, per_token: bool) -> list[int]:
    """Return the axes that say where in a row a value is."""
    others = {name: at for at, name in reversed([*enumerate(layer.axes)]) if at != axis}
    if along := [at for name, at in others.items() if name in _PLACE_AXES]:
        return [min(along)]
    if "height" in others and "width" in others:
        return [others["height"], others["width"]]
    rest = [at for at in range(1, len(layer.shape) + 1) if at != axis]
    if per_token and len(rest) > 1:
        raise ArgumentError(
            f"No axis of {layer} is known to hold tokens or pixels. Give the whole result, "
            "rather than an array taken out of it."
        )
    return rest if per_token else []


def _check_dictionary(dictionary: Dictionary, layer: Representation, axis: int) -> None:
    if (width := layer.shape[axis - 1]) != dictionary.width:
        raise ShapeError(
            f"The dictionary is for vectors of width {dictionary.width}, but those of {layer} have "
            f"width {width}.",
            layer.name,
        )
    # There is no model to look the names up in, so they count if they begin alike.
    is_kin = (dictionary.layer or "").partition(".")[0] == layer.name.partition(".")[0]
    problem = wrong_place(dictionary, parse(layer.name)) if is_kin else None
    vectors = layer.vectors(layer.order[: layer.rows_in(BLOCK_BYTES)], axis)
    if problem is None and len(vectors):
        problem = poor_fit(dictionary, vectors, layer.name)
    if problem is not None:
        warn("dictionary", problem)


def _encoded(block: Tensor, axis: int, dictionary: Dictionary, units: Tensor) -> Tensor:
    """Return some features of a block's vectors, of which only a few are ever all encoded."""
    vectors = block.movedim(axis, -1)
    pieces = vectors.flatten(0, -2).split(max(_FEATURES_AT_ONCE // dictionary.features, 1))
    features = torch.cat([dictionary.encode(piece.nan_to_num())[:, units] for piece in pieces])
    features = features.view(*vectors.shape[:-1], -1)
    return features.masked_fill_(vectors.isnan().any(-1, keepdim=True), torch.nan).movedim(-1, axis)


def _rank(
    layer: Representation,
    axes: tuple[int, list[int]],
    units: Tensor,
    dictionary: Dictionary | None,
    skip_first: bool,
    ranking: Ranking,
) -> None:
    axis, along = axes
    growth = math.ceil(len(units) / layer.shape[axis - 1])
    for rows in slices(len(layer), layer.rows_in(BLOCK_BYTES // (4 * growth))):
        checkpoint()
        block = layer.marked(layer.order[rows])
        block = block if block.is_floating_point() else block.double()
        if dictionary is None:
            listed = values = by_place(block.index_select(axis, units), axis, along)
        else:
            values = by_place(_encoded(block, axis, dictionary, units), axis, along)
            listed = values.masked_fill(values == 0, torch.nan)
        if skip_first:
            is_first = (~values.isnan()).cumsum(2) == 1
            values, listed = (own.masked_fill(is_first, torch.nan) for own in (values, listed))
        ranking.add(values, listed, layer.order[rows])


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


def _lines(
    layer: Representation,
    best: Tensor,
    units: Tensor,
    by: str | None,
    has_places: bool,
    skipped: int,
) -> Table[TopRow]:
    """Return the table of a ranking, with the tokens or the files of the rows that it lists."""
    result = Table[TopRow]([], TopRow, layer=layer.name, rows=layer.size, by=by)
    is_listed = ~best[..., 0].isnan()
    listed = best[is_listed][:, 1].long().unique()
    if len(listed) and (columns := layer.tokens(listed.tolist())):
        result.token_columns = columns | {"row": listed[columns["row"]]}
    if len(listed) and (files := layer.files(listed.tolist())) and not is_sound(files[0]):
        result.files = dict(zip(listed.tolist(), files, strict=True))
    labels, words = {}, {}
    if by and result.token_columns and not layer.has_own_tokens:
        labels = _labels(result.token_columns, by)
    if by is None and result.token_columns and rows_are_words(result.token_columns):
        words = {row: own[0].strip() for row, own in _labels(result.token_columns, "word").items()}
    facts = zip(is_listed.nonzero().tolist(), best[is_listed][:, :4].tolist(), strict=True)
    for (unit, rank), (value, *numbers) in facts:
        row, place, length = map(int, numbers)
        texts, name = labels.get(row, ()), layer.names[row] if layer.names else None
        token = texts[place] if place < length + skipped == len(texts) else words.get(row)
        where = place if has_places else None
        result.append(TopRow(int(units[unit]), rank, row, name, value, where, token))
    return result


def _cells(layer: Representation, along: list[int], facts: Tensor) -> dict[str, Any]:
    """Return the grid that the rows' pictures are on, if any, and each line's cell in it."""
    grid = [*(layer.shape[at - 1] for at in along), 0] if len(along) == 2 else layer.patch_grid
    if not (along and grid) or (facts[:, 3] < grid[0] * grid[1]).any():  # maps of several sizes
        return {"grid": None, "cells": None}
    places = facts[:, 2] - grid[2]
    cells = torch.stack([places // grid[1], places % grid[1]], 1)
    is_outside = (places < 0) | (places >= grid[0] * grid[1])
    return {"grid": tuple(grid[:2]), "cells": cells.masked_fill(is_outside[:, None], torch.nan)}


def top_rows(
    x: object,
    layer: str,
    units: int | Sequence[int] | None = None,
    n: int = 9,
    dim: int | str | None = None,
    *,
    per: str = "row",
    dictionary: Dictionary | None = None,
    skip_first: bool = False,
) -> Table[TopRow]:
    """List the `n` rows or tokens that drive each unit of a layer most.

    Args:
        x: Activations, hooks, a store's path, a mapping of arrays by name, or one array.
        layer: The address of one layer.
        units: The indices of the units, or of a dictionary's features, from 0. By default, all.
        n: The number of lines for each unit.
        dim: The axis that holds the units, by name or number. By default the channels, heads or
            features.
        per: With "row", a row counts once, by its largest value. With "token", each token, patch or
            pixel counts by itself, so that one row may be listed several times.
        dictionary: A sparse dictionary of this layer, whose features are then the units. They are
            computed for a few rows at a time, and are listed only where they fire.
        skip_first: Whether to leave out each row's first token, whose vector in a transformer is
            unlike all others.

    Returns:
        A table of `TopRow`. Its attributes are `layer`, `rows` (how many there were to choose
        from), `by` (whether `position` counts a "token" or a "word"), and `files` (the listed rows'
        pictures, by row). For pictures, `cells` has each line's place down and across a `grid`. For
        texts that are ranked per token or by a dictionary, `context` has each line's values from
        ten tokens before its own to ten after.

    >>> top_rows(extract_activations(resnet, photos, "fc"), "fc", units=285, n=1)[0].row  # a cat
    0
    """
    n, per_token = check_count(n, "n"), check_choice(per, "per", ("row", "token")) == "token"
    dictionary = None if dictionary is None else as_dictionary(dictionary)
    given = align([one_layer(x, layer)], 1, "A ranking")
    axis = given.unit_axis(dim, _UNIT_AXES if dictionary is None else ("channel", "feature"))
    along = _place_axes(given, axis, per_token)
    by = next((name for at, name in enumerate(given.axes) if [at] == along), None)
    by = by if by in _PLACE_AXES else None
    if skip_first and by != "token":
        raise ArgumentError(
            f"`skip_first` needs tokens, and no axis of {given} is known to hold them. Give the "
            "whole result, rather than an array taken out of it."
        )
    count = given.shape[axis - 1]
    if dictionary is not None:
        _check_dictionary(dictionary, given, axis)
    chosen = _as_units(units, count if dictionary is None else dictionary.features)
    has_context = by is not None and (per_token or dictionary is not None)
    lines = len(chosen) * min(n, len(given) * (given.width // count if per_token else 1))
    check_fits(lines * BYTES_PER_LINE, None, "Lower `n`, or choose `units`.")
    ranking = Ranking(len(chosen), n, per_token, has_context)
    _rank(given, (axis, along), chosen, dictionary, skip_first, ranking)

    facts = ranking.best[~ranking.best[..., 0].isnan()]
    if dictionary is not None and by == "token" and (facts[:, 2] == 0).double().mean() > 0.5:
        warn(
            "first_tokens",
            "Most of the listed tokens are the first of their row. Dictionaries are usually not "
            "fitted to those, and `skip_first` leaves them out.",
        )
    result = _lines(
        given, ranking.best, chosen, by, by is not None or (per_token and bool(along)), skip_first
    )
    context = facts[:, 4:] if has_context else None
    return with_labels(result, context=context, **_cells(given, along, facts))
