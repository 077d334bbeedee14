"""Grad-CAM (Selvaraju et al., 2017), for convolutional maps and patch tokens."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..core.errors import (
    ArgumentError,
    InputError,
    ShapeError,
    check_count,
    listing,
    shape_text,
    warn,
)
from ..core.layers import ROOT
from ..core.models import as_module
from ..core.nested import tensors
from ..core.tensors import dense, widened
from ..hub.config import class_names
from ..inputs.batch import Batch, Source
from ..inputs.choose import source_for
from ..run.loop import Loop
from ..run.targets import Target
from ..values.selection import Selection, select_layers
from ..values.sinks import Table
from ..values.value import Value
from .layer import TargetGradients

_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens


def _patch_grid(patches: int, height: int, width: int) -> tuple[int, int] | None:
    """The grid of square patches that explains this many."""
    grids = ((height // side, width // side) for side in range(1, min(height, width) + 1))
    return next((grid for grid in grids if math.prod(grid) == patches), None)


def _as_maps(like: Value, tensor: Tensor, size: tuple[int, ...]) -> Tensor:
    """[row, channel, height, width], of a tensor that is laid out as `like`."""
    by_row = like.by_row
    tensor = widened(like.arrange(tensor, len(by_row.tensor)))
    if by_row.axes == ("row", "head", "token", "feature"):
        tensor = tensor.movedim(1, 2).flatten(2)
    elif tensor.ndim == 4 and "query" not in by_row.axes:
        return tensor.movedim(by_row.axes.index("channel") if "channel" in by_row.axes else 1, 1)
    if tensor.ndim == 3:
        tensor = tensor.mT if by_row.axes[2:] == ("token",) else tensor
        tokens = by_row.details[(by_row.token_axes or [1])[0]]
        end = tensor.shape[1] - tokens.after
        for before in [tokens.before] if tokens.before > 0 else range(_MOST_PREFIX_TOKENS + 1):
            if grid := _patch_grid(end - before, *size):
                return tensor[:, before:end].unflatten(1, grid).permute(0, 3, 1, 2)
    raise ShapeError(
        f"Layer '{like.layer}' gave shape {shape_text(like.tensor.shape)}, which is neither "
        "feature maps nor patch tokens. "
        + ("Use attention_maps()." if "query" in by_row.axes else "Choose an earlier layer."),
        like.layer,
    )


def _image_of(batch: Batch) -> Tensor:
    image = next((t for t in tensors((batch.args, batch.kwargs)) if t.ndim == 4), None)
    if image is None:
        raise InputError("Grad-CAM needs images: paths, or [row, channel, height, width].")
    return widened(dense(image)).to("cpu", copy=True)


def _viewable(image: Tensor, source: Source) -> Tensor:
    """From 0 to 1: with the normalisation undone where it is known, and stretched otherwise."""
    if source.pictures is not None:
        return source.pictures.viewable(image)
    low, high = image.amin((1, 2, 3), keepdim=True), image.amax((1, 2, 3), keepdim=True)
    return (image - low) / (high - low).clamp(min=1e-12)


def _heat(value: Tensor, gradient: Tensor, size: tuple[int, ...]) -> Tensor:
    coarse = (value * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    fine = F.interpolate(coarse, size, mode="bilinear", align_corners=False)[:, 0].cpu()
    peak = fine.amax((1, 2), keepdim=True)
    return fine / peak.masked_fill(peak == 0, 1)


class _Maps(TargetGradients):
    keeps_values = True

    def __init__(
        self, layer: Selection, target: Target, source: Source, max_bytes: float | None
    ) -> None:
        super().__init__(layer, target)
        self._source = source
        self.table: Table[str] = Table(source.size, max_bytes, "Explain fewer rows at a time.")
        self.responded = False

    def run(self, batch: Batch) -> None:
        image = _viewable(_image_of(batch), self._source)
        found, size = list(self.explain(batch)), tuple(image.shape[2:])
        if len(found) > 1:
            names = self.names()
            calls = listing(names[each.gradient.key] for each in found)
            raise ArgumentError(f"`layer` must name one call; it could be {calls}.")
        if not found:
            self.report_silent()
            raise ArgumentError("`layer` must be called, and bear on the target, in every batch.")
        gradient, value, _ = found[0]
        assert value is not None
        maps, slopes = (_as_maps(gradient, tensor, size) for tensor in (value, gradient.tensor))
        self.responded |= bool(slopes.any())
        heat = _heat(maps, slopes, size)
        self.table.write(batch.rows, {"maps": heat, "image": image}, keep=True)


def grad_cam(
    model: Any,
    x: Any,
    layer: str,
    target: Any = None,
    batch_size: int = 32,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Tensor:
    """Where each image supports its target: [row, height, width], scaled to at most 1.

    The tensor has more attributes: `image` (what the model saw, from 0 to 1), `row_names`, and
    for class targets `target` and `label`.
    """
    if not isinstance(layer, str):
        raise ArgumentError("`layer` must be the path of one layer.")
    selected = select_layers(as_module(model), layer)
    source = source_for(model, x, row_names)
    job = _Maps(selected, Target(target, model, source.size), source, max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job)
    job.report_silent()
    if not job.responded:
        warn(
            "blank_map",
            f"The target does not depend on any position of layer '{layer}', so the map is blank. "
            "In a vision transformer, choose a layer before the last attention.",
        )
    labels, found = class_names(model), job.table.result()
    chosen = [job.target.chosen[row] for row in sorted(job.target.chosen)]
    result: Any = found["maps"]
    result.image, result.row_names = found["image"], source.names
    result.axis_names = {ROOT: ("row", "height", "width")}
    result.target = chosen or None
    result.label = [labels[i] for i in chosen] if labels and chosen else None
    return result
