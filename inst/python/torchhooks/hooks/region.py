"""The part of a value that an edit changes: `units` along `dim`, at `positions`."""

from typing import Any

import torch
from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..utils.errors import (
    ShapeError,
    check_choice,
    check_count,
    listing,
    position,
    shape_text,
    warn,
)
from ..utils.tensors import as_vector, moved
from ..utils.types import ArrayLike
from ..values.axes import AXIS_NAMES, TOKEN_AXES
from ..values.by_row import RowValue
from ..values.positions import Positions, as_mask, columns_by_place
from ..values.value import LayerTensor, Value


class _Unstated(int):
    """A default number that can be told from the same number passed on purpose."""


DEFAULT_DIM = _Unstated(1)


def _axes_text(value: Value) -> str:
    axes = value.by_row.axes if value.serves_rows else value.axes
    return f"[{', '.join(name or '?' for name in axes)}]"


class Region:
    """The part of a layer's value that an edit changes: `units` along `dim`, at `positions`.

    With `by_unit`, each unit gets a number of its own, so `dim` matters even without `units`.
    """

    def __init__(
        self,
        units: ArrayLike | None = None,
        dim: int | str = DEFAULT_DIM,
        positions: ArrayLike | None = None,
        by_unit: bool = False,
    ) -> None:
        self._doubts_dim = isinstance(dim, _Unstated) and (units is not None or by_unit)
        self._warned: set[str] = set()
        is_name = isinstance(dim, str)
        self.dim = check_choice(dim, "dim", AXIS_NAMES) if is_name else check_count(dim, "dim", -64)
        listed = None if units is None else as_vector(units).tolist()
        self.units = None if listed is None else [check_count(u, "units", 0) for u in listed]
        self.positions = None if positions is None else Positions(positions)

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.units, self.dim, self.positions and self.positions.lists

    def axis(self, value: Value) -> tuple[Value | RowValue, int]:
        """Return the view of the value that has the axis `dim`, and that axis's number in it.

        The view is the tensor as it is, or the value by row if `dim` has no axis of its own.
        """
        if isinstance(self.dim, int):
            is_whole_input = value.layout is None or value.layout.is_whole_input
            fits = -value.tensor.ndim <= self.dim < value.tensor.ndim
            view = value.by_row if value.form.squeezed and not (is_whole_input and fits) else value
            if not -view.tensor.ndim <= self.dim < view.tensor.ndim:
                raise ShapeError(
                    f"Layer '{value.layer}' gave shape {shape_text(value.tensor.shape)}, which has "
                    f"no dimension {position(self.dim)}.",
                    value.layer,
                )
            return view, self.dim % view.tensor.ndim
        if self.dim in value.axes:
            return value, value.axes.index(self.dim)
        if value.serves_rows and self.dim in value.by_row.axes:
            return value.by_row, value.by_row.axes.index(self.dim)
        raise ShapeError(
            f"Layer '{value.layer}' has the axes {_axes_text(value)}, and none is known to be "
            f"'{self.dim}'. Give `dim` as a number.",
            value.layer,
        )

    def along(self, value: Value, entries: Tensor) -> Tensor:
        """Spread `entries` over `units`, with zero for other units, to broadcast with the value."""
        view, axis = self.axis(value)
        numbers, total = self._unit_numbers(value, view, axis)
        units = list(range(total)) if self.units is None else self.units
        if outside := [position(unit) for unit in units if unit >= total]:
            raise ShapeError(
                f"Layer '{value.layer}' has {total} units in dimension {position(axis)}, so unit "
                f"{listing(outside, quote='')} is out of range.",
                value.layer,
            )
        if entries.numel() not in (1, len(units)):
            raise ShapeError(
                f"`value` has {entries.numel()} numbers for {len(units)} units of '{value.layer}', "
                f"which has the axes {_axes_text(value)}. Is `dim` the one that you mean?",
                value.layer,
            )
        spread = entries.new_zeros(total)
        spread[units] = entries.reshape(-1)
        return moved(spread[numbers], value.tensor.device)

    def _unit_numbers(self, value: Value, view: Value | RowValue, axis: int) -> tuple[Tensor, int]:
        """Return the unit at each index of the axis, shaped to broadcast, and the number of units.

        Rows and tokens are numbered as in the whole input, of which a pass may have only a part.
        """
        layout, size = value.layout, view.tensor.shape[axis]
        numbers, total = torch.arange(size), size
        if layout is not None and layout.is_announced and layout.labels.size is not None:
            is_by_token = view.axes[axis] in TOKEN_AXES and value.serves_rows
            if size == layout.size and view.axes[axis] == "row":
                numbers, total = torch.tensor(layout.input_rows), layout.labels.size
            elif is_by_token and self.units and (excerpts := layout.excerpts):
                token_axis = value.by_row.axes.index(view.axes[axis])
                text_columns = value.by_row.tokens_on(token_axis).given_columns()
                beyond = max(self.units) + 1  # the number for every token after the chosen ones
                longest = max(
                    (excerpt.length for excerpt in layout.labels.excerpts or ()), default=beyond
                )
                if longest < beyond:
                    return numbers, longest  # too few, so `along` refuses the units
                numbers = torch.full((len(text_columns), size), beyond)
                for row, columns in enumerate(map(columns_by_place, text_columns, excerpts)):
                    numbers[row, list(columns.values())] = torch.tensor(list(columns))
                by_row = value.by_row.along(token_axis, numbers.clamp(max=beyond))
                return value.spread(by_row).cpu(), beyond + 1
            elif is_by_token:
                total += layout.shortfall
        shaped = numbers.reshape([size if n == axis else 1 for n in range(view.tensor.ndim)])
        return shaped if view is value else value.spread(shaped), total

    def picks_places(self, value: Value) -> bool:
        """Return whether `units` picks rows or tokens, rather than features of all of them."""
        if self.units is None:
            return False
        view, axis = self.axis(value)
        return view.axes[axis] in (*TOKEN_AXES, "row")

    def takes_tokens_unasked(self, value: Value) -> bool:
        """Return whether `units` picks rows or tokens only because `dim` was left as it is."""
        return self._doubts_dim and self.picks_places(value)

    def _token_axis(self, value: Value) -> int:
        """Return the token axis of the value by row. In a pattern it is that of the queries."""
        if not (value.serves_rows and value.by_row.token_axes):
            raise ShapeError(
                f"Layer '{value.layer}' has the axes {_axes_text(value)}, and none is known to "
                "hold tokens, so `positions` does not apply. Use `units` and `dim`.",
                value.layer,
            )
        return value.by_row.token_axes[0]

    def _at_positions(self, value: Value, positions: Positions) -> Tensor:
        axis, by_row = self._token_axis(value), value.by_row
        columns = positions.columns(by_row.tokens_on(axis), value.layout, f"at '{value.layer}'")
        return value.spread(by_row.along(axis, as_mask(columns, by_row.tensor.shape[axis])))

    def _mention_tokens(self, value: Value) -> None:
        """Warn, once for each layer, if the default `dim` holds tokens or rows, not features."""
        if value.tensor.ndim < 3 or value.layer in self._warned:
            return
        if (name := value.axes[DEFAULT_DIM]) in (*TOKEN_AXES, "row"):
            self._warned.add(value.layer)
            noun = "row" if name == "row" else "token"
            said = "`units` counts" if self.units is not None else "`value` goes"
            advice = "; to pick tokens, use `positions`" if self.units is not None else ""
            warn(
                "units",
                f"{said} along dimension {position(DEFAULT_DIM)}, which in layer '{value.layer}' "
                f"{_axes_text(value)} holds the {noun}s, so each {noun} gets one number. For its "
                f'features, set `dim` to "feature"{advice}.',
            )

    def _mask(self, layer_tensor: LayerTensor, allowed: Tensor) -> Tensor:
        """Narrow the mask `allowed` to the chosen units and positions."""
        is_pattern = layer_tensor.key.site.part == "pattern"
        if self.units is None and self.positions is None and not (self._doubts_dim or is_pattern):
            return allowed  # without the dry run that naming the axes may take
        value = layer_tensor if isinstance(layer_tensor, Value) else infer_axes(layer_tensor)
        chosen = allowed
        if self._doubts_dim:
            self._mention_tokens(value)
        if self.units is not None:
            chosen = chosen & self.along(value, torch.tensor(True))
        if self.positions is not None:
            chosen = chosen & self._at_positions(value, self.positions)
        layout = value.layout
        if layout is not None and (layout.generation or layout.labels.excerpts):
            reached = layout.cache.edits_reached
            reached[value.layer] = reached.get(value.layer) or bool(chosen.any())
        if is_pattern and (real := value.real()) is not None:
            chosen = chosen & real  # a weight on padding would reach the real tokens
        return chosen

    def replace(self, value: LayerTensor, new: Tensor, where: Tensor | None = None) -> Tensor:
        """Return the value's tensor with `new` in this region, and only within any mask `where`.

        `torch.where` keeps the graph whole, and gives the replaced units a gradient of zero.
        """
        old = value.tensor
        chosen = self._mask(
            value, torch.tensor(True, device=old.device) if where is None else where
        )
        replaced = torch.where(chosen, new.to(old.dtype).to(old.device), old)
        if replaced.stride() == old.stride() or replaced.shape != old.shape:
            return replaced  # a value that all rows shared may have become one for each
        return torch.empty_like(old).copy_(replaced)  # a later view() may depend on the layout
