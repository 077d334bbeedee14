"""Ways to accumulate rows: keep them all, or reduce them in constant memory."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.errors import check_choice
from ...utils.means import Mean, grown
from ...utils.memory import MemoryCounter
from ...utils.rows import Rows, corner, is_padding, join_rows, padding_value, widest_float
from ...values.axes import Names
from ...values.layout import Labels
from ...values.origin import Origin
from ...values.results import Span

REDUCTIONS = ("sum", "mean", "var", "min", "max")


class Accumulator:
    def __init__(self) -> None:
        self.rows = 0

    @property
    def nbytes(self) -> int:
        """The memory that grows with the rows."""
        return 0

    def add(self, batch: Tensor, origin: Origin) -> None:
        self.rows += len(batch)

    def axes(self, of_rows: Names) -> Names:
        """Of the result, as far as they are known."""
        return ()

    def close(self) -> None:
        """No more rows will come, so let go of the user's function."""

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
    """In the order of the user's batches, and of the rows in each."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[_Held] = []

    @property
    def nbytes(self) -> int:
        return sum(held.values.nbytes for held in self._held)

    def add(self, batch: Tensor, origin: Origin) -> None:
        super().add(batch, origin)
        own = batch.to("cpu", copy=True, memory_format=torch.contiguous_format)
        layout, numbered = origin.layout, range(len(own))
        if layout is None or len(layout.rows) != len(own):
            self._held.append(_Held(origin.key.step, own, _UNLABELLED, numbered, numbered))
        else:
            self._held.append(
                _Held(origin.key.step, own, layout.labels, layout.rows, layout.places)
            )
        MemoryCounter.add(own)

    def axes(self, of_rows: Names) -> Names:
        return of_rows

    def forget(self, step: int) -> None:
        while self._held and self._held[-1].step == step:
            self.rows -= len(self._held.pop().values)

    def _places(self) -> list[Rows]:
        """Of each pass's rows. One backward pass through several batches reports the last first."""
        sizes = torch.tensor([len(held.values) for held in self._held])
        steps = torch.tensor([held.step for held in self._held]).repeat_interleave(sizes)
        places = torch.tensor(
            [place for held in self._held for place in held.places], dtype=torch.int64
        )
        order = (steps * (self.rows + int(places.max()) + 1) + places).argsort(stable=True)
        return [part.tolist() for part in order.argsort().split(sizes.tolist())]

    def spans(self) -> list[Span]:
        """Which rows of which input the result's are."""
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
    """`fn(accumulated, batch)`, starting from None."""

    def __init__(self, fn: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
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
    """In float64, skipping padding. Variances merge batch by batch (Chan, Golub and LeVeque)."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind
        self._mean = Mean()
        self._other = torch.zeros(())  # the extremes, or the sums of squared deviations

    def axes(self, of_rows: Names) -> Names:
        return of_rows[1:]

    def add(self, batch: Tensor, origin: Origin) -> None:
        batch = batch if widest_float(batch.device) == torch.float64 else batch.cpu()
        real, blank = ~is_padding(batch), {"min": torch.inf, "max": -torch.inf}.get(self._kind, 0)
        batch, before = batch.double().where(real, blank), copy.copy(self._mean)
        shape = self._mean.add(batch, [0], real).counts.shape
        other = grown(self._other, shape, blank) if self.rows else batch.new_full(shape, blank)
        held = other[corner((1, *batch.shape[1:]))]
        if self._kind == "var":
            own = Mean().add(batch, [0], real)
            held += (batch - own.value).where(real, 0).square_().sum(0)
            if self.rows:
                old, count = (
                    grown(t, shape)[corner(held.shape)] for t in (before.value, before.counts)
                )
                held += (
                    (own.value - old).square()
                    * count
                    * own.counts
                    / (count + own.counts).clamp(min=1)
                )
        elif self._kind in ("min", "max"):
            held.copy_(
                held.minimum(batch.amin(0)) if self._kind == "min" else held.maximum(batch.amax(0))
            )
        self._other = other
        super().add(batch, origin)

    def result(self) -> Tensor:
        mean, count = self._mean, self._mean.counts
        found: Any = {"sum": mean.sums, "mean": mean.value, "var": self._other / (count - 1)}
        value = found.get(self._kind, self._other)
        return value.cpu().where(count.cpu() > (self._kind == "var"), padding_value(value.dtype))[0]


def accumulator_for(reduction: Any) -> Accumulator:
    if reduction is None:
        return AllRows()
    if callable(reduction):
        return Folded(reduction)
    return Reduced(check_choice(reduction, "reduction", REDUCTIONS))
