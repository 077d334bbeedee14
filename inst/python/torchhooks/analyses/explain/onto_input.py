"""Laying a layer's values over the signal, picture or volume that they were made from."""

import math

from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.patch_grid import Grid, patch_grid
from ...utils.errors import ShapeError, shape_text
from ...utils.nested import Path
from ...utils.tensors import widened
from ...values.axes import Names
from ...values.by_row import RowValue
from ...values.value import Value
from .subject import argument_axes, channel_axis

_MOST_AXES = 3


def _channels_second(tensor: Tensor, axes: Names) -> tuple[Tensor, Names]:
    """With the names of the axes that follow."""
    channel = channel_axis(axes, tensor.shape) or (2 if axes[1:] == ("token", None) else 1)
    others = tuple(name for place, name in enumerate(axes) if place not in (0, channel))
    return tensor.movedim(channel, 1), others


class OntoInput:
    """For the argument at `path`."""

    def __init__(self, batch: Batch, path: Path) -> None:
        self._given, self._axes = batch.argument(path), argument_axes(batch, path)
        self.guessed: Grid | None = None

    def given(self, rank: int) -> tuple[Tensor, Names]:
        """The input as [row, channel, ...] with `rank` further axes, and their names."""
        if self._given.ndim == rank + 1:
            return self._given[:, None], self._axes[1:]
        return _channels_second(self._given, self._axes)

    def maps(self, like: Value, tensor: Tensor) -> Tensor:
        """[row, channel, ...] with its axes in the input's order, of one laid out as `like`."""
        by_row = like.by_row
        tensor, axes = widened(like.arrange(tensor, len(by_row.tensor))), by_row.axes
        tensor = tensor if (real := by_row.real()) is None else tensor.where(real, 0)
        if axes == ("row", "head", "token", "feature"):
            tensor, axes = tensor.movedim(1, 2).flatten(2), ("row", "token", "feature")
        found = None
        if len(axes) == 3:
            found = self._from_tokens(tensor, axes, by_row)
        elif 3 < len(axes) <= _MOST_AXES + 2:
            found = self._from_maps(tensor, axes)
        if found is None or "query" in axes or found.ndim - self._given.ndim not in (0, 1):
            raise ShapeError(
                f"Layer '{like.layer}' gave shape {shape_text(like.tensor.shape)}, which is "
                "neither feature maps nor patch tokens. "
                + ("Use attention_maps()." if "query" in axes else "Choose an earlier layer."),
                like.layer,
            )
        return found

    def _from_maps(self, tensor: Tensor, axes: Names) -> Tensor:
        tensor, own = _channels_second(tensor, axes)
        wanted = self.given(len(own))[1]
        if len(set(own)) == len(own) == len(wanted) and set(own) == set(wanted):
            return tensor.permute(0, 1, *(2 + own.index(name) for name in wanted))
        return tensor

    def _from_tokens(self, tensor: Tensor, axes: Names, value: RowValue) -> Tensor | None:
        place = (value.token_axes or [2 if axes[1] == "channel" else 1])[0]
        tokens = value.details[place]
        if self._given.ndim < 3 or (self._given.ndim == 3 and "height" not in self._axes):
            tensor = _channels_second(tensor, axes)[0]
            return tensor[:, :, max(tokens.before, 0) : tensor.shape[2] - tokens.after]
        tensor = tensor if axes[1] == "channel" or axes[2] == "token" else tensor.mT
        grid = patch_grid(value, place, self.given(max(self._given.ndim - 2, 2))[0].shape[2:])
        if grid is None:
            return None
        self.guessed = grid if grid.is_guessed else None
        return tensor.narrow(2, grid.before, math.prod(grid.sides)).unflatten(2, grid.sides)
