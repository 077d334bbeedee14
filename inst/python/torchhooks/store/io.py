"""Reading and writing stores: whole, or a few rows of one layer at a time."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs.described import names_of_rows
from ..modules.layers import Layers
from ..utils.errors import ArgumentError, StoreError, listing, position
from ..utils.files import as_path
from ..utils.rows import join_rows
from ..utils.tensors import borrow, dense, tensor_bytes, widened
from ..values import tokens
from ..values.address import parse
from ..values.axes import rows_first
from ..values.keyed_rows import KeyedRows
from ..values.results import Activations
from ..values.selection import pick
from ..values.tokens import TokenColumns
from .folder import Store, digest, import_parquet


def _wanted_rows(rows: Any, total: int) -> np.ndarray:
    wanted = np.arange(total) if rows is None else np.atleast_1d(rows)
    if wanted.dtype.kind not in "iuf" or not wanted.size or (wanted % 1).any():
        raise ArgumentError("`rows` must be one or more whole numbers.")
    if wanted.min() < 0 or wanted.max() >= total:
        raise ArgumentError(f"The store has rows {position(0)} to {position(total - 1)} only.")
    return wanted.astype(np.int64)


def check_written(store: Store, parts: list[range], way_out: str) -> None:
    if all(map(store.has, parts)):
        return
    gaps: list[list[int]] = []
    for part in store.parts():
        if not store.has(part):
            if gaps and gaps[-1][1] == part.start:
                gaps[-1][1] = part.stop
            else:
                gaps.append([part.start, part.stop])
    spans = [f"{position(start)}-{position(stop - 1)}" for start, stop in gaps]
    raise StoreError(
        f"The store at '{store.path}' is unfinished: rows {listing(spans, 12, quote='')} of "
        f"{store.rows} are missing. {way_out}"
    )


def read_rows(store: Store, names: list[str], rows: Any, max_bytes: float | None) -> Activations:
    wanted = _wanted_rows(rows, store.rows)
    order = np.argsort(wanted, kind="stable")
    numbers, starts = np.unique(wanted[order] // store.rows_per_part, return_index=True)
    all_parts = store.parts()
    parts = [all_parts[number] for number in numbers]
    check_written(store, parts, "Run the same extraction again, or choose other `rows`.")
    table: KeyedRows[str] = KeyedRows(
        len(wanted), max_bytes, "Read fewer `layers` or `rows` at a time."
    )
    row_names, token_parts = np.full(len(wanted), None), []
    files = np.full(len(wanted), None)
    skipped: dict[int, str] = {}
    for part, places in zip(parts, np.split(order, starts[1:]), strict=True):
        values, part_names = store.read(part, names)
        within = wanted[places] - part.start
        table.write(places.tolist(), {name: values[name][within] for name in names})
        if reasons := store.skipped(part):
            skipped |= {int(at): reasons[wanted[at]] for at in places if wanted[at] in reasons}
        if part_names:
            row_names[places] = np.array(part_names, dtype=object)[within]
        if paths := store.paths(part):
            files[places] = np.array(paths, dtype=object)[within]
        if (columns := store.read_tokens(part)) is not None:
            token_parts.append((tokens.of_rows(columns, within.tolist()), places.tolist()))
    result = Activations(table.result())
    result.skipped = dict(sorted(skipped.items())) or None
    result.row_names = None if row_names[0] is None else row_names.tolist()
    result.files = files.tolist() if all(files) else None
    if len(token_parts) == len(parts):  # a store that version 0.1 began has them for some at most
        result.token_columns = tokens.joined(token_parts)
    result.axis_names = {n: store.axes.get(n) or rows_first(v.ndim) for n, v in result.items()}
    result.own_tokens = [name for name in store.own_tokens if name in result]
    result.patch_grids = {n: own for n, own in store.patch_grids.items() if n in result} or None
    result.label_tokens()
    return result


def opened(path: Any) -> Store:
    import_parquet()
    return Store(as_path(path))


def read_activations(
    path: Any, layers: Layers = None, rows: Any = None, max_bytes: float | None = None
) -> Activations:
    """Read a store, or only some of its layers and rows. Rows come in the order asked for.

    >>> path = extract_activations(model, x, path="features")
    >>> read_activations(path, "1", rows=[19, 0])["1"].shape
    torch.Size([2, 8])
    """
    store = opened(path)
    names = store.layers if layers is None else pick({n: parse(n) for n in store.layers}, layers)
    return read_rows(store, names, rows, max_bytes)


def stored_axes(path: Any) -> dict[str, Any]:
    store = opened(path)
    if store.axes:
        return dict(store.axes)
    written = next((part for part in store.parts() if store.has(part)), range(1))
    return dict(read_rows(store, store.layers, [written.start], math.inf).axis_names or {})


def stored_tokens(path: Any) -> tuple[TokenColumns | None, list[str] | None]:
    found = read_rows(opened(path), [], None, None)
    return found.token_columns, found.row_names


def _as_rows(name: Any, value: Any) -> Tensor:
    if not isinstance(name, str) or not name or name.startswith("."):
        raise ArgumentError(f"{name!r} cannot name a layer in a store.")
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim or not len(value):
        raise ArgumentError(f"'{name}' must be an array with rows, not {type(value).__name__}.")
    tensor = widened(dense(value)).cpu() if isinstance(value, Tensor) else borrow(value)
    if tensor.is_complex():
        raise ArgumentError(f"'{name}' is complex, and a store holds real numbers.")
    return tensor


def write_activations(x: Mapping[str, Any], path: Any, row_names: list[str] | None = None) -> Path:
    """Write arrays of [row, ...], named by layer, as a store.

    >>> path = write_activations({"input": x}, "features")
    >>> torch.equal(read_activations(path)["input"], x)
    True
    """
    import_parquet()
    if not isinstance(x, Mapping) or not x:
        raise ArgumentError("`x` must hold one or more arrays, named by layer.")
    values = {name: _as_rows(name, value) for name, value in x.items()}
    sizes = {len(value) for value in values.values()}
    if len(sizes) > 1:
        raise ArgumentError(f"All layers must have the same rows, not {listing(sizes, quote='')}.")
    rows, names = sizes.pop(), names_of_rows(None, row_names) or getattr(x, "row_names", None)
    if names and len(names) != rows:
        raise ArgumentError(f"`x` has {rows} rows, but there are {len(names)} names.")
    row_bytes = sum(value[0].nbytes for value in values.values())
    step = math.ceil(2**24 / max(row_bytes, 1))
    contents = (tensor_bytes(part) for value in values.values() for part in value.split(step))
    layout = repr(([(name, tuple(value.shape)) for name, value in values.items()], names))
    identity = {"input": digest(contents) + digest([layout.encode()])}
    sample, known = Activations(values), getattr(x, "axis_names", None) or {}
    fitting = {name: axes for name, axes in known.items() if name in values and axes}
    fitting = {
        n: axes for n, axes in fitting.items() if (axes[0], len(axes)) == ("row", values[n].ndim)
    }
    sample.axis_names = {
        name: fitting.get(name) or rows_first(v.ndim) for name, v in values.items()
    }
    sample.own_tokens = [name for name in getattr(x, "own_tokens", ()) if name in values]
    sample.patch_grids = getattr(x, "patch_grids", None)
    columns = getattr(x, "token_columns", None)
    columns = columns if columns and len(tokens.counts(columns)) == rows else None
    store = Store.open_for_writing(as_path(path), rows, sample, {"identity": identity, "check": {}})
    store.check_identity(identity)
    skipped = getattr(x, "skipped", None) or None
    files = getattr(x, "files", None) or ()
    for part in store.parts():
        if not store.has(part):
            span = slice(part.start, part.stop)
            own = {name: value[span] for name, value in values.items()}
            own_tokens = columns and tokens.of_rows(columns, part)
            paths = files[span] if len(files) == rows else None
            store.write(part, own, names and names[span], own_tokens, skipped, paths=paths)
    store.tidy()
    return store.path


class StoredRows:
    """It keeps each layer's latest part, so that rows in order are read from disk once."""

    def __init__(self, path: Any) -> None:
        self.store = store = opened(path)
        self._parts = store.parts()
        check_written(store, self._parts, "Run the same extraction again.")
        self.names = [
            name for part in self._parts for name in store.read(part, [])[1] or ()
        ] or None
        self.skipped = [row for part in self._parts for row in store.skipped(part)]
        self._latest: dict[str, tuple[int, Tensor]] = {}

    def _part(self, layer: str, number: int) -> Tensor:
        if layer not in self._latest or self._latest[layer][0] != number:
            self._latest[layer] = number, self.store.read(self._parts[number], [layer])[0][layer]
        return self._latest[layer][1]

    def fetch(self, layer: str, rows: Tensor) -> Tensor:
        size, (ordered, order) = self.store.rows_per_part, rows.sort()
        numbers, counts = (ordered // size).unique_consecutive(return_counts=True)
        by_part = zip(numbers.tolist(), (ordered % size).split(counts.tolist()), strict=True)
        found = join_rows([self._part(layer, number)[within] for number, within in by_part])
        return found if torch.equal(ordered, rows) else found[order.argsort()]

    def labels(self, rows: list[int]) -> Activations:
        """No layers, but the tokens and files of some rows."""
        return read_rows(self.store, [], rows, None)
