"""Ways to accumulate rows: keep them all, or reduce them in constant memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.errors import check_choice
from ..core.memory import Ledger
from ..core.padding import corner, is_padding, join_rows, padding_value

REDUCTIONS = ("sum", "mean", "var", "min", "max")


class Accumulator:
    def __init__(self) -> None:
        self.rows = 0

    @property
    def nbytes(self) -> int:
        """The memory that grows with the rows."""
        return 0

    def add(self, batch: Tensor, serial: int) -> None:
        """Take the rows of the forward pass numbered `serial`."""
        self.rows += len(batch)

    def close(self) -> None:
        """No more rows will come, so let go of the user's function."""

    def result(self) -> Any:
        raise NotImplementedError


class AllRows(Accumulator):
    def __init__(self) -> None:
        super().__init__()
        self._batches: list[tuple[int, Tensor]] = []

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for _, batch in self._batches)

    def add(self, batch: Tensor, serial: int) -> None:
        super().add(batch, serial)
        own = batch.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._batches.append((serial, own))
        Ledger.add(own)

    def keep_first(self, rows: int) -> None:
        while self.rows > rows:
            self.rows -= len(self._batches.pop()[1])

    def result(self) -> Tensor:
        # One backward pass through several forward passes reports the last of them first.
        return join_rows([batch for _, batch in sorted(self._batches, key=lambda pair: pair[0])])


class Folded(Accumulator):
    """`fn(accumulated, batch)`, starting from None."""

    def __init__(self, fn: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self._fn: Any = fn
        self._value: Any = None

    def add(self, batch: Tensor, serial: int) -> None:
        self._value = self._fn(self._value, batch.clone())
        super().add(batch, serial)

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

    def add(self, batch: Tensor, serial: int) -> None:
        super().add(batch, serial)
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
