"""`KeyedRows`: tensors that are collected by row, in memory."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from torch import Tensor

from ..utils.memory import check_fits
from ..utils.rows import Rows, RowTable

K = TypeVar("K", bound=Hashable)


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
