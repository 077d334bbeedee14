"""The conversion of what users pass as `x` or `y` into representations."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..hooks.hook import Hooks
from ..hooks.reading import result_of
from ..hooks.watcher import Watcher
from ..modules.layers import Layers
from ..modules.models import is_model
from ..store.io import StoredRows
from ..utils import nested
from ..utils.errors import ArgumentError, InputError, LayerError, listing, warn
from ..utils.tensors import borrow, dense, widened
from ..utils.types import ArrayLike, Nested
from ..values import tokens
from ..values.address import parse
from ..values.results import Activations
from ..values.selection import as_patterns, pick
from .representation import Representation, texts_of

Maker = Callable[[str], Representation]  # it takes the layer's full name

_ROUNDING = 1e-3  # of the mean cell, by which a matrix of distances may be off


@dataclass
class Named:
    """An array with row names of its own.

    With `distance`, `values` holds the cells above the diagonal of a distance matrix.
    """

    values: Tensor
    names: list[str] | None
    distance: str | None = None
    columns: list[str] | None = None


def _rows_of(value: Tensor, rows: Tensor) -> Tensor:
    first = int(rows[0])
    is_run = bool((rows.diff() == 1).all())
    return widened(value[first : first + len(rows)] if is_run else value[rows]).cpu()


def _square_rows(cells: Tensor, size: int, rows: Tensor) -> Tensor:
    """Rebuild some rows of a distance matrix from the cells above its diagonal."""
    columns = torch.arange(size)
    low, high = torch.minimum(rows[:, None], columns), torch.maximum(rows[:, None], columns)
    place = low * size - low * (low + 1) // 2 + high - low - 1
    return cells[place.clamp(min=0)].masked_fill(low == high, 0)


def _as_tensor(value: ArrayLike, subject: str) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            value = borrow(np.asarray(value))
        except ValueError as error:
            raise ArgumentError(f"{subject} must be an array of numbers. {error}") from error
    if not value.ndim or not value.numel() or value.is_complex():
        raise ArgumentError(f"{subject} must be an array of real numbers, with rows and columns.")
    return dense(value)


def _is_symmetric(square: Tensor, slack: float) -> bool:
    sides = ((square[rows], square.T[rows]) for rows in (0, slice(None)))
    return all(torch.allclose(a, b, atol=slack, equal_nan=True) for a, b in sides)


def _in_memory(name: str, value: Nested, result: object, owner: str, label: str) -> Representation:
    """Wrap one layer's value, with whatever labels its `result` carries."""
    names = getattr(result, "row_names", None)
    names = (getattr(result, "other_row_names", None) or {}).get(name, names)
    axes = (getattr(result, "axis_names", None) or {}).get(name) or ()
    features, index = texts_of(value, "columns"), texts_of(value, "index")
    if isinstance(value, Named):
        if value.distance:
            size = (1 + math.isqrt(1 + 8 * len(value.values))) // 2
            fetch = partial(_square_rows, value.values, size)
            return Representation(label, owner, size, fetch, value.names, distance=value.distance)
        value, names, features = value.values, value.names, value.columns
    if leaves := list(nested.tensor_paths(value)):
        if len(leaves) > 1 and not isinstance(result, Activations):
            warn(
                "nested",
                f"'{label}' of `{owner}` holds {len(leaves)} arrays, and stands for the first. To "
                "use them all, give them names.",
            )
        path, value = leaves[0]
        axes = nested.get_at(axes, path) if axes else ()
    value = _as_tensor(value, f"`{owner}`" if label == owner else f"'{label}' of `{owner}`")
    axes = tuple(axes) if len(axes) == value.ndim else ()
    if "row" in axes:
        value = value.movedim(axes.index("row"), 0)
        axes = ("row", *(axis for axis in axes if axis != "row"))
    value = value if value.ndim > 1 else value[:, None]
    columns = getattr(result, "token_columns", None)
    files = getattr(result, "files", None)
    layer = Representation(
        label,
        owner,
        len(value),
        partial(_rows_of, value),
        list(map(str, names)) if names is not None and len(names) == len(value) else None,
        axes,
        getattr(result, "skipped", None) or (),
        lambda rows: tokens.of_rows(columns, rows) if columns else None,
        lambda rows: [files[row] for row in rows] if files and len(files) == len(value) else None,
        name in getattr(result, "own_tokens", ()),
        result=result if index is None else index,
        columns=features,
        index=index,
        patch_grid=(getattr(result, "patch_grids", None) or {}).get(name),
    )
    if columns and not layer.has_own_tokens and len(counts := tokens.counts(columns)) == len(value):
        layer.token_counts = counts
    if value.ndim == 2 and 2 < len(value) == value.shape[1]:
        _read_as_pairs(layer, value, getattr(result, "distance", "given"))
    return layer


