"""The collection of layers' values by row, into a result that has its labels."""

from collections.abc import Mapping

from torch import Tensor

from ..inspection.patch_grid import grid_label
from ..utils.errors import listing, warn
from ..utils.rows import KeyedRows
from ..values.address import Key
from ..values.axes import TOKEN_AXES, Names
from ..values.by_row import RowValue
from ..values.layout import Labels
from ..values.results import Activations, labelled


class Descriptions:
    """The axes, tokens and patch grid of each key's values, as their first batch showed them."""

    def __init__(self) -> None:
        self._axes: dict[Key, Names] = {}
        self._own_tokens: set[Key] = set()
        self._grids: dict[Key, list[int] | None] = {}

    def describe(self, key: Key, value: RowValue, axes: Names) -> None:
        """Note what a value's axes hold. `axes` are those of them that the result keeps."""
        grid = grid_label(value) if axes == value.axes else None
        self._grids[key] = grid if self._grids.get(key, grid) == grid else None
        if key not in self._axes or (None in self._axes[key] and len(axes) == len(self._axes[key])):
            earlier = self._axes.get(key, axes)
            self._axes[key] = tuple(old or new for old, new in zip(earlier, axes, strict=True))
            if value.has_own_tokens and set(axes) & set(TOKEN_AXES):
                self._own_tokens.add(key)

    def take_descriptions(self, other: "Descriptions") -> None:
        self._axes, self._own_tokens, self._grids = other._axes, other._own_tokens, other._grids

    def apply(self, result: Activations, names: Mapping[Key, str]) -> Activations:
        """Label a result with what has been noted, and return it."""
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


class Results(KeyedRows[Key], Descriptions):
    """A table of layers' values that becomes a labelled result."""

    def __init__(self, rows: int | None, max_bytes: float | None, way_out: str) -> None:
        KeyedRows.__init__(self, rows, max_bytes, way_out)
        Descriptions.__init__(self)

    def by_name(self, names: Mapping[Key, str]) -> dict[str, Tensor]:
        if incomplete := [names[key] for key, t in self.tables.items() if t.written < self.written]:
            warn(
                "skipped_rows",
                f"Only some batches called {listing(incomplete)}; other rows are NA.",
            )
        return {names[key]: value for key, value in self.result().items()}

    def labelled(
        self,
        names: Mapping[Key, str],
        labels: Labels,
        others: Mapping[Key, Tensor] | None = None,
    ) -> Activations:
        """Return the result, in the order of `names`. The `others` are values without rows."""
        values = self.by_name(names) | {names[key]: v for key, v in (others or {}).items()}
        result = Activations({name: values[name] for name in names.values() if name in values})
        return self.apply(labelled(result, [(labels, range(max(self._rows, self.written)))]), names)
