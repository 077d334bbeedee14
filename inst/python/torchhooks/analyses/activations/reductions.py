"""Ways to accumulate rows: keep them all, reduce them, or join the steps of a generation."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hooks.call import Call
from ...utils.errors import check_choice
from ...utils.means import Mean, grown
from ...utils.memory import MemoryCounter
from ...utils.rows import Rows, corner, is_padding, join_rows, padding_value, widest_float
from ...values.axes import TOKEN_AXES, Names
from ...values.by_row import RowValue
from ...values.layout import Labels
from ...values.origin import Origin
from ...values.positions import Tokens
from ...values.results import Span

REDUCTIONS = ("sum", "mean", "var", "min", "max")


class Accumulator:
    """The base of what a recorder collects one layer's rows in."""

    rows = 0

    @property
    def nbytes(self) -> int:
        """Return the size of the memory that grows with the rows."""
        return 0

    def add(self, batch: Tensor, origin: Origin) -> None:
        self.rows += len(batch)

    def axes(self, of_rows: Names) -> Names:
        """Return the names of the result's axes, as far as they follow from those of the rows."""
        return ()

    def close(self) -> None:
        """Let go of any function of the user's, as no more rows will come."""

    def result(self) -> Any:
        raise NotImplementedError


_UNLABELLED = Labels()


class _Held(NamedTuple):
    """The rows of one pass."""

    step: int
    values: Tensor
    labels: Labels
    rows: Rows  # in their input
    places: Rows  # in their batch


class AllRows(Accumulator):
    """An accumulator that keeps every row, in the order of the user's batches and of their rows."""

    def __init__(self) -> None:
        self._held: list[_Held] = []

    @property
    def nbytes(self) -> int:
        return sum(held.values.nbytes for held in self._held)

    def add(self, batch: Tensor, origin: Origin) -> None:
        super().add(batch, origin)
        values = batch.to("cpu", copy=True, memory_format=torch.contiguous_format)
        step, layout, numbered = origin.key.step, origin.layout, range(len(values))
        if layout is None or len(layout.rows) != len(values):
            self._held.append(_Held(step, values, _UNLABELLED, numbered, numbered))
        else:
            self._held.append(_Held(step, values, layout.labels, layout.rows, layout.places))
        MemoryCounter.add(values)

    def axes(self, of_rows: Names) -> Names:
        return of_rows

    def forget(self, step: int) -> None:
        """Drop the rows of the latest batch, if its number is `step`."""
        while self._held and self._held[-1].step == step:
            self.rows -= len(self._held.pop().values)

    def _places(self) -> list[Rows]:
        """Return where each pass's rows go in the result.

        They need sorting, as one backward pass through several batches reports the last first.
        """
        sizes = torch.tensor([len(held.values) for held in self._held])
        steps = torch.tensor([held.step for held in self._held]).repeat_interleave(sizes)
        places = torch.tensor(
            [place for held in self._held for place in held.places], dtype=torch.int64
        )
        order = (steps * (self.rows + int(places.max()) + 1) + places).argsort(stable=True)
        return [part.tolist() for part in order.argsort().split(sizes.tolist())]

    def spans(self) -> list[Span]:
        """Return which rows of which input the result holds, or nothing if none has labels."""
        if not any(held.labels.names or held.labels.texts for held in self._held):
            return []
        sources: list[Any] = [None] * self.rows
        for held, places in zip(self._held, self._places(), strict=True):
            for place, row in zip(places, held.rows, strict=True):
                sources[place] = held.labels, row
        runs = itertools.groupby(sources, lambda source: source[0])
        return [(labels, [row for _, row in run]) for labels, run in runs]

    def result(self) -> Tensor:
        return join_rows([held.values for held in self._held], self._places())


class Folded(Accumulator):
    """An accumulator that applies `fn(accumulated, batch)` to each batch, starting from None."""

    def __init__(self, fn: Callable[[Any, Tensor], Any]) -> None:
        self._fn: Any = fn
        self._value: Any = None

    def add(self, batch: Tensor, origin: Origin) -> None:
        self._value = self._fn(self._value, batch.clone())
        super().add(batch, origin)

    def close(self) -> None:
        self._fn = None

    def result(self) -> Any:
        return self._value.clone() if isinstance(self._value, Tensor) else self._value


