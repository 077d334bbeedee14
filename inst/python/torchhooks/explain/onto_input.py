"""Laying a layer's values over the signal, picture or volume that they were made from."""

import math
from collections.abc import Iterator

from torch import Tensor

from ..core.errors import ShapeError, shape_text
from ..core.nested import Path
from ..core.tensors import widened
from ..inputs.batch import Batch
from ..summary.flowchart import flowchart_of
from ..values.declared import Names
from ..values.form import Axis
from ..values.value import Value
from .subject import argument_axes, channel_axis

_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens
_MOST_AXES = 3

Size = tuple[int, ...]


def _grids(batch: Batch, size: Size) -> Iterator[Size]:
    """Those that the model's convolutions make, their merged forms, and those of square patches."""
    chart = flowchart_of(batch.model, batch.copy(0, 1 if batch.layout.can_be_cut else None))
    made = [op.shape[2:] for op in chart.operations if op.name == f"conv{len(size)}d" and op.shape]
    for merged in (1, 2, 4, 8, 16):
        yield from (tuple(math.ceil(n / merged) for n in own) for own in made)
    for side in range(1, min(size) + 1):
        yield tuple(n // side for n in size)


def _channels_second(tensor: Tensor, axes: Names) -> tuple[Tensor, Names]:
    """With the names of the axes that follow."""
    channel = channel_axis(axes, tensor.shape) or (2 if axes[1:] == ("token", None) else 1)
    others = tuple(name for place, name in enumerate(axes) if place not in (0, channel))
    return tensor.movedim(channel, 1), others


class OntoInput:
    """For the argument at `path`. `grids` keeps what is found for later batches."""

    def __init__(self, batch: Batch, path: Path, grids: dict[Size, list[Size]]) -> None:
        self._batch, self._given, self._grids = batch, batch.argument(path), grids
        self._axes = argument_axes(batch, path)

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
            found = self._from_tokens(tensor, axes, by_row.details[(by_row.token_axes or [1])[0]])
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

    def _from_tokens(self, tensor: Tensor, axes: Names, tokens: Axis) -> Tensor | None:
        if self._given.ndim < 3 or (self._given.ndim == 3 and "height" not in self._axes):
            tensor = _channels_second(tensor, axes)[0]
            return tensor[:, :, max(tokens.before, 0) : tensor.shape[2] - tokens.after]
        tensor = tensor if axes[1] == "channel" or axes[2] == "token" else tensor.mT
        size, end = self.given(max(self._given.ndim - 2, 2))[0].shape[2:], tensor.shape[2]
        if size not in self._grids:
            self._grids[size] = list(_grids(self._batch, size))
        end -= tokens.after
        befores = [tokens.before] if tokens.before > 0 else range(_MOST_PREFIX_TOKENS + 1)
        for grid in self._grids[size]:
            if (before := end - math.prod(grid)) in befores:
                return tensor[:, :, before:end].unflatten(2, grid)
        return None
