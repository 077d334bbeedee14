"""The nested values of several passes, joined as one pass over all their rows would give them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..inspection.infer_axes import infer_axes, is_squeezed
from ..utils.errors import CaptureError
from ..utils.memory import check_fits
from ..utils.nested import Path, check_depth, children, rebuild, tensor_paths, tensors
from ..utils.rows import KeyedRows, Rows, join_rows, unpack
from ..utils.tensors import dense, shape_of
from ..utils.types import Nested
from ..values.axes import Names, detector_transform
from ..values.by_row import RowValue
from ..values.origin import Origin
from ..values.value import LayerTensor, Value

WAY_OUT = "Run fewer rows at a time, or use extract_activations() with `pool` or `path`."


def check_output_fits(value: Nested, max_bytes: float | None) -> None:
    size = sum(math.prod(shape_of(t)) * t.itemsize for t in tensors(value) if not t.is_meta)
    check_fits(size, max_bytes, WAY_OUT)


def _is_listed_by_row(origin: Origin, value: Nested, path: Path) -> bool:
    """Return whether the value is a detector's result, a list with a member for each picture."""
    return not path and type(value) is list and detector_transform(origin.module) is not None


def axes_in(origin: Origin, value: Nested, path: Path = (), joined: bool = False) -> Any:
    """Return the names of a tensor's axes, or nested names for a nested value.

    With `joined`, they are the names that it has once its passes have been joined.
    """
    if _is_listed_by_row(origin, value, path):
        return ("row",)
    if isinstance(value, PackedSequence):
        return ("row", "token", *[None] * (value.data.ndim - 1))
    if isinstance(value, Tensor):
        with_axes = infer_axes(LayerTensor(origin, path, value))
        form = with_axes.form
        has_rows_first = form.row_axis == 0 and form.fold is None and not value.is_nested
        is_by_row = has_rows_first and (joined or not form.squeezed)
        names: Names = with_axes.by_row.axes if is_by_row else with_axes.axes
        return names
    check_depth(len(path))
    members = children(value)
    if members is None:
        return None
    axes = {key: axes_in(origin, member, (*path, key), joined) for key, member in members.items()}
    return list(axes.values()) if all(isinstance(key, int) for key in axes) else axes


class Gathered:
    """A nested value from several passes, laid out as one pass over all their rows would be.

    A tensor without rows is an error if it `needs_rows`. Otherwise one that does not depend on
    the input is the first pass's, and any other has those of all passes, one after the other.
    """

    def __init__(
        self, rows: int | None, max_bytes: float | None = torch.inf, needs_rows: bool = False
    ) -> None:
        self._table: KeyedRows[Path] = KeyedRows(rows, max_bytes, WAY_OUT, device=None)
        self._needs_rows = needs_rows
        self._first: Any = None
        self._arranged: dict[Path, Value] = {}
        self._rowless: dict[Path, list[Tensor]] = {}
        self._listed: dict[int, Any] = {}

    def add(self, origin: Origin, value: Nested, places: Rows, path: Path = ()) -> None:
        """Add the value of one pass, whose rows belong at `places`."""
        if _is_listed_by_row(origin, value, path):
            self._table.count_others(sum(tensor.nbytes for tensor in tensors(value)))
            self._listed.update(zip(places, value, strict=True))
            return
        rows: dict[Path, Tensor] = {}
        if not self._table.written:
            self._first, self._root = value, path
        self._sort(origin, value, path, rows)
        if any(len(tensor) != len(places) for tensor in rows.values()):
            raise _not_by_row()
        self._table.write(places, rows)

    def _sort(self, origin: Origin, member: Nested, path: Path, rows: dict[Path, Tensor]) -> None:
        """Put each tensor in `member` into `rows` if it has rows, and keep the others apart."""
        check_depth(len(path))
        if isinstance(member, PackedSequence):
            rows[path] = unpack(member)
        elif not isinstance(member, Tensor):
            for key, inner in (children(member) or {}).items():
                self._sort(origin, inner, (*path, key), rows)
        else:
            keeps_graph = type(member) is Tensor and member.requires_grad and not member.is_nested
            layer_tensor = LayerTensor(origin, path, member if keeps_graph else dense(member))
            value = infer_axes(layer_tensor) if member.ndim or is_squeezed(layer_tensor) else None
            if value and (value.has_rows or (self._needs_rows and value.is_shared)):
                value.check_has_all_rows()
                rows[path] = value.by_row.tensor
                self._arranged.setdefault(path, value)
            elif value and self._needs_rows:
                raise _not_by_row()
            elif not (value and value.form.shared and path in self._rowless):
                self._table.count_others(layer_tensor.tensor.nbytes)
                self._rowless.setdefault(path, []).append(torch.atleast_1d(layer_tensor.tensor))

    def result(self) -> Nested:
        if self._listed:
            return [self._listed[place] for place in sorted(self._listed)]
        joined = {path: join_rows(parts) for path, parts in self._rowless.items()}
        for path, tensor in self._table.result().items():
            joined[path] = (
                self._arranged[path].restore(tensor) if path in self._arranged else tensor
            )
        return _rebuilt(self._first, self._root, joined)


def _rebuilt(first: Nested, path: Path, joined: dict[Path, Tensor]) -> Nested:
    """Return the first pass's nested value, with the joined tensors in the place of its own."""
    if path in joined:
        return joined[path]
    members = children(first)
    if members is None:
        return first if isinstance(first, int | float | str) else None
    return rebuild(first, {k: _rebuilt(v, (*path, k), joined) for k, v in members.items()})


def _not_by_row() -> CaptureError:
    return CaptureError(
        "An output's first dimension is not the batch, so batches cannot be joined. "
        "Leave out `batch_size`, or use extract_activations() with `batch_dim`."
    )


class Seen(NamedTuple):
    """Copies of a call's inputs by name, if a function wants them, and of the site's value."""

    order: int
    origin: Origin
    inputs: dict[Any, Any] | None
    value: Any
    path: Path  # of the value, where it is one of the inputs


class Result(NamedTuple):
    """What a hook keeps of one call."""

    order: int
    value: Any
    origin: Origin
    like: Seen | None  # what a pass gave, unless `value` is a function's result

    def axes(self) -> Any:
        return None if self.like is None else axes_in(self.origin, self.like.value, self.like.path)

    def by_row(self) -> RowValue | None:
        """Return the first tensor with its rows first, or None if it has no rows to find."""
        if self.like is None:
            return None
        for path, tensor in tensor_paths(self.like.value, self.like.path):
            value = infer_axes(LayerTensor(self.origin, path, tensor))
            return value.by_row if value.has_rows and not tensor.is_nested else None
        return None


def joined(parts: list[Seen]) -> Seen:
    """Join one call's values from each part of a batch into those of the whole batch."""
    first = parts[0]
    assert first.origin.layout is not None
    rows = len(first.origin.layout.batch)
    inputs, values = Gathered(rows), Gathered(rows)
    for part in parts:
        assert part.origin.layout is not None
        places = part.origin.layout.places
        inputs.add(part.origin._replace(on_input=True), part.inputs, places)
        values.add(part.origin, part.value, places, part.path)
    return first._replace(inputs=inputs.result(), value=values.result())
