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
from ..utils.rows import KeyedRows, join_rows
from ..utils.tensors import as_vector, borrow, dense, tensor_bytes, widened
from ..utils.types import ArrayLike, FilePath
from ..values import tokens
from ..values.address import parse
from ..values.axes import rows_first
from ..values.results import Activations
from ..values.selection import pick
from ..values.tokens import TokenColumns
from .folder import Store, digest, import_parquet

_BYTES_HASHED_AT_ONCE = 2**24


def _wanted_rows(rows: ArrayLike, total: int) -> np.ndarray:
    wanted = np.arange(total) if rows is None else as_vector(rows)
    if wanted.dtype.kind not in "iuf" or not wanted.size or (wanted % 1).any():
        raise ArgumentError("`rows` must be one or more whole numbers.")
    if wanted.min() < 0 or wanted.max() >= total:
        raise ArgumentError(f"The store has rows {position(0)} to {position(total - 1)} only.")
    return wanted.astype(np.int64)


def check_written(store: Store, parts: list[range], way_out: str) -> None:
    """Raise if any of `parts` is missing, with a message that lists all the store's gaps."""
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


def read_rows(
    store: Store, layers: list[str], rows: ArrayLike, max_bytes: float | None
) -> Activations:
    """Read some layers and rows with their labels, opening only the parts that hold those rows."""
    wanted = _wanted_rows(rows, store.rows)
    order = np.argsort(wanted, kind="stable")
    part_numbers, starts = np.unique(wanted[order] // store.rows_per_part, return_index=True)
    all_parts = store.parts()
    parts = [all_parts[number] for number in part_numbers]
    check_written(store, parts, "Run the same extraction again, or choose other `rows`.")
    table: KeyedRows[str] = KeyedRows(
        len(wanted), max_bytes, "Read fewer `layers` or `rows` at a time."
    )
    row_names, files = np.full(len(wanted), None), np.full(len(wanted), None)
    token_parts = []
    skipped: dict[int, str] = {}
    # `places` is where a part's rows go in the result, and `within` is where they are in the part.
    for part, places in zip(parts, np.split(order, starts[1:]), strict=True):
        values, part_names = store.read(part, layers)
        within = wanted[places] - part.start
        table.write(places.tolist(), {layer: values[layer][within] for layer in layers})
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
    if len(token_parts) == len(parts):  # parts that version 0.1 wrote have no tokens
        result.token_columns = tokens.joined(token_parts)
    result.axis_names = {n: store.axes.get(n) or rows_first(v.ndim) for n, v in result.items()}
    result.own_tokens = [name for name in store.own_tokens if name in result]
    result.patch_grids = {n: grid for n, grid in store.patch_grids.items() if n in result} or None
    result.label_tokens()
    return result


def opened(path: FilePath) -> Store:
    import_parquet()
    return Store(as_path(path))


def read_activations(
    path: FilePath, layers: Layers = None, rows: ArrayLike = None, max_bytes: float | None = None
) -> Activations:
    """Read a store, or only some of its layers and rows.

    Only the files and columns that hold them are read. Asking for rows that an unfinished store
    lacks is an error that lists them.

    Args:
        path: The store's folder, as written by `extract_activations` or `write_activations`.
        layers: Addresses or globs of the layers to read. By default, all.
        rows: The rows to read, counted from 0, in the order wanted. By default, all.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.

    Returns:
        A tensor of [row, ...] for each layer, with any row names and tokens that were stored.

    >>> path = extract_activations(model, x, path="features")
    >>> read_activations(path, "1", rows=[19, 0])["1"].shape
    torch.Size([2, 8])
    """
    store = opened(path)
    names = store.layers if layers is None else pick({n: parse(n) for n in store.layers}, layers)
    return read_rows(store, names, rows, max_bytes)


def stored_axes(path: FilePath) -> dict[str, Any]:
    """Return each layer's axis names. If the manifest has none, one stored row gives the ranks."""
    store = opened(path)
    if store.axes:
        return dict(store.axes)
    written = next((part for part in store.parts() if store.has(part)), range(1))
    return dict(read_rows(store, store.layers, [written.start], math.inf).axis_names or {})


def stored_tokens(path: FilePath) -> tuple[TokenColumns | None, list[str] | None]:
    """Return a store's tokens and row names, without reading any layer."""
    labels = read_rows(opened(path), [], None, None)
    return labels.token_columns, labels.row_names


def _as_rows(name: object, value: object) -> Tensor:
    """Check one layer's name and array, and return the array as a tensor on the CPU."""
    if not isinstance(name, str) or not name or name.startswith("."):
        raise ArgumentError(f"{name!r} cannot name a layer in a store.")
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim or not len(value):
        raise ArgumentError(f"'{name}' must be an array with rows, not {type(value).__name__}.")
    tensor = widened(dense(value)).cpu() if isinstance(value, Tensor) else borrow(value)
    if tensor.is_complex():
        raise ArgumentError(f"'{name}' is complex, and a store holds real numbers.")
    return tensor


def _count_rows(values: Mapping[str, Tensor]) -> int:
    sizes = {len(value) for value in values.values()}
    if len(sizes) > 1:
        raise ArgumentError(f"All layers must have the same rows, not {listing(sizes, quote='')}.")
    return sizes.pop()


def _content_digest(values: Mapping[str, Tensor], row_names: list[str] | None) -> str:
    """Hash the values, the layers' names and shapes, and the rows' names."""
    row_bytes = sum(value[0].nbytes for value in values.values())
    rows_per_chunk = math.ceil(_BYTES_HASHED_AT_ONCE / max(row_bytes, 1))
    chunks = (chunk for value in values.values() for chunk in value.split(rows_per_chunk))
    shapes = [(layer, tuple(value.shape)) for layer, value in values.items()]
    return digest(map(tensor_bytes, chunks)) + digest([repr((shapes, row_names)).encode()])


def _with_layer_labels(values: Mapping[str, Tensor], x: object) -> Activations:
    """Return `values` with the labels that `x` has for its layers, which go into the manifest.

    Axis names that no longer fit a layer's shape are replaced by the default ones.
    """
    stated_axes = getattr(x, "axis_names", None) or {}
    axis_names = {}
    for layer, value in values.items():
        axes = stated_axes.get(layer)
        if not axes or axes[0] != "row" or len(axes) != value.ndim:
            axes = rows_first(value.ndim)
        axis_names[layer] = axes
    labelled = Activations(values)
    labelled.axis_names = axis_names
    labelled.own_tokens = [layer for layer in getattr(x, "own_tokens", ()) if layer in values]
    labelled.patch_grids = getattr(x, "patch_grids", None)
    return labelled


def _write_missing_parts(
    store: Store, values: Mapping[str, Tensor], row_names: list[str] | None, x: object
) -> None:
    """Write the parts that the store lacks, with the labels that `x` has for their rows.

    Tokens and files are left out unless `x` has them for exactly the store's number of rows.
    """
    token_columns = getattr(x, "token_columns", None) or {}
    token_rows = len(tokens.counts(token_columns)) if token_columns else 0
    token_rows = max(token_rows, 1 + max(getattr(x, "skipped", None) or [-1]))  # missing words
    has_tokens = bool(token_columns) and token_rows == store.rows
    files = (isinstance(x, dict) and getattr(x, "files", None)) or ()  # np.load()'s are no pictures
    skipped = getattr(x, "skipped", None) or None
    for part in store.parts():
        if store.has(part):
            continue
        span = slice(part.start, part.stop)
        part_values = {layer: value[span] for layer, value in values.items()}
        part_names = row_names[span] if row_names else None
        part_tokens = tokens.of_rows(token_columns, part) if has_tokens else None
        part_paths = files[span] if len(files) == store.rows else None
        store.write(part, part_values, part_names, part_tokens, skipped, paths=part_paths)


def write_activations(
    x: Mapping[str, Tensor | np.ndarray], path: FilePath, row_names: list[str] | None = None
) -> Path:
    """Write arrays, named by layer, as a store that `read_activations` opens.

    If writing is interrupted, the same call finishes it. A store with other contents is refused,
    never overwritten.

    Args:
        x: A tensor or NumPy array of [row, ...] for each layer, all with the same number of rows.
            If it is a result such as that of `extract_activations`, its labels (axis names, tokens,
            files and skipped rows) are stored too.
        path: The store's folder, which is made if need be.
        row_names: A name for each row. By default, those that `x` carries, if any.

    Returns:
        The store's folder.

    >>> path = write_activations({"input": x}, "features")
    >>> torch.equal(read_activations(path)["input"], x)
    True
    """
    import_parquet()
    if not isinstance(x, Mapping) or not x:
        raise ArgumentError("`x` must hold one or more arrays, named by layer.")
    values = {layer: _as_rows(layer, value) for layer, value in x.items()}
    rows = _count_rows(values)
    row_names = names_of_rows(None, row_names) or getattr(x, "row_names", None)
    if row_names and len(row_names) != rows:
        raise ArgumentError(f"`x` has {rows} rows, but there are {len(row_names)} names.")

    # A store that is already at `path` is continued only if it was begun with the same contents.
    identity = {"input": _content_digest(values, row_names)}
    provenance = {"identity": identity, "check": {}}  # there is no model whose output to check
    store = Store.open_for_writing(as_path(path), rows, _with_layer_labels(values, x), provenance)
    store.check_identity(identity)

    _write_missing_parts(store, values, row_names, x)
    store.tidy()
    return store.path


class StoredRows:
    """A reader that fetches some rows of one layer at a time from a finished store.

    It caches each layer's latest part, so that rows in order are read from disk once.
    """

    def __init__(self, path: FilePath) -> None:
        self.store = store = opened(path)
        self._parts = store.parts()
        check_written(store, self._parts, "Run the same extraction again.")
        names_by_part = (store.read(part, [])[1] or () for part in self._parts)
        self.names = [name for names in names_by_part for name in names] or None
        self.skipped = [row for part in self._parts for row in store.skipped(part)]
        self._latest: dict[str, tuple[int, Tensor]] = {}

    def _part(self, layer: str, number: int) -> Tensor:
        if layer not in self._latest or self._latest[layer][0] != number:
            self._latest[layer] = number, self.store.read(self._parts[number], [layer])[0][layer]
        return self._latest[layer][1]

    def fetch(self, layer: str, rows: Tensor) -> Tensor:
        """Return a layer's values for some rows, in the order asked for."""
        size = self.store.rows_per_part
        ordered, order = rows.sort()
        numbers, counts = (ordered // size).unique_consecutive(return_counts=True)
        by_part = zip(numbers.tolist(), (ordered % size).split(counts.tolist()), strict=True)
        values = join_rows([self._part(layer, number)[within] for number, within in by_part])
        return values if torch.equal(ordered, rows) else values[order.argsort()]

    def labels(self, rows: list[int]) -> Activations:
        """Return a result without layers that has the names, tokens and files of some rows."""
        return read_rows(self.store, [], rows, None)
