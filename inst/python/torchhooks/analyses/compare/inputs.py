"""The conversion of what users pass as `x` or `y` into representations."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...hooks.reading import result_of
from ...modules.layers import Layers
from ...modules.models import is_model
from ...store.io import StoredRows
from ...utils import nested
from ...utils.errors import ArgumentError, InputError, warn
from ...utils.tensors import borrow, dense, widened
from ...utils.types import ArrayLike, FilePath, Nested
from ...values import tokens
from ...values.address import parse
from ...values.selection import pick
from .representation import Representation


@dataclass
class Named:
    """An array with row names of its own.

    With `distance`, `values` holds the cells above the diagonal of a distance matrix.
    """

    values: Tensor
    names: list[str] | None
    distance: str | None = None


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


def _is_symmetric(value: Tensor) -> bool:
    if value.ndim != 2 or not 2 < len(value) == value.shape[1]:
        return False
    return all(torch.allclose(value[rows], value.T[rows]) for rows in (0, slice(None)))


def _in_memory(name: str, value: Nested, result: object, owner: str) -> Representation:
    """Wrap one layer's value, with whatever labels its `result` carries."""
    names = getattr(result, "row_names", None)
    names = (getattr(result, "other_row_names", None) or {}).get(name, names)
    axes = (getattr(result, "axis_names", None) or {}).get(name) or ()
    if isinstance(value, Named):
        if value.distance:
            size = (1 + math.isqrt(1 + 8 * len(value.values))) // 2
            fetch = partial(_square_rows, value.values, size)
            return Representation(name, owner, size, fetch, value.names, distance=value.distance)
        value, names = value.values, value.names
    if leaves := list(nested.tensor_paths(value)):
        path, value = leaves[0]
        axes = nested.get_at(axes, path) if axes else ()
    value = _as_tensor(value, f"`{owner}`" if name == owner else f"'{name}' of `{owner}`")
    axes = tuple(axes) if len(axes) == value.ndim else ()
    if "row" in axes:
        value = value.movedim(axes.index("row"), 0)
        axes = ("row", *(axis for axis in axes if axis != "row"))
    value = value if value.ndim > 1 else value[:, None]
    columns = getattr(result, "token_columns", None)
    files = getattr(result, "files", None)
    layer = Representation(
        name,
        owner,
        len(value),
        partial(_rows_of, value),
        list(map(str, names)) if names is not None and len(names) == len(value) else None,
        axes,
        getattr(result, "skipped", None) or (),
        lambda rows: tokens.of_rows(columns, rows) if columns else None,
        lambda rows: [files[row] for row in rows] if files and len(files) == len(value) else None,
        name in getattr(result, "own_tokens", ()),
    )
    if _is_symmetric(value):
        _read_as_pairs(layer, value, getattr(result, "distance", "given"))
    return layer


def _read_as_pairs(layer: Representation, square: Tensor, distance: str) -> None:
    """Take a symmetric matrix as distances if its diagonal is zero, and warn if it is not."""
    if square.diagonal().abs().max() <= 1e-6 * square.abs().max() and square.any():
        layer.distance = distance
    elif square.triu(1).any():
        warn(
            "symmetric",
            f"The columns of {layer} are taken as features, but it is symmetric. If it holds "
            "similarities, turn them into distances, with zeros on the diagonal.",
        )


def _stored(path: FilePath, layers: Layers, owner: str) -> list[Representation]:
    stored = StoredRows(path)
    return [
        Representation(
            name,
            owner,
            stored.store.rows,
            partial(stored.fetch, name),
            stored.names,
            stored.store.axes.get(name, ()),
            stored.skipped,
            lambda rows: stored.labels(rows).token_columns,
            lambda rows: stored.labels(rows).files,
            name in stored.store.own_tokens,
            is_stored=True,
        )
        for name in _chosen(stored.store.layers, layers)
    ]


def _chosen(names: list[str], layers: Layers) -> list[str]:
    return names if layers is None else pick({name: parse(name) for name in names}, layers)


def representations(x: object, owner: str = "x", layers: Layers = None) -> list[Representation]:
    """Return the chosen layers of a result, hooks, a store's path, a mapping of arrays or an array.

    `owner` is the argument that `x` came in, for messages.
    """
    if isinstance(x, str | os.PathLike):
        return _stored(x, layers, owner)
    if is_model(x):
        raise ArgumentError(f"`{owner}` is a model. Give what extract_activations() gets from it.")
    result = result_of(x)
    by_layer = {str(n): v for n, v in result.items()} if isinstance(result, Mapping) else {owner: x}
    if not by_layer:
        raise InputError(f"`{owner}` holds no layers.")
    return [_in_memory(n, by_layer[n], result, owner) for n in _chosen(list(by_layer), layers)]


def features_of(x: object, layers: Layers) -> list[Representation]:
    """Return the chosen layers of `x`, and refuse any that holds distances."""
    chosen = representations(x, "x", layers)
    for layer in chosen:
        if layer.distance:
            raise InputError(
                f"This needs a row of features for each row, but {layer} has distances."
            )
    return chosen
