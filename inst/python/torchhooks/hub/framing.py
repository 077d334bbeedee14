"""Resizing and cropping a picture, and measuring which part of it any preprocessing keeps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..utils.packages import require

BILINEAR = 2  # Pillow's number
_TOLERANCE = 0.004  # a ramp has 256 steps


class Box(NamedTuple):
    """In shares of the picture's width and height."""

    left: float
    top: float
    right: float
    bottom: float


WHOLE = Box(0.0, 0.0, 1.0, 1.0)


def framed(
    image: Any,
    size: tuple[int, ...] | None,
    share: float,
    resample: Any,
    keep_proportions: bool = False,
) -> Any:
    """At `size`: whole if `share` is 0, or else its middle, with that share of the shorter side.

    One number is the side of a square, or with `keep_proportions` the shorter side. The rounding is
    that of torchvision's Resize and CenterCrop.
    """
    if size is None and not share:
        return image
    size = size or (int(min(image.size) * share),)
    height, width = size[0], size[-1]
    if keep_proportions and len(size) == 1 and not share:
        width, height = (side * size[0] // min(image.size) for side in image.size)
    if not share:
        return image.resize((width, height), resample)
    wide, high = int(width / share), int(height / share)
    covering = (
        max(wide, high * image.width // image.height),
        max(high, wide * image.height // image.width),
    )
    left, top = round((covering[0] - width) / 2), round((covering[1] - height) / 2)
    return image.resize(covering, resample).crop((left, top, left + width, top + height))


def _ends(ramp: np.ndarray) -> tuple[float, float]:
    """Of a straight line through a ramp's values, which resampling bends at both ends."""
    places = (np.arange(len(ramp)) + 0.5) / len(ramp)
    inner = slice(len(ramp) // 8, len(ramp) - len(ramp) // 8)
    slope, start = np.polyfit(places[inner], ramp[inner], 1) if len(ramp) > 1 else (1.0, 0.0)
    end = float(start + slope)
    return 0.0 if start < _TOLERANCE else float(start), 1.0 if end > 1 - _TOLERANCE else end


def measured_box(
    prepare: Callable[[Any], Tensor | None], size: tuple[int, int], grey: bool
) -> Box | None:
    """By preparing pictures of that size whose brightness tells each pixel's place."""
    width, height = size
    across, down = ((np.arange(side) + 0.5) / side for side in size)
    found = []
    for values in (0.0, 1.0, across[None], down[:, None]):
        levels = np.rint(255 * np.broadcast_to(values, (height, width))).astype(np.uint8)
        pixels = prepare(require("PIL.Image").fromarray(levels).convert("L" if grey else "RGB"))
        if pixels is None:
            return None
        found.append(pixels[0, 0].double().numpy())
    black, white, *ramps = found
    contrast = np.abs(white - black)
    real = contrast > contrast.max() / 2  # a border that was added is the same in both
    if not real.any():
        return None
    inside = np.ix_(real.any(1), real.any(0))
    x, y = ((ramp - black)[inside] / (white - black)[inside] for ramp in ramps)
    (left, right), (top, bottom) = _ends(x.mean(0)), _ends(y.mean(1))
    return Box(left, top, right, bottom)
