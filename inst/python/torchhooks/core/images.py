"""Telling where a layer's value has its channels."""

import math
from collections.abc import Sequence


def channel_axis(shape: Sequence[int], image: Sequence[int]) -> int | None:
    """1 or 3, if just one reading of a 4-D shape has the proportions of the image's sides."""
    if len(shape) != 4 or 0 in (*shape, *image):
        return None
    aspect = image[0] / image[1]
    first, last = (abs(math.log(h / w / aspect)) for h, w in (shape[2:], shape[1:3]))
    if min(first, last) < 0.05 and max(first, last) > 0.5:
        return 1 if first < last else 3
    return None
