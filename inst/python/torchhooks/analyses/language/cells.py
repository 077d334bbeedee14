"""The cells of a sweep: the parts of a value along some of its axes."""

import itertools

import torch
from torch import Tensor

from ...utils.errors import ShapeError
from ...values.by_row import RowValue

Cell = tuple[int, ...]


def _axis(value: RowValue, name: str) -> int:
    named = [axis for axis, axis_name in enumerate(value.axes) if axis_name == name]
    places = value.token_axes if name == "token" else named
    if not places:
        axes = ", ".join(axis_name or "?" for axis_name in value.axes)
        hint = " For heads, sweep the addresses ':heads'." if name == "head" else ""
        raise ShapeError(
            f"Layer '{value.layer}' has the axes [{axes}], and `by` asks for '{name}'.{hint}",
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
    """The cells of one value: each combination of places along the axes named in `by`."""

    def __init__(self, value: RowValue, by: list[str]) -> None:
        self._axes = [_axis(value, name) for name in by]
        self._numbers = [_numbers(value, axis) for axis in self._axes]
        self._sizes = [int(numbers.max()) + 1 for numbers in self._numbers]
        real, ones = value.real(), [1] * (value.tensor.ndim - 1)
        everywhere = torch.ones(
            len(value.tensor), *ones, dtype=torch.bool, device=value.tensor.device
        )
        self._real = everywhere if real is None else real
        self.all: list[Cell] = list(itertools.product(*map(range, self._sizes)))

    def mask(self, cell: Cell) -> Tensor:
        mask = self._real
        for numbers, number in zip(self._numbers, cell, strict=True):
            mask = mask & (numbers == number)
        return mask

    def sums(self, values: Tensor) -> list[float]:
        """Return the sum of `values`, which are [row, ...], within each cell and over all rows."""
        others = [axis for axis in range(1, values.ndim) if axis not in self._axes]
        values = values.where(self._real, 0)
        values = values.sum(others, keepdim=True) if others else values
        index = torch.zeros_like(values, dtype=torch.int64)
        in_cell = torch.ones_like(values, dtype=torch.bool)
        for numbers, size in zip(self._numbers, self._sizes, strict=True):
            index = index * size + numbers
            in_cell = in_cell & (numbers >= 0)
        totals = torch.zeros(len(self.all), dtype=torch.float64)
        return totals.index_add_(0, index[in_cell].cpu(), values[in_cell].cpu().double()).tolist()
