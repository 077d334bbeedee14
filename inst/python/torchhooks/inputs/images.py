"""Image files as input, decoded batch by batch."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..core.errors import InputError, listing, require
from ..core.nested import map_tensors
from ..core.rows import Rows
from ..hub.prepare import TimmImages, TransformersImages
from .batch import Batch, Source


def read_image(path: Path, grey: bool = False) -> Any:
    """The picture as a viewer shows it: upright, 8 bits deep, and on white where transparent."""
    pillow = require("PIL.Image", "pillow")
    try:
        with pillow.open(path) as file:
            image = require("PIL.ImageOps").exif_transpose(file)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"Could not read '{path}' as an image: {error}") from error
    if image.mode[0] in "IF":  # convert() would clip these at 255
        values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535.0
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(
                f"'{path}' has values outside 0 to {white:g}, so black and white are unknown. "
                "Scale it yourself and pass an array."
            )
        image = pillow.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert("L" if grey else "RGB")


class ImageSource(Source):
    def __init__(
        self, model: nn.Module, paths: Sequence[Any], prepare: TimmImages | TransformersImages
    ) -> None:
        super().__init__(model, len(paths))
        self.prepare = prepare
        self._paths = [Path(os.path.expanduser(path)) for path in paths]
        if missing := [path for path in self._paths if not os.path.isfile(path)]:
            raise InputError(
                f"{len(missing)} of {len(paths)} image files do not exist: {listing(missing)}."
            )

    def take(self, rows: Rows) -> Batch:
        images = [read_image(self._paths[row], self.prepare.grey) for row in rows]
        args, kwargs = map_tensors(partial(self.placement.move, copy=False), self.prepare(images))
        return self._batch(args, kwargs, rows)

    def contents(self) -> Iterator[bytes | memoryview]:
        return (path.read_bytes() for path in self._paths)
