"""One layer's rows, written in any order into memory allocated once."""

import torch
from torch import Tensor

from ..core.errors import CaptureError, shape_text
from ..core.padding import corner, padded, padding_value
from ..core.tensors import allocate
from ..run.batch import Rows


class RowTable:
    """Shorter rows, and rows that never come, are padded."""

    def __init__(self, layer: str, rows: int, like: Tensor) -> None:
        self.layer = layer
        self.written = torch.zeros(rows, dtype=torch.bool)
        self._data = allocate((rows, *like.shape[1:]), like.dtype)

    def _make_room(self, rows: int, batch: Tensor) -> None:
        old = self._data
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
        dtype = padding_value(dtype).dtype if uneven else dtype
        if (shape, dtype) != (old.shape, old.dtype):
            self._data = padded(shape, dtype) if uneven else allocate(shape, dtype)
            self._data[corner(old.shape)] = old
            self.written = torch.cat([self.written, self.written.new_zeros(length - len(old))])

    def write(self, rows: Rows, batch: Tensor) -> None:
        self._make_room(max(rows) + 1, batch)
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else torch.as_tensor(rows)
        if batch.shape[1:] != self._data.shape[1:]:
            self._data[index] = padding_value(self._data.dtype)
        self._data[(index, *corner(batch.shape[1:]))] = batch.to("cpu", self._data.dtype)
        self.written[index] = True

    def result(self, rows: int) -> Tensor:
        self._make_room(rows, self._data)
        data, missing = self._data[:rows], ~self.written[:rows]
        if missing.any():
            marker = padding_value(data.dtype)
            data = data.to(marker.dtype)
            data[missing] = marker
        return data
