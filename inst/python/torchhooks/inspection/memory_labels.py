"""Axes as labels on memory.

A view shares its base's memory, so the labels give the axes of any permutation, slice or reshape
from its strides, with no rule for any of those operations.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ..utils.nested import Path


@dataclass(eq=False)
class Dimension:
    """An axis as it runs through many tensors. Evidence at any of them names it in all."""

    name: str | None = None
    sequence: Path | None = None  # the input sequence that it comes from, as the layout names it
    aligned: bool = True  # its positions are still that sequence's
    thinned: bool = False  # they are not, but follow it evenly, as after a strided convolution
    of_decoder: bool = False  # not the input's tokens, though each row has as many
    lost: bool = False  # it was made by an operation whose rule is not known
    whole: "tuple[Part, int] | None" = None  # what it is a piece of, and its stride in that
    grid: tuple[int, int] | None = None  # if it is a picture's patches, line by line

    def unaligned(self, evenly: bool = False) -> "Dimension":
        """Return this dimension after its positions were pooled, skipped or moved."""
        if self.name == "row":
            return Dimension(lost=True)
        return replace(
            self,
            aligned=False,
            thinned=evenly and (self.aligned or self.thinned),
            whole=None,
            grid=None,
        )


class Part(NamedTuple):
    """A dimension as it is in one tensor, where positions may have been added at either end."""

    dimension: Dimension
    size: int
    before: int = 0
    after: int = 0

    def sliced(self, start: int, size: int) -> "Part":
        dropped = self.size - start - size
        return Part(self.dimension, size, self.before - start, max(self.after - dropped, 0))


Parts = tuple[Part, ...]  # the label of one axis, outermost part first; empty for a size of one


def new_axis(size: int, name: str | None = None) -> Parts:
    """Return the label of an axis that continues no other. Without a name, it is lost."""
    return (Part(Dimension(name, lost=name is None), size),) if size > 1 else ()


def is_lost(parts: Parts) -> bool:
    """Return whether nothing is known of what an axis holds."""
    return all(part.dimension.lost and part.dimension.name is None for part in parts)


def names_in(parts: Parts) -> tuple[str | None, ...]:
    return tuple(part.dimension.name for part in parts)


def informativeness(parts: Parts) -> tuple[object, ...]:
    """Return a sort key for how much a label says, to choose among an operation's operands."""
    dimensions = [part.dimension for part in parts]
    followed = [dimension for dimension in dimensions if dimension.sequence is not None]
    return (
        any(dimension.name == "row" for dimension in dimensions),
        any(dimension.aligned for dimension in followed),
        any(not dimension.of_decoder for dimension in followed),
        any(dimension.name not in (None, "feature") for dimension in dimensions),
        not is_lost(parts),
    )


def as_one(parts: Parts, size: int) -> Part:
    """Merge an axis's parts into one. A picture's height and width become tokens."""
    if len(parts) == 1:
        return parts[0]
    names = set(names_in(parts))
    sequence = next((p.dimension.sequence for p in parts if p.dimension.sequence is not None), None)
    wholes = {p.dimension.whole[0].dimension if p.dimension.whole else None for p in parts}
    if len(wholes) == 1 and (whole := wholes.pop()) is not None:
        return Part(whole.unaligned(), size)  # shuffled
    name = "token" if names == {"height", "width"} else None
    if name is None and names & {"feature", "channel"} and "row" not in names:
        name = "feature"
    grid = (parts[0].size, parts[1].size) if names_in(parts) == ("height", "width") else None
    return Part(
        Dimension(name, sequence, aligned=sequence is None, lost=not parts, grid=grid), size
    )


class Geometry(NamedTuple):
    """The place of a tensor's elements in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Memory:
    """The labels of one storage. It is `derived` if it depends on the model's input."""

    def __init__(self) -> None:
        self.derived = False
        self._offset = 0
        self._steps: list[tuple[int, Part]] = []

    def write(self, geometry: Geometry, axes: list[Parts]) -> None:
        """Replace the storage's labels by the axes of a tensor with this geometry."""
        self._offset, self._steps = geometry.offset, []
        for size, stride, parts in zip(geometry.shape, geometry.strides, axes, strict=True):
            if math.prod(part.size for part in parts) != size:
                parts = new_axis(size)
            for part in reversed(parts if stride else ()):
                self._steps.append((stride, part))
                stride *= part.size
        self._steps.sort(key=lambda step: -step[0])

    def read(self, geometry: Geometry) -> list[Parts]:
        """Return the axes of a view of the storage, from the labels that its strides reach."""
        axes: list[list[Part]] = [[] for _ in geometry.shape]
        reaches = [(stride, stride * size) for size, stride in zip(*geometry[:2], strict=True)]
        for step, part in self._steps:
            spans = [
                (axis, max(low, step), min(high, step * part.size))
                for axis, (low, high) in enumerate(reaches)
                if max(low, step) < min(high, step * part.size)
            ]
            for axis, low, high in spans:
                size = -(-high // low)  # rounded up
                if len(spans) > 1:
                    axes[axis].append(_piece(part, size, low // step))
                elif low > step:
                    axes[axis].append(Part(part.dimension.unaligned(), size))
                else:
                    start = (geometry.offset - self._offset) // step % part.size
                    axes[axis].append(part if size == part.size else part.sliced(start, size))
        return [_rejoined(parts, size) for parts, size in zip(axes, geometry.shape, strict=True)]


def _piece(part: Part, size: int, stride: int) -> Part:
    """Return one of the pieces into which a reshape splits a part.

    The innermost piece of features is still features, and the outermost piece of a picture's side
    is a coarser side. Other pieces have no name.
    """
    name = part.dimension.name
    is_outer = stride * size == part.size
    keeps_name = stride == 1 if name == "feature" else is_outer and name in ("height", "width")
    name = name if keeps_name else None
    dimension = replace(
        part.dimension, name=name, aligned=False, thinned=False, whole=(part, stride)
    )
    return Part(dimension, size)


def _rejoined(parts: list[Part], size: int) -> Parts:
    """Replace pieces that have come together in their old order by the whole that they were."""
    rejoined: list[Part] = []
    for part in parts:
        rejoined.append(part)
        if part.dimension.whole is None or part.dimension.whole[1] != 1:
            continue
        whole = part.dimension.whole[0]
        count, reach = 0, 1
        for piece in reversed(rejoined):
            if piece.dimension.whole != (whole, reach):
                break
            count, reach = count + 1, reach * piece.size
        if reach == whole.size:
            rejoined[-count:] = [whole]
    return tuple(rejoined) if math.prod(part.size for part in rejoined) == size else new_axis(size)