class Reduced(Accumulator):
    """An accumulator of one of `REDUCTIONS`, which works in float64 and skips padding.

    Variances are merged batch by batch (Chan, Golub and LeVeque).
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._mean = Mean()
        self._other = torch.zeros(())  # the extremes, or the sums of squared deviations

    def axes(self, of_rows: Names) -> Names:
        return of_rows[1:]

    def add(self, batch: Tensor, origin: Origin) -> None:
        batch = batch if widest_float(batch.device) == torch.float64 else batch.cpu()
        real = ~is_padding(batch)
        neutral = {"min": torch.inf, "max": -torch.inf}.get(self._kind, 0)
        batch = batch.double().where(real, neutral)
        before = copy.copy(self._mean)
        shape = self._mean.add(batch, [0], real).counts.shape
        other = grown(self._other, shape, neutral) if self.rows else batch.new_full(shape, neutral)
        running = other[corner((1, *batch.shape[1:]))]
        if self._kind == "var":
            batch_mean = Mean().add(batch, [0], real)
            running += (batch - batch_mean.value).where(real, 0).square_().sum(0)
            if self.rows:
                old_mean, count = (
                    grown(t, shape)[corner(running.shape)] for t in (before.value, before.counts)
                )
                total = (count + batch_mean.counts).clamp(min=1)
                running += (
                    (batch_mean.value - old_mean).square() * count * batch_mean.counts / total
                )
        elif self._kind == "min":
            running.copy_(running.minimum(batch.amin(0)))
        elif self._kind == "max":
            running.copy_(running.maximum(batch.amax(0)))
        self._other = other
        super().add(batch, origin)

    def result(self) -> Tensor:
        mean, count = self._mean, self._mean.counts
        by_kind: Any = {"sum": mean.sums, "mean": mean.value, "var": self._other / (count - 1)}
        value = by_kind.get(self._kind, self._other)
        fewest = 2 if self._kind == "var" else 1
        return value.cpu().where(count.cpu() >= fewest, padding_value(value.dtype))[0]


def accumulator_for(reduction: str | Callable[[Any, Tensor], Any] | None) -> Accumulator:
    if reduction is None:
        return AllRows()
    if callable(reduction):
        return Folded(reduction)
    return Reduced(check_choice(reduction, "reduction", REDUCTIONS))


class Steps:
    """The values that one call of a layer gave at each step of a generation.

    A value whose tokens are not the generated ones is kept from the first step alone.
    """

    def __init__(self, call: Call, first: RowValue) -> None:
        self.call, self._first = call, first
        self._axis = (first.token_axes or [0])[0]
        self._rows = [[first.of_rows([row])[0].clone()] for row in range(len(first.tensor))]
        layout, details = first.origin.layout, first.details[self._axis]
        sequences = layout.sequences.items() if layout else ()
        generated = next((name for name, sequence in reversed(sequences) if sequence.ids), None)
        self._grows = bool(self._axis) and details.sequence in (generated, None)
        keys = first.details[-1]
        self._is_self_attention = keys.name == "key" and keys.sequence == details.sequence

    def add(self, value: RowValue) -> None:
        for row, steps in enumerate(self._rows if self._grows else ()):
            steps.append(value.of_rows([row])[0].narrow(self._axis - 1, -1, 1).clone())

    def _row(self, steps: list[Tensor]) -> Tensor:
        if not self._grows:
            return steps[0]
        axis = self._axis - 1
        if self._is_self_attention:  # later keys, and those that a window dropped, have no weight
            ends = range(steps[0].shape[-1], steps[0].shape[-1] + len(steps))
            pairs = zip(steps, ends, strict=True)
            steps = [F.pad(step, (end - step.shape[-1], ends[-1] - end)) for step, end in pairs]
        return join_rows([step.movedim(axis, 0) for step in steps]).movedim(0, axis)

    def joined(self, counts: list[int]) -> RowValue:
        """Join each row's prompt with as many steps as `counts` says that it has new tokens."""
        rows = [
            self._row(steps[: count + 1]) for steps, count in zip(self._rows, counts, strict=True)
        ]
        first = self._first
        origin = first.origin._replace(layout=None, inner=None)
        # A token axis that grew holds the generated text. Any other has tokens of its own.
        details = [
            detail._replace(sequence=None, own=detail.name in TOKEN_AXES and not self._grows)
            for detail in first.details
        ]
        value = RowValue(origin, join_rows([row[None] for row in rows]), tuple(details))
        for axis in first.token_axes:
            width = value.tensor.shape[axis]
            real = torch.arange(width) < torch.tensor([[row.shape[axis - 1]] for row in rows])
            value.tokens[axis] = Tokens(real.to(value.tensor.device), width)
        return value