def _read_as_pairs(layer: Representation, square: Tensor, distance: str) -> None:
    """Take a symmetric matrix with a zero diagonal as distances, and warn of one that is near."""
    square = square if square.is_floating_point() else square.float()
    sizes = square.abs()
    slack = _ROUNDING * float(sizes.nanmean())
    is_symmetric = 0 < slack < math.inf and _is_symmetric(square, slack)
    is_hollow = not (sizes.diagonal() > slack).any()
    if is_symmetric and is_hollow:
        layer.distance = distance
    elif is_hollow and slack > 0 and (sizes > slack).sum() >= len(square) * (len(square) - 1) / 2:
        warn(
            "symmetric",
            f"The columns of {layer} are taken as features, as it is not symmetric, but its "
            "diagonal is zero. If it holds distances, make its two triangles equal.",
        )
    elif is_symmetric and (sizes.triu(1) > slack).any():
        warn(
            "symmetric",
            f"The columns of {layer} are taken as features, but it is symmetric. If it holds "
            "similarities, turn them into distances, with zeros on the diagonal.",
        )


def _stored(stored: StoredRows, name: str, owner: str, label: str) -> Representation:
    return Representation(
        label,
        owner,
        stored.store.rows,
        partial(stored.fetch, name),
        stored.names,
        stored.store.axes.get(name, ()),
        stored.skipped,
        lambda rows: stored.labels(rows).token_columns,
        lambda rows: stored.labels(rows).files,
        name in stored.store.own_tokens,
        rows_per_part=stored.store.rows_per_part,
        result=stored,
        patch_grid=stored.store.patch_grids.get(name),
    )


def _chosen(names: list[str], layers: Layers) -> list[str]:
    """Return the names that `layers` picks. The name of a model stands for all of its layers."""
    if layers is None:
        return names
    chosen: set[str] = set()
    for pattern in as_patterns(layers):
        members = [name for name in names if name.startswith(f"{pattern}/")]
        chosen.update(members or pick({name: parse(name) for name in names}, pattern))
    return [name for name in names if name in chosen]


def _makers(x: object, owner: str, prefix: str = "") -> dict[str, Maker]:
    """Return what makes each layer's representation, by name, so that only chosen ones are made.

    The layers of several models in one mapping are named "model/layer".
    """
    if isinstance(x, str | os.PathLike):
        stored = StoredRows(x)
        return {prefix + n: partial(_stored, stored, n, owner) for n in stored.store.layers}
    if is_model(x):
        raise ArgumentError(f"`{owner}` is a model. Give what extract_activations() gets from it.")
    result = result_of(x)
    by_layer = {str(n): v for n, v in result.items()} if isinstance(result, Mapping) else {owner: x}
    if not by_layer:
        raise InputError(f"`{owner}` holds no layers.")
    makers: dict[str, Maker] = {}
    for name, value in by_layer.items():
        is_set = isinstance(value, Mapping | str | os.PathLike | Watcher | Hooks)
        if is_set and not isinstance(result, Activations):
            added = _makers(value, owner, f"{prefix}{name}/")
        else:
            added = {prefix + name: partial(_in_memory, name, value, result, owner)}
        if repeated := makers.keys() & added.keys():
            raise InputError(f"`{owner}` has two layers called {listing(repeated)}.")
        makers |= added
    return makers


def representations(x: object, owner: str = "x", layers: Layers = None) -> list[Representation]:
    """Return the chosen layers of a result, hooks, a store's path, an array or a mapping of those.

    `owner` is the argument that `x` came in, for messages.
    """
    makers = _makers(x, owner)
    return [makers[name](name) for name in _chosen(list(makers), layers)]


def features_of(x: object, layers: Layers, owner: str = "x") -> list[Representation]:
    """Return the chosen layers of `x`, and refuse any that holds distances."""
    chosen = representations(x, owner, layers)
    for layer in chosen:
        if layer.distance:
            raise InputError(
                f"This needs a row of features for each row, but {layer} has distances."
            )
    return chosen


def one_layer(x: object, layer: str) -> Representation:
    """Return the one layer of `x` that an address stands for."""
    matches = features_of(x, layer)
    if len(matches) > 1:
        names = listing(match.name for match in matches)
        raise LayerError(f"`layer` must be one layer, but it matches {names}.", layer)
    return matches[0]
