"""Ways to accumulate rows: keep them all, or reduce them in constant memory."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import check_choice
from ..core.memory import Ledger
from ..core.padding import corner, is_padding, padding_value, widest_float
from ..core.rows import Rows, join_rows
from ..values.declared import Names
from ..values.layout import Labels
from ..values.origin import Origin
from ..values.result import Span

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
        Ledger.add(own)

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
        self._blank = {"min": torch.inf, "max": -torch.inf}.get(kind, 0.0)
        self._state: Tensor | None = None  # counts, running values, sums of squared deviations

    def axes(self, of_rows: Names) -> Names:
        return of_rows[1:]

    def _state_for(self, batch: Tensor) -> Tensor:
        old, shape = self._state, batch.shape[1:]
        widest = shape if old is None else tuple(map(max, shape, old.shape[1:]))
        if old is None or widest != old.shape[1:]:
            self._state = batch.new_zeros((3, *widest))
            self._state[1] = self._blank
            if old is not None:
                self._state[corner(old.shape)] = old
            old = self._state
        return old[corner((3, *shape))]

    def add(self, batch: Tensor, origin: Origin) -> None:
        super().add(batch, origin)
        batch = batch if widest_float(batch.device) == torch.float64 else batch.cpu()
        absent = is_padding(batch)
        batch = batch.double().masked_fill(absent, self._blank)
        count, value, squares = self._state_for(batch)
        added = (~absent).sum(0)
        if self._kind == "var":
            mean = batch.sum(0) / added.clamp(min=1)
            shift, share = mean - value, added / (count + added).clamp(min=1)
            squares += (batch - mean).masked_fill_(absent, 0).square_().sum(0)
            squares += shift.square() * count * share
            value += shift * share
        elif self._kind in ("sum", "mean"):
            value += batch.sum(0)
        elif self._kind == "min":
            value.copy_(torch.minimum(value, batch.amin(0)))
        else:
            value.copy_(torch.maximum(value, batch.amax(0)))
        count += added

    def result(self) -> Tensor:
        assert self._state is not None
        count, value, squares = self._state.cpu()
        if self._kind == "var":
            return torch.where(count > 1, squares / (count - 1), padding_value(value.dtype))
        value = value / count if self._kind == "mean" else value
        return torch.where(count > 0, value, padding_value(value.dtype))


def accumulator_for(reduction: Any) -> Accumulator:
    if reduction is None:
        return AllRows()
    if callable(reduction):
        return Folded(reduction)
    return Reduced(check_choice(reduction, "reduction", REDUCTIONS))
