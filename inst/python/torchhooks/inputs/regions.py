"""Masks and labels for a picture's pixels, brought to the size and crop that the model gets."""

import torch
from torch import Tensor

from ..utils.errors import ArgumentError, position, shape_text
from ..utils.nested import tensors
from .batch import Batch
from .images import ImageSource
from .source import Source


def on_models_grid(pixels: Tensor, source: Source, batch: Batch, row: int, name: str) -> Tensor:
    """Return an array [height, width] for one row's picture as the model gets that picture.

    It may be for that picture already, or for the photo from which it was made.
    """
    size = next((t.shape[2:] for t in tensors(batch.layout.inputs) if t.ndim == 4), pixels.shape)
    if pixels.shape == size:
        return pixels
    photo = source.image(row).size if isinstance(source, ImageSource) else None
    box = source.pictures.box(photo) if photo and source.pictures else None
    if photo is None or box is None or pixels.shape != photo[::-1]:
        other = f", or {shape_text(photo[::-1])} as its photo is" if photo and box else ""
        raise ArgumentError(
            f"`{name}` is {shape_text(pixels.shape)}, but for row {position(row)} it must be "
            f"{shape_text(size)} as the model's input is{other}."
        )
    spans = zip((box.top, box.left), (box.bottom, box.right), size, pixels.shape, strict=True)
    down, across = (
        ((start + (torch.arange(count) + 0.5) / count * (end - start)) * side).long()
        for start, end, count, side in spans
    )
    return pixels[down[:, None], across]
