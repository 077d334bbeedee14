"""A variable's values by case, read a few columns at a time so that none is copied whole."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ....representations.representation import slices
from ....utils.errors import ArgumentError, InputError
from ....utils.interrupts import checkpoint
from ....utils.tensors import borrow
from ..variables import Array, is_missing

CELLS_AT_ONCE = 4_000_000


class ByCase:
    """The values of `argument`, where case `cases[i]` has the value at `picks[i]`.

    Of the `count` cases, one may have several values, which are its trials, or none.
    """

    def __init__(self, values: Array, cases: Array, picks: Array, count: int, argument: str):
        self.values, self.cases, self.picks = values, cases, picks
        self.count, self.argument = count, argument
        self.has_trials = not np.array_equal(cases, np.arange(count))

    def of(self, kept: Array) -> "ByCase":
        """Return the same for only the cases that the mask `kept` marks."""
        used = kept[self.cases]
        cases = (kept.cumsum() - 1)[self.cases[used]]
        return ByCase(self.values, cases, self.picks[used], int(kept.sum()), self.argument)

    def labels(self) -> Array:
        """Return each case's value, on which its trials must agree."""
        values = self.values[self.picks]
        if not self.has_trials:
            return values
        labels = np.full((self.count, *values.shape[1:]), None)
        labels[self.cases] = values
        agreed = labels[self.cases]
        if not ((agreed == values) | (is_missing(agreed) & is_missing(values))).all():
            raise InputError(
                f"`{self.argument}` differs between the trials of one row of `x`. They are "
                "averaged into one, so give one value for each row."
            )
        return labels

    @cached_property
    def _matrix(self) -> Tensor:
        values = self.values
        if values.dtype == object:  # as it was made to hold None for missing values
            values = np.asarray(np.where(is_missing(values), np.nan, values).tolist())
        if values.ndim > 2 or values.dtype.kind not in "biuf" or not values.size:
            raise ArgumentError(f"`{self.argument}` must be numbers, or a matrix of numbers.")
        return borrow(values).reshape(len(values), -1)

    @property
    def width(self) -> int:
        return self._matrix.shape[1]

    def numbers(self, columns: Array | slice = slice(None)) -> Tensor:
        """Return some columns as [case, column] in doubles, with each case's trials averaged."""
        checkpoint()
        block = self._matrix[:, columns][self.picks].double()
        if not block.nansum().isfinite():
            raise InputError(f"`{self.argument}` has infinite values.")
        if not self.has_trials:
            return block
        cases, zeros = torch.from_numpy(self.cases), block.new_zeros(self.count, block.shape[1])
        counts = zeros.index_add(0, cases, block.isfinite().double())
        return zeros.index_add_(0, cases, block.nan_to_num_(0)).div_(counts)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        for columns in slices(self.width, max(1, CELLS_AT_ONCE // len(self.values))):
            yield columns, self.numbers(columns)

    def has_any(self) -> Array:
        """Return a mask of the cases that have a number in some column."""
        return np.any([block.isfinite().any(1).numpy() for _, block in self.blocks()], 0)

    def share_varying(self, groups: Array) -> Array:
        return np.concatenate([share_varying(block, groups) for _, block in self.blocks()])

    def trials(self) -> "ByCase":
        """Return the same values with each trial as a case of its own."""
        count = len(self.picks)
        return ByCase(self.values, np.arange(count), self.picks, count, self.argument)

    def of_trials(self, used: Array) -> "ByCase":
        return ByCase(self.values, self.cases[used], self.picks[used], self.count, self.argument)

    def has_all(self) -> Array:
        """Return a mask of the cases that have a number in every column that has any."""
        masks = (block.isfinite() | block.isnan().all(0) for _, block in self.blocks())
        return np.all([mask.all(1).numpy() for mask in masks], 0)


def share_varying(values: Tensor, groups: Array) -> Array:
    """Return for each column of [case, column] the share of groups within which it varies.

    Missing values, rounding and groups of one case do not count.
    """
    index = torch.from_numpy(groups)[:, None].expand_as(values)
    lowest = values.new_full((int(groups.max()) + 1, values.shape[1]), -torch.inf)
    ends = [
        lowest.scatter_reduce(0, index, (sign * values).nan_to_num(-torch.inf), "amax")
        for sign in (1, -1)
    ]
    varies = ends[0] + ends[1] > 1e-12 * values.nan_to_num(0).abs().amax(0)
    return varies.sum(0).numpy() / max((np.bincount(groups) > 1).sum(), 1)
