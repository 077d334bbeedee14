"""The cells of a sweep: the parts of a value along some of its axes."""

import itertools

import torch
from torch import Tensor

from ...utils.errors import ShapeError
from ...values.by_row import RowValue
from ...values.positions import Positions, as_mask

Cell = tuple[int, ...]


def _axis(value: RowValue, name: str, argument: str = "by") -> int:
    named = [axis for axis, axis_name in enumerate(value.axes) if axis_name == name]
    places = value.token_axes if name == "token" else named
    if not places:
        axes = ", ".join(axis_name or "?" for axis_name in value.axes)
        hint = " For heads, sweep the addresses ':heads'." if name == "head" else ""
        raise ShapeError(
            f"Layer '{value.layer}' has the axes [{axes}], and `{argument}` asks for "
            f"'{name}'.{hint}",
            value.layer,
        )
    return places[0]


def _numbers(value: RowValue, axis: int) -> Tensor:
    """Return each place's number on the axis, shaped to broadcast, with -1 for padding."""
    tokens = value.tokens_on(axis)
    numbers = torch.full(tokens.real.shape, -1)
    for row, columns in enumerate(tokens.given_columns()):
        numbers[row, columns] = torch.arange(len(columns))
    return value.along(axis, numbers)


class Cells:
    """The cells of one value: each combination of places along the axes named in `by`.

    With `at`, they hold only those tokens.
    """

    def __init__(self, value: RowValue, by: list[str], at: Positions | None = None) -> None:
        self._axes = [_axis(value, name) for name in by]
        self._numbers = [_numbers(value, axis) for axis in self._axes]
        self._sizes = [int(numbers.max()) + 1 for numbers in self._numbers]
        real, ones = value.real(), [1] * (value.tensor.ndim - 1)
        everywhere = torch.ones(
            len(value.tensor), *ones, dtype=torch.bool, device=value.tensor.device
        )
        self._real = everywhere if real is None else real
        if at is not None:
            axis = _axis(value, "token", "at")
            columns = at.columns(value.tokens_on(axis), value.origin.layout, f"at '{value.layer}'")
            self._real = self._real & value.along(axis, as_mask(columns, value.tensor.shape[axis]))
        self.all: list[Cell] = list(itertools.product(*map(range, self._sizes)))

    def mask(self, cell: Cell) -> Tensor:
        mask = self._real
        for numbers, number in zip(self._numbers, cell, strict=True):
            mask = mask & (numbers == number)
        return mask

    def sums(self, values: Tensor) -> Tensor:
        """Return the sums [cell, row] of `values`, which are [row, ...]."""
        others = [axis for axis in range(1, values.ndim) if axis not in self._axes]
        values = values.where(self._real, 0)
        values = values.sum(others, keepdim=True) if others else values
        index = torch.zeros_like(values, dtype=torch.int64)
        in_cell = torch.ones_like(values, dtype=torch.bool)
        for numbers, size in zip(self._numbers, self._sizes, strict=True):
            index = index * size + numbers
            in_cell = in_cell & (numbers >= 0)
        places = index[in_cell].cpu(), in_cell.cpu().nonzero()[:, 0]
        totals = torch.zeros(len(self.all), len(values), dtype=torch.float64)
        return totals.index_put_(places, values[in_cell].cpu().double(), accumulate=True)
