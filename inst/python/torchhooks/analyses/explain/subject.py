"""The subject of an attribution: cells of the input or of a layer, and the tensors behind them."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...modules.layers import ROOT
from ...utils.errors import InputError
from ...utils.nested import Path, get_at
from ...values.address import Address, Key, Site
from ...values.axes import Names
from ...values.layout import Layout
from ...values.origin import Origin
from ...values.value import LayerTensor

_WHOLE_AXES = ("channel", "feature")


@dataclass
class Part:
    """A tensor [row, ...] that can be varied `at` an argument's path or a layer's address.

    Its `baseline` is `start`, or else zero, wherever it is varied. With `columns`, its places on
    the second axis stand for those cells (-1 for none), and their features are summed.
    """

    at: Path | Address
    value: Tensor
    start: InitVar[Tensor | None]
    real: Tensor | None  # false at padding, which is never varied
    columns: Tensor | None = None
    baseline: Tensor = field(init=False)

    def __post_init__(self, start: Tensor | None) -> None:
        start = torch.zeros_like(self.value) if start is None else start
        if start.numel() != self.value.numel():
            raise InputError(f"Layer '{self.at}' gives values of another size for the baseline.")
        self.baseline = self.held(start.to(self.value).reshape(self.value.shape))

    def held(self, varied: Tensor, picks: Tensor | slice = slice(None)) -> Tensor:
        """Return `varied`, with padding and places that stand for no cell held at their values.

        `picks` says which row of the batch each row of `varied` belongs to.
        """
        if self.real is not None:
            varied = varied.where(self.real[picks], self.value[picks])
        if self.columns is not None:
            varied = varied.where(self._along(self.columns >= 0)[None], self.value[picks])
        return varied

    def _along(self, by_place: Tensor) -> Tensor:
        """Add trailing axes to a tensor [..., place], so that it broadcasts against the value."""
        return by_place.reshape(*by_place.shape, *[1] * (self.value.ndim - 2))

    def cells(self, by_element: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Sum a tensor that is shaped as the value into the subject's cells."""
        if self.columns is None:
            return by_element
        by_place = by_element.reshape(len(by_element), len(self.columns), -1).sum(2)
        # A column of -1 goes to a spare cell.
        cells = by_place.new_zeros(len(by_place), shape[0] + 1)
        return cells.index_add(1, self.columns % (shape[0] + 1), by_place)[:, :-1]

    def elements(self, cells: Tensor) -> Tensor:
        """Turn a mask of cells [n, ...] into one that broadcasts against the value."""
        if self.columns is None:
            return cells
        return self._along(cells[:, self.columns] & (self.columns >= 0))


@dataclass
class Subject:
    """One array of the result, with the parts that are varied to compute it."""

    name: str
    parts: list[Part]
    shape: tuple[int, ...]  # of one row
    axes: Names  # including the axis of rows
    kind: str  # "text", "table", "picture", "sound", "layer" or "array"
    has_result: Tensor | None = None  # false where the result is NaN

    def cells(self, by_part: list[Tensor]) -> Tensor:
        """Sum a tensor for each part into one array of cells."""
        first, *others = (p.cells(t, self.shape) for p, t in zip(self.parts, by_part, strict=True))
        return sum(others, first)

    def marked(self, cells: Tensor) -> Tensor:
        """Put NaN into the cells that have no result."""
        return cells if self.has_result is None else cells.where(self.has_result, torch.nan)


def channel_axis(axes: Names, shape: Sequence[int]) -> int | None:
    """Return the axis of [row, ...] that a window takes whole and a map sums over.

    A lone channel has no name, as a dry run cannot follow an axis of size one.
    """
    named = (place for place, name in enumerate(axes) if name in _WHOLE_AXES)
    lone = (place for place, name in enumerate(axes) if name is None and shape[place] == 1)
    usual = 1 if len(axes) > 3 and axes[1] is None else None
    return next(named, next(lone, usual))


def argument_axes(batch: Batch, path: Path) -> Names:
    """Name an argument's axes, judging by the layers that it reaches."""
    origin = Origin(Key(Site(ROOT), 0), batch.model, batch.layout, on_input=True)
    return infer_axes(LayerTensor(origin, path, batch.argument(path)), row_axis=0).axes


def real_places(layout: Layout, path: Path) -> Tensor | None:
    """Return a mask that is false at an argument's padding, or None if it has no padding.

    The mask broadcasts against the argument.
    """
    name = layout.sequence_of(path)
    if name is None or not layout.sequences[name].is_padded:
        return None
    real = layout.sequences[name].current
    return real.reshape(*real.shape, *[1] * (get_at(layout.inputs, path).ndim - 2))


def picture_in(batch: Batch, path: Path) -> Tensor:
    """Return an argument of rank 4 as [row, channel, height, width]."""
    pixels = batch.argument(path)
    return pixels.movedim(channel_axis(argument_axes(batch, path), pixels.shape) or 1, 1)
