"""The term of `target_unit`, which reads a layer inside the model rather than its output."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..hooks import silence
from ..hooks.call import Call
from ..hooks.watcher import Watcher
from ..inputs.batch import Batch
from ..inspection.infer_axes import infer_axes
from ..modules.call_stack import Pass
from ..modules.models import as_module
from ..utils.errors import ArgumentError, ShapeError, check_count, listing, position
from ..utils.tensors import as_vector, widened
from ..utils.types import Model, Nested
from ..values.address import names_of
from ..values.by_row import RowValue
from ..values.positions import Positions, as_mask
from ..values.selection import Selection, select_layers
from .targets import Unit
from .terms import Term


class _Reader(Watcher):
    """A watcher that turns a layer's values in one pass into scores."""

    def __init__(self, layers: Selection, batch: Batch, read: Callable[[RowValue], Tensor]) -> None:
        super().__init__()
        self.scores: dict[Call, Tensor] = {}
        self._layout, self._read = batch.layout, read
        self._attach(layers)

    @property
    def _joins_graph(self) -> bool:
        return True

    def _hears(self, run: Pass) -> bool:
        return run.layout is self._layout

    def _value(self, call: Call, value: Nested) -> None:
        self.scores[call] = self._read(infer_axes(call.value(value)).by_row)


class UnitTerm(Term):
    """A unit's mean over its map or its real tokens, or its sum over some `positions`."""

    def __init__(
        self, model: Model, target: Unit, rows: int | None, positions: Positions | None
    ) -> None:
        super().__init__(model)
        self.layers = select_layers(as_module(model), target.layer)
        if len(self.layers) > 1:
            raise ArgumentError(f"A unit is in one layer, but that matches {listing(self.layers)}.")
        self._name, self._positions = target.layer, positions
        self._units = [check_count(unit, "unit", 0) for unit in as_vector(target.unit).tolist()]
        if len(self._units) not in (1, rows):
            raise ArgumentError(f"`target` has {len(self._units)} units for {rows} rows.")
        self._over_tokens = False

    def _unit(self, row: int) -> int:
        return self._units[row % len(self._units)]

    def _axis(self, value: RowValue) -> int:
        named = [value.axes.index(n) for n in ("channel", "head", "feature") if n in value.axes]
        unnamed = [place for place, name in enumerate(value.axes) if name is None]
        if not named and len(unnamed) != 1:
            raise ShapeError(
                f"No axis of layer '{value.layer}' is known to hold its units. Take another layer.",
                value.layer,
            )
        return (named or unnamed)[0]

    def _of_value(self, value: RowValue, batch: Batch) -> Tensor:
        axis, units = self._axis(value), [self._unit(row) for row in batch.rows]
        if max(units) >= (count := value.tensor.shape[axis]):
            raise ShapeError(
                f"Layer '{value.layer}' has {count} units, so there is no unit "
                f"{position(max(units))}.",
                value.layer,
            )
        index = torch.tensor(units, device=value.tensor.device)
        rows = torch.arange(len(index), device=index.device)
        own = value.tensor.movedim(axis, 1)[rows, index].unsqueeze(axis)
        real, places = value.real(), own.new_ones(len(own))
        weights = torch.ones_like(own, dtype=torch.bool) & (True if real is None else real)
        self._over_tokens = bool(value.token_axes) and self._positions is None
        if self._positions is not None:
            if not value.token_axes:
                raise ArgumentError(f"Layer '{value.layer}' has no tokens for `positions`.")
            tokens = value.token_axes[0]
            where = f"at '{value.layer}'"
            columns = self._positions.columns(value.tokens_on(tokens), batch.layout, where)
            chosen = as_mask(columns, own.shape[tokens])
            weights, places = weights & value.along(tokens, chosen), chosen.sum(1).to(own.device)
        sums = widened(own).where(weights, 0).flatten(1).sum(1)
        return sums * places / weights.flatten(1).sum(1).clamp(min=1)

    def _read(self, batch: Batch, run: Callable[[], Nested]) -> Tensor | None:
        with _Reader(
            dict(self.layers), batch, lambda value: self._of_value(value, batch)
        ) as reader:
            if run() is None:  # the pass was stopped, and is not scored
                return None
        if len(reader.scores) > 1:
            calls = names_of([call.key for call in reader.scores], self.layers).values()
            raise ArgumentError(f"A unit must be of one call; it could be {listing(calls)}.")
        if not reader.scores:
            silence.report_silent(silence.unheard(self.layers, (), {}, silence.NOT_CALLED), True)
        return next(iter(reader.scores.values()))

    def continued(self, batch: Batch) -> Batch:
        return replace(batch, reader=self._read)

    def per_row(self, output: Tensor, batch: Batch) -> Tensor:
        return output

    def of_copies(self, output: Tensor, batch: Batch, times: int) -> Tensor:
        return output.view(times, -1)

    def label_of(self, row: int) -> str:
        name = f"unit {position(self._unit(row))} of {self._name}"
        return f"{name} (mean over tokens)" if self._over_tokens else name
