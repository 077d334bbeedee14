"""Resizing and cropping a picture, and measuring which part of it any preprocessing keeps.

What a crop keeps is measured by preparing pictures whose brightness tells each pixel's place, so it
needs no knowledge of any library's transforms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..utils.packages import require

BILINEAR = 2  # Pillow's number
_TOLERANCE = 0.004  # a ramp has 256 steps


class Box(NamedTuple):
    """A part of a picture, with its edges as shares of the picture's width and height."""

    left: float
    top: float
    right: float
    bottom: float


WHOLE = Box(0.0, 0.0, 1.0, 1.0)


def framed(
    image: Any,
    size: tuple[int, ...] | None,
    share: float,
    resample: int,
    keep_proportions: bool = False,
) -> Any:
    """Resize a picture to `size`: all of it if `share` is 0, or else its middle.

    The middle has that share of the shorter side. A `size` of one number is the side of a square,
    or with `keep_proportions` the shorter side. The rounding is that of torchvision's Resize and
    CenterCrop.
    """
    if size is None and not share:
        return image
    size = size or (int(min(image.size) * share),)
    height, width = size[0], size[-1]
    if keep_proportions and len(size) == 1 and not share:
        width, height = (side * size[0] // min(image.size) for side in image.size)
    if not share:
        return image.resize((width, height), resample)
    min_width, min_height = int(width / share), int(height / share)
    covering = (
        max(min_width, min_height * image.width // image.height),
        max(min_height, min_width * image.height // image.width),
    )
    left, top = round((covering[0] - width) / 2), round((covering[1] - height) / 2)
    return image.resize(covering, resample).crop((left, top, left + width, top + height))


def _ends(ramp: np.ndarray) -> tuple[float, float]:
    """Return the two ends of a straight line fitted to a ramp of brightness.

    Only the middle is fitted, as resampling bends the ramp at both ends.
    """
    places = (np.arange(len(ramp)) + 0.5) / len(ramp)
    inner = slice(len(ramp) // 8, len(ramp) - len(ramp) // 8)
    slope, start = np.polyfit(places[inner], ramp[inner], 1) if len(ramp) > 1 else (1.0, 0.0)
    end = float(start + slope)
    low = 0.0 if start < _TOLERANCE else float(start)
    high = 1.0 if end > 1 - _TOLERANCE else end
    return low, high


def measured_box(
    prepare: Callable[[Any], Tensor | None], size: tuple[int, int], grey: bool
) -> Box | None:
    """Measure which part of a picture of this width and height is kept by `prepare`.

    It prepares a black picture, a white one, and two ramps whose brightness tells each pixel's
    place. The result is None if they do not come through as pixels.
    """
    width, height = size
    across, down = ((np.arange(side) + 0.5) / side for side in size)
    prepared = []
    for values in (0.0, 1.0, across[None], down[:, None]):
        levels = np.rint(255 * np.broadcast_to(values, (height, width))).astype(np.uint8)
        pixels = prepare(require("PIL.Image").fromarray(levels).convert("L" if grey else "RGB"))
        if pixels is None:
            return None
        prepared.append(pixels[0, 0].double().numpy())
    black, white, *ramps = prepared
    contrast = np.abs(white - black)
    real = contrast > contrast.max() / 2  # a border that was added is the same in both
    if not real.any():
        return None
    inside = np.ix_(real.any(1), real.any(0))
    x, y = ((ramp - black)[inside] / (white - black)[inside] for ramp in ramps)
    (left, right), (top, bottom) = _ends(x.mean(0)), _ends(y.mean(1))
    return Box(left, top, right, bottom)
