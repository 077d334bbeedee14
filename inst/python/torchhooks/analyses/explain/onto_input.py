"""The layout of a layer's values over the signal, picture or volume that they were made from."""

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
    """Move the channels to the second axis, and return the names of the axes after it too."""
    channel = channel_axis(axes, tensor.shape) or (2 if axes[1:] == ("token", None) else 1)
    others = tuple(name for place, name in enumerate(axes) if place not in (0, channel))
    return tensor.movedim(channel, 1), others


class OntoInput:
    """An arranger of layers' values as maps over the argument at `path`.

    `guessed` is the grid of patches, if that had to be guessed.
    """

    def __init__(self, batch: Batch, path: Path) -> None:
        self._input = batch.argument(path)
        self._axes = argument_axes(batch, path)
        self.guessed: Grid | None = None

    def arranged_input(self, rank: int) -> tuple[Tensor, Names]:
        """Return the input as [row, channel, ...] with `rank` further axes, and their names."""
        if self._input.ndim == rank + 1:
            return self._input[:, None], self._axes[1:]
        return _channels_second(self._input, self._axes)

    def maps(self, like: Value, tensor: Tensor) -> Tensor:
        """Turn a tensor laid out as `like` into [row, channel, ...], in the input's axis order."""
        by_row = like.by_row
        tensor = widened(like.arrange(tensor, len(by_row.tensor)))
        axes = by_row.axes
        if (real := by_row.real()) is not None:
            tensor = tensor.where(real, 0)
        if axes == ("row", "head", "token", "feature"):
            tensor, axes = tensor.movedim(1, 2).flatten(2), ("row", "token", "feature")
        maps = None
        if len(axes) == 3:
            maps = self._from_tokens(tensor, axes, by_row)
        elif 3 < len(axes) <= _MOST_AXES + 2:
            maps = self._from_maps(tensor, axes)
        if maps is None or "query" in axes or maps.ndim - self._input.ndim not in (0, 1):
            raise ShapeError(
                f"Layer '{like.layer}' gave shape {shape_text(like.tensor.shape)}, which is "
                "neither feature maps nor patch tokens. "
                + ("Use attention_maps()." if "query" in axes else "Choose an earlier layer."),
                like.layer,
            )
        return maps

    def _from_maps(self, tensor: Tensor, axes: Names) -> Tensor:
        tensor, names = _channels_second(tensor, axes)
        wanted = self.arranged_input(len(names))[1]
        if len(set(names)) == len(names) == len(wanted) and set(names) == set(wanted):
            return tensor.permute(0, 1, *(2 + names.index(name) for name in wanted))
        return tensor

    def _from_tokens(self, tensor: Tensor, axes: Names, value: RowValue) -> Tensor | None:
        """Lay tokens along a signal or on their grid of patches. Return None if there is none."""
        usual_place = 2 if axes[1] == "channel" else 1
        place = value.token_axes[0] if value.token_axes else usual_place
        tokens = value.details[place]
        if self._input.ndim < 3 or (self._input.ndim == 3 and "height" not in self._axes):
            tensor = _channels_second(tensor, axes)[0]
            return tensor[:, :, max(tokens.before, 0) : tensor.shape[2] - tokens.after]
        tensor = tensor if axes[1] == "channel" or axes[2] == "token" else tensor.mT
        pixels, _ = self.arranged_input(max(self._input.ndim - 2, 2))
        grid = patch_grid(value, place, pixels.shape[2:])
        if grid is None:
            return None
        self.guessed = grid if grid.is_guessed else None
        return tensor.narrow(2, grid.before, math.prod(grid.sides)).unflatten(2, grid.sides)
