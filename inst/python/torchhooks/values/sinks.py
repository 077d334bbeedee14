"""Collecting values by row, in memory."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from torch import Tensor

from ..core.errors import listing, warn
from ..core.memory import check_fits
from ..core.rows import Rows, RowTable
from .address import Key
from .by_row import RowValue
from .declared import Names
from .form import TOKEN_AXES
from .layout import Labels
from .patches import grid_label
from .result import Activations, labelled

K = TypeVar("K", bound=Hashable)
A = TypeVar("A", bound=Activations)


class Table(Generic[K]):
    """Tensors of [row, ...] by key. One that would not fit is refused at its first rows.

    `rows` is None where their number is not known beforehand.
    """

    def __init__(
        self, rows: int | None, max_bytes: float | None, way_out: str, device: str | None = "cpu"
    ) -> None:
        self.written = 0
        self.tables: dict[K, RowTable] = {}
        self._rows, self._device = rows or 0, device
        self._max_bytes, self._way_out = max_bytes, way_out
        self._checked = self._others = 0

    def count_others(self, size: int) -> None:
        """Bytes of the same result that are kept elsewhere, as they have no rows."""
        self._others += size
        check_fits(self._checked + self._others, self._max_bytes, self._way_out)

    def check_room(self, per_row: int) -> None:
        """Before long work on the first rows."""
        check_fits(self._rows * per_row, self._max_bytes, self._way_out)

    def write(self, places: Rows, values: Mapping[K, Tensor], keep: bool = False) -> None:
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


class Descriptions:
    """What the values of each key are, as their first batch showed."""

    def __init__(self) -> None:
        self._axes: dict[Key, Names] = {}
        self._own_tokens: set[Key] = set()
        self._grids: dict[Key, list[int] | None] = {}

    def describe(self, key: Key, value: RowValue, axes: Names) -> None:
        """`axes` are those that are left of the value's."""
        grid = grid_label(value) if axes == value.axes else None
        self._grids[key] = grid if self._grids.get(key, grid) == grid else None
        if key not in self._axes or (None in self._axes[key] and len(axes) == len(self._axes[key])):
            known = self._axes.get(key, axes)
            self._axes[key] = tuple(old or new for old, new in zip(known, axes, strict=True))
            if value.has_own_tokens and set(axes) & set(TOKEN_AXES):
                self._own_tokens.add(key)

    def apply(self, result: A, names: Mapping[Key, str]) -> A:
        result.axis_names = {
            name: self._axes.get(key) or (None,) * getattr(result[name], "ndim", 0)
            for key, name in names.items()
            if name in result
        }
        result.own_tokens = [name for key, name in names.items() if key in self._own_tokens]
        grids = {name: grid for key, name in names.items() if (grid := self._grids.get(key))}
        result.patch_grids = grids or None
        result.label_tokens()
        return result


class Results(Table[Key], Descriptions):
    """A table of layers' values that becomes a labelled result."""

    def __init__(self, rows: int | None, max_bytes: float | None, way_out: str) -> None:
        Table.__init__(self, rows, max_bytes, way_out)
        Descriptions.__init__(self)

    def by_name(self, names: Mapping[Key, str]) -> dict[str, Tensor]:
        if partial := [names[key] for key, t in self.tables.items() if t.written < self.written]:
            warn("skipped_rows", f"Only some batches called {listing(partial)}; other rows are NA.")
        return {names[key]: value for key, value in self.result().items()}

    def labelled(
        self,
        kind: type[A],
        names: Mapping[Key, str],
        labels: Labels,
        others: Mapping[Key, Tensor] | None = None,
    ) -> A:
        """In the order of `names`. The `others` have no rows."""
        values = self.by_name(names) | {names[key]: v for key, v in (others or {}).items()}
        result = kind({name: values[name] for name in names.values() if name in values})
        return self.apply(labelled(result, [(labels, range(max(self._rows, self.written)))]), names)
