"""`read_activations` and `write_activations`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..core.errors import ArgumentError, StoreError, listing, position
from ..core.files import as_path
from ..core.layers import Layers, match
from ..core.memory import check_fits
from ..core.tensors import borrow, dense, widened
from ..run.batch import tensor_bytes
from .result import Activations
from .store import Store, digest, import_parquet
from .table import RowTable


def _wanted_rows(rows: Any, total: int) -> np.ndarray:
    wanted = np.arange(total) if rows is None else np.atleast_1d(rows)
    if wanted.dtype.kind not in "iuf" or not wanted.size or (wanted % 1).any():
        raise ArgumentError("`rows` must be one or more whole numbers.")
    if wanted.min() < 0 or wanted.max() >= total:
        raise ArgumentError(f"The store has rows {position(0)} to {position(total - 1)} only.")
    return wanted.astype(np.int64)


def _check_written(store: Store, parts: list[range]) -> None:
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
        f"{store.rows} are missing. Run the same extraction again, or choose other `rows`."
    )


def _wanted_layers(store: Store, layers: Layers) -> list[str]:
    if layers is None:
        return store.layers
    bases = [name.partition("#")[0] for name in store.layers]
    chosen = set(match([*store.layers, *bases], layers))
    return [name for name, base in zip(store.layers, bases, strict=True) if chosen & {name, base}]


def read_activations(
    path: Any, layers: Layers = None, rows: Any = None, max_bytes: float | None = None
) -> Activations:
    """Read a store, or only some of its layers and rows. Rows come in the order asked for."""
    import_parquet()
    store = Store(as_path(path))
    names, wanted = _wanted_layers(store, layers), _wanted_rows(rows, store.rows)
    order = np.argsort(wanted, kind="stable")
    numbers, starts = np.unique(wanted[order] // store.rows_per_part, return_index=True)
    all_parts = store.parts()
    parts = [all_parts[number] for number in numbers]
    _check_written(store, parts)
    tables: dict[str, RowTable] = {}
    row_names = np.full(len(wanted), None)
    for part, places in zip(parts, np.split(order, starts[1:]), strict=True):
        values, part_names = store.read(part, names)
        if not tables:
            size = len(wanted) * sum(value[0].nbytes for value in values.values())
            check_fits(size, max_bytes, "Read fewer `layers` or `rows` at a time.")
            tables = {name: RowTable(name, len(wanted), values[name]) for name in names}
        within = wanted[places] - part.start
        for name in names:
            tables[name].write(places.tolist(), values[name][within])
        if part_names:
            row_names[places] = np.array(part_names, dtype=object)[within]
    result = Activations({name: table.result(len(wanted)) for name, table in tables.items()})
    result.row_names = None if row_names[0] is None else row_names.tolist()
    return result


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
    """Write arrays of [row, ...], named by layer, as a store."""
    import_parquet()
    if not isinstance(x, Mapping) or not x:
        raise ArgumentError("`x` must hold one or more arrays, named by layer.")
    values = {name: _as_rows(name, value) for name, value in x.items()}
    sizes = {len(value) for value in values.values()}
    if len(sizes) > 1:
        raise ArgumentError(f"All layers must have the same rows, not {listing(sizes, quote='')}.")
    rows, names = sizes.pop(), row_names or getattr(x, "row_names", None)
    row_bytes = sum(value[0].nbytes for value in values.values())
    step = math.ceil(2**24 / max(row_bytes, 1))
    contents = (tensor_bytes(part) for value in values.values() for part in value.split(step))
    layout = repr(([(name, tuple(value.shape)) for name, value in values.items()], names))
    identity = {"input": digest(contents) + digest([layout.encode()])}
    store = Store.open_for_writing(as_path(path), rows, row_bytes, list(values), identity, [0.0])
    for part in store.parts():
        if not store.has(part):
            span = slice(part.start, part.stop)
            store.write(part, {n: v[span] for n, v in values.items()}, names and names[span])
    return store.path
