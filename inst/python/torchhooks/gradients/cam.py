"""Grad-CAM (Selvaraju et al., 2017), for convolutional maps and patch tokens."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import (
    ArgumentError,
    InputError,
    ShapeError,
    check_count,
    listing,
    shape_text,
    warn,
)
from ..core.guard import looking
from ..core.images import channel_axis
from ..core.layers import select_layers
from ..core.models import as_module
from ..core.nested import tensors
from ..core.padding import join_rows
from ..core.tensors import dense, widened
from ..hub.load import class_names
from ..run.batch import Batch, Source
from ..run.images import ImageSource
from ..run.inputs import source_for
from .layer import explain
from .targets import Target

_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens


def _patch_grid(model: nn.Module, tokens: int, height: int, width: int) -> tuple[int, int] | None:
    """The grid of square patches that explains this many tokens."""
    declared = getattr(model, "num_prefix_tokens", None)
    for prefix in [declared] if isinstance(declared, int) else range(_MOST_PREFIX_TOKENS + 1):
        for side in range(1, min(height, width) + 1):
            if (height // side) * (width // side) == tokens - prefix:
                return height // side, width // side
    return None


def _as_maps(model: nn.Module, layer: str, value: Tensor, size: tuple[int, ...]) -> Tensor:
    """[row, channel, height, width]."""
    if value.ndim == 4:
        return value.movedim(channel_axis(value.shape, size) or 1, 1)
    grid = _patch_grid(model, value.shape[1], *size) if value.ndim == 3 else None
    if grid is None:
        raise ShapeError(
            f"Layer '{layer}' gave shape {shape_text(value.shape)}, which is neither feature maps "
            "nor patch tokens. Choose an earlier layer.",
            layer,
        )
    return value[:, -math.prod(grid) :].unflatten(1, grid).permute(0, 3, 1, 2)


def _image_of(batch: Batch) -> Tensor:
    image = next((t for t in tensors((batch.args, batch.kwargs)) if t.ndim == 4), None)
    if image is None:
        raise InputError("Grad-CAM needs images: paths, or [row, channel, height, width].")
    return widened(dense(image)).to("cpu", copy=True)


def _viewable(image: Tensor, source: Source) -> Tensor:
    """From 0 to 1: with the normalisation undone where it is known, and stretched otherwise."""
    if isinstance(source, ImageSource):
        mean, std = (
            torch.tensor(v).view(-1, 1, 1) for v in (source.prepare.mean, source.prepare.std)
        )
        return (image * std + mean).clamp(0, 1)
    low, high = image.amin((1, 2, 3), keepdim=True), image.amax((1, 2, 3), keepdim=True)
    return (image - low) / (high - low).clamp(min=1e-12)


def _heat(value: Tensor, gradient: Tensor, size: tuple[int, ...]) -> Tensor:
    coarse = (value * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    fine = F.interpolate(coarse, size, mode="bilinear", align_corners=False)[:, 0].cpu()
    peak = fine.amax((1, 2), keepdim=True)
    return fine / peak.masked_fill(peak == 0, 1)


def grad_cam(model: Any, x: Any, layer: str, target: Any = None, batch_size: int = 32) -> Tensor:
    """Where each image supports its target: [row, height, width], scaled to at most 1.

    The tensor has three more attributes: `image` (what the model saw, from 0 to 1), and for
    class targets `target` and `label`.
    """
    if not isinstance(layer, str):
        raise ArgumentError("`layer` must be the path of one layer.")
    selected = select_layers(as_module(model), layer.partition("#")[0])
    source = source_for(model, x)
    aim = Target(target, model, source.size)
    maps, images, responded = [], [], False
    with looking(source.model, grad=True):
        for batch in source.batches(check_count(batch_size, "batch_size")):
            images.append(_viewable(_image_of(batch), source))
            size = tuple(images[-1].shape[2:])
            found = explain(source.model, selected, batch, aim, None, with_values=True)
            if layer not in found and len(found) > 1:
                raise ArgumentError(f"`layer` must name one call; it could be {listing(found)}.")
            value, gradient = (
                _as_maps(source.model, layer, widened(tensor), size)
                for tensor in found.get(layer) or next(iter(found.values()))
                if tensor is not None
            )
            responded |= bool(gradient.any())
            maps.append(_heat(value, gradient, size))
    if not responded:
        warn(
            "blank_map",
            f"The target does not depend on any position of layer '{layer}', so the map is blank. "
            "In a vision transformer, choose a layer before the last attention.",
        )
    labels = class_names(model)
    result: Any = join_rows(maps)
    result.image = join_rows(images)
    result.target = aim.chosen or None
    result.label = [labels[i] for i in aim.chosen] if labels and aim.chosen else None
    return result
