"""The one finder of the grid on which a picture's or a volume's patch tokens lie."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..values.by_row import RowValue
from .axis_trace import axis_trace_of

_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens

Size = tuple[int, ...]


class Grid(NamedTuple):
    """The grid on which patch tokens lie."""

    sides: Size
    before: int  # tokens that are no patches
    is_guessed: bool = False  # only the number of the tokens speaks for it


def _likely_sides(value: RowValue, picture: Size | None) -> Iterator[tuple[Size, bool]]:
    """Yield the sides that the grid may have, likeliest first, and whether each is a guess."""
    layout, inside = value.origin.layout, value.origin.key.site.is_inside
    trace = axis_trace_of(layout, inside) if layout else None
    if layout and trace and trace.input_sizes != layout.sizes:
        trace = axis_trace_of(layout, inside, *layout.sizes)
    rank = len(picture) if picture else 2
    map_sizes = [sides for sides in trace.map_sizes if len(sides) == rank] if trace else []
    yield from ((sides, False) for sides in map_sizes)
    if picture is not None:
        for merged in (2, 4, 8, 16):
            yield from ((tuple(math.ceil(n / merged) for n in sides), False) for sides in map_sizes)
        for side in range(1, min(picture) + 1):
            yield tuple(n // side for n in picture), True


def patch_grid(value: RowValue, place: int = 1, picture: Size | None = None) -> Grid | None:
    """Return the grid of the tokens on axis `place`, from a dry run's labels or a convolution.

    Given the size of the `picture`, merged patches are tried too, and at last square ones.
    """
    axis = value.details[place]
    if axis.sequence is not None or axis.before < 0 or (axis.name is None and picture is None):
        return None
    count = value.tensor.shape[place] - axis.after
    if axis.grid is not None and axis.before + math.prod(axis.grid) == count:
        return Grid(axis.grid, axis.before)
    prefix_lengths = [axis.before] if axis.before or not picture else range(_MOST_PREFIX_TOKENS + 1)
    for sides, is_guessed in _likely_sides(value, picture):
        if count - math.prod(sides) in prefix_lengths:
            return Grid(sides, count - math.prod(sides), is_guessed)
    return None


def grid_label(value: RowValue) -> list[int] | None:
    """Return the grid's height and width, and how many tokens come before it.

    The result is None unless the value is [row, token, feature] and a dry run followed its grid.
    """
    is_by_token = value.axes[1:2] == ("token",) and value.tensor.ndim == 3
    grid = patch_grid(value) if is_by_token and value.details[1].grid else None
    return [*grid.sides, grid.before] if grid else None
