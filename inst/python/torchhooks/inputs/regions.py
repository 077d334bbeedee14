"""Masks and labels for a picture's pixels, brought to the size and crop that the model gets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..hub.framing import WHOLE
from ..utils.errors import ArgumentError, position, shape_text, warn
from .images import ImageSource
from .source import Source


def on_models_grid(
    pixels: Tensor, source: Source, row: int, sizes: Sequence[Sequence[int]], name: str
) -> Tensor:
    """Return an array [height, width] for one row's picture as the model gets that picture.

    It may be for the photo, or have one of the `sizes` already. The first is that of the input.
    """
    photo = source.image(row).size if isinstance(source, ImageSource) else None
    is_of_photo = photo is not None and pixels.shape == photo[::-1]
    box = source.pictures.box(photo) if photo and is_of_photo and source.pictures else None
    fits = tuple(pixels.shape) in map(tuple, sizes)
    if fits and box in (None, WHOLE):
        return pixels
    if box is None:
        other = f", or {shape_text(photo[::-1])} as its photo is" if photo else ""
        raise ArgumentError(
            f"`{name}` is {shape_text(pixels.shape)}, but for row {position(row)} it must be "
            f"{shape_text(sizes[0])} as the model's input is{other}."
        )
    if fits:
        warn("mask", f"`{name}` is taken to be for the whole photo, and is cropped as that is.")
    spans = zip((box.top, box.left), (box.bottom, box.right), sizes[0], pixels.shape, strict=True)
    down, across = (
        ((start + (torch.arange(count) + 0.5) / count * (end - start)) * side).long()
        for start, end, count, side in spans
    )
    return pixels[down[:, None], across]
