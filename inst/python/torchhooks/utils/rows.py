"""Joining rows, and the marker for padding where they differ in length.

Padding is a NaN with a payload of its own. It becomes `NA` in R and null in Parquet, while a NaN
that a layer computed stays NaN.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from .errors import CaptureError, shape_text
from .memory import allocate, check_fits

K = TypeVar("K", bound=Hashable)

# Padding is a NaN with a payload of its own, so that a NaN the layer computed stays distinct.
_PADDING = torch.tensor(0x7FC007A2, dtype=torch.int32, device="cpu").view(torch.float32)

WITHOUT_FLOAT64 = ("mps",)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def padding_value(dtype: torch.dtype, device: torch.device = _PADDING.device) -> Tensor:
    """Return the padding marker, in the narrowest type that holds both it and `dtype`."""
    narrow = dtype.is_floating_point and dtype != torch.float64
    return _PADDING.to(torch.float32 if narrow else widest_float(device)).to(device)


def is_padding(tensor: Tensor) -> Tensor:
    """Return a mask of the elements that are the padding marker, and not just any NaN."""
    if tensor.dtype not in (torch.float32, torch.float64):
        return torch.zeros_like(tensor, dtype=torch.bool)
    bits = torch.int32 if tensor.dtype == torch.float32 else torch.int64
    return tensor.view(bits) == padding_value(tensor.dtype).view(bits).item()


def padded(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a new tensor that holds nothing but padding."""
    return padding_value(dtype).expand(*shape).clone(memory_format=torch.contiguous_format)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of the first `shape` elements of a larger tensor."""
    return tuple(slice(0, size) for size in shape)


Rows = Sequence[int]


class RowTable:
    """A tensor whose rows are written in any order. Shorter and missing rows are padded.

    `rows` is how many to make room for, and the table grows if there are more. It lives on
    `device`, by default the CPU and with None that of the first rows. Gradients flow through it.
    """

    def __init__(self, layer: str, rows: int, device: str | None = "cpu") -> None:
        self.layer = layer
        self.written = 0
        self._expected, self._device = rows, device
        self._data: Tensor | None = None
        self._places: list[Rows] = []

    def write(self, rows: Rows, batch: Tensor, keep: bool = False) -> None:
        """Write a batch into the given rows.

        With `keep` the table may keep the batch, so one that is the whole table is not copied.
        """
        whole = isinstance(rows, range) and rows == range(self._expected)
        if keep and whole and self._data is None:
            self._data = batch.to(self._device or batch.device)
        else:
            data = self._with_room(max(self._expected, max(rows, default=-1) + 1), batch)
            index: Any = _index(rows)
            if batch.shape[1:] != data.shape[1:]:
                data[index] = padding_value(data.dtype, data.device)
                index = (index, *corner(batch.shape[1:]))
            data[index] = batch.to(data.device, data.dtype)
        self._places.append(rows)
        self.written += len(rows)

    def _with_room(self, rows: int, batch: Tensor) -> Tensor:
        """Return the table's tensor, enlarged if need be to hold `rows` rows like the batch's."""
        old = self._data
        if old is None:
            shape = (rows, *batch.shape[1:])
            self._data = allocate(shape, batch.dtype, self._device or batch.device)
            return self._data
        if rows <= len(old) and (old.shape[1:], old.dtype) == (batch.shape[1:], batch.dtype):
            return old
        if old.ndim != batch.ndim:
            raise CaptureError(
                f"Layer '{self.layer}' gave rows of shape {shape_text(old.shape[1:])}, then of "
                f"{shape_text(batch.shape[1:])}.",
                self.layer,
            )
        length = len(old) if rows <= len(old) else max(rows, 2 * len(old))
        shape = (length, *map(max, old.shape[1:], batch.shape[1:]))
        dtype = torch.promote_types(old.dtype, batch.dtype)
        uneven = batch.shape[1:] != old.shape[1:]
        dtype = padding_value(dtype, old.device).dtype if uneven else dtype
        if (shape, dtype) == (old.shape, old.dtype):
            return old
        self._data = allocate(shape, dtype, old.device)
        if uneven:
            self._data.copy_(padding_value(dtype, old.device))
        self._data[corner(old.shape)] = old
        return self._data

    def result(self, rows: int) -> Tensor:
        """Return the first `rows` rows, with padding in those that were never written."""
        assert self._data is not None
        data = self._with_room(rows, self._data)
        data = data if len(data) == rows else data[:rows]
        if self.written < rows:
            missing = torch.ones(rows, dtype=torch.bool)
            for places in self._places:
                missing[_index(places)] = False
            marker = padding_value(data.dtype, data.device)
            data = data.to(marker.dtype)
            data[missing] = marker
        return data


def _index(rows: Rows) -> slice | Tensor:
    if isinstance(rows, range) and rows.step == 1:
        return slice(rows.start, rows.stop)
    return torch.as_tensor(rows, dtype=torch.int64)


def take_rows(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor[_index(rows)]


def join_rows(
    batches: Sequence[Tensor], places: Sequence[Rows] | None = None, layer: str = ""
) -> Tensor:
    """Join batches into one tensor on their device: at their `places`, or one after the other."""
    total = sum(map(len, batches))
    table = RowTable(layer, total, None)
    for number, batch in enumerate(batches):
        following = range(table.written, table.written + len(batch))
        table.write(following if places is None else places[number], batch)
    return table.result(total)


def unpack(sequence: PackedSequence) -> Tensor:
    """Return a packed sequence as a padded tensor of [row, step, ...]."""
    return join_rows([row[None] for row in unpack_sequence(sequence)])


class KeyedRows(Generic[K]):
    """Tensors of [row, ...] by key. One that would not fit is refused at its first rows.

    `rows` is None where their number is not known beforehand. `way_out` is the advice in the error.
    """

    def __init__(
        self, rows: int | None, max_bytes: float | None, way_out: str, device: str | None = "cpu"
    ) -> None:
        self.written = 0
        self.tables: dict[K, RowTable] = {}
        self._rows, self._device = rows or 0, device
        self._max_bytes, self._way_out = max_bytes, way_out
        self._checked = self._others = 0  # bytes: known to fit, and kept elsewhere

    def count_others(self, size: int) -> None:
        """Count bytes of the same result that are kept elsewhere, as they have no rows."""
        self._others += size
        check_fits(self._checked + self._others, self._max_bytes, self._way_out)

    def check_room(self, per_row: int) -> None:
        """Refuse a result of `per_row` bytes a row that would not fit, before long work on it."""
        check_fits(self._rows * per_row, self._max_bytes, self._way_out)

    def write(self, places: Rows, values: Mapping[K, Tensor], keep: bool = False) -> None:
        """Write each tensor's rows at `places`. With `keep`, a tensor need not be copied."""
        self.written += len(places)
        rows = max(self._rows, self.written)
        needed = rows * sum(value.nbytes for value in values.values()) // max(len(places), 1)
        if needed > self._checked:
            check_fits(needed + self._others, self._max_bytes, self._way_out)
            self._checked = needed
        for key, value in values.items():
            if key not in self.tables:
                name = str(getattr(key, "site", key))
                self.tables[key] = RowTable(name, rows, self._device)
            self.tables[key].write(places, value, keep)

    def result(self) -> dict[K, Tensor]:
        rows = max(self._rows, self.written)
        return {key: table.result(rows) for key, table in self.tables.items()}
