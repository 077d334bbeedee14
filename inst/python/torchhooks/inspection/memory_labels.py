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
    sequence: Path | None = None  # of the layout
    aligned: bool = True  # its positions are still that sequence's
    thinned: bool = False  # they are not, but follow it evenly, as after a strided convolution
    own: bool = False  # other tokens, of which each row has as many: a decoder's
    lost: bool = False  # an operation made it whose rule is not known
    whole: "tuple[Part, int] | None" = None  # what it is a piece of, and its stride in that
    grid: tuple[int, int] | None = None  # if it is a picture's patches, line by line

    def unaligned(self, evenly: bool = False) -> "Dimension":
        """After its positions were pooled, skipped or moved."""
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
    """A strand in one tensor, where positions may have been added at either end."""

    dimension: Dimension
    size: int
    before: int = 0
    after: int = 0

    def sliced(self, start: int, size: int) -> "Part":
        dropped = self.size - start - size
        return Part(self.dimension, size, self.before - start, max(self.after - dropped, 0))


Parts = tuple[Part, ...]  # of one axis, outermost first; none for a size of one


def fresh(size: int, name: str | None = None) -> Parts:
    return (Part(Dimension(name, lost=name is None), size),) if size > 1 else ()


def is_lost(parts: Parts) -> bool:
    return all(part.dimension.lost and part.dimension.name is None for part in parts)


def names_in(parts: Parts) -> tuple[str | None, ...]:
    return tuple(part.dimension.name for part in parts)


def worth(parts: Parts) -> tuple[object, ...]:
    """How much a label says, to choose among the operands of one operation."""
    strands = [part.dimension for part in parts]
    followed = [dimension for dimension in strands if dimension.sequence is not None]
    return (
        any(dimension.name == "row" for dimension in strands),
        any(dimension.aligned for dimension in followed),
        any(not dimension.own for dimension in followed),
        any(dimension.name not in (None, "feature") for dimension in strands),
        not is_lost(parts),
    )


def as_one(parts: Parts, size: int) -> Part:
    """Several parts as one axis, which is of tokens if they are a picture's."""
    if len(parts) == 1:
        return parts[0]
    names = set(names_in(parts))
    sequence = next((p.dimension.sequence for p in parts if p.dimension.sequence is not None), None)
    wholes = {part.dimension.whole and part.dimension.whole[0].dimension for part in parts}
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
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Memory:
    """The labels of one storage. It is `derived` if it depends on the model's input."""

    def __init__(self, derived: bool = False) -> None:
        self.derived = derived
        self._offset = 0
        self._steps: list[tuple[int, Part]] = []

    def write(self, geometry: Geometry, axes: list[Parts]) -> None:
        self._offset, self._steps = geometry.offset, []
        for size, stride, parts in zip(geometry.shape, geometry.strides, axes, strict=True):
            if math.prod(part.size for part in parts) != size:
                parts = fresh(size)
            for part in reversed(parts if stride else ()):
                self._steps.append((stride, part))
                stride *= part.size
        self._steps.sort(key=lambda step: -step[0])

    def read(self, geometry: Geometry) -> list[Parts]:
        found: list[list[Part]] = [[] for _ in geometry.shape]
        reaches = [(stride, stride * size) for size, stride in zip(*geometry[:2], strict=True)]
        for step, part in self._steps:
            spans = [
                (axis, max(low, step), min(high, step * part.size))
                for axis, (low, high) in enumerate(reaches)
                if max(low, step) < min(high, step * part.size)
            ]
            for axis, low, high in spans:
                size = -(-high // low)
                if len(spans) > 1:
                    found[axis].append(_piece(part, size, low // step))
                elif low > step:
                    found[axis].append(Part(part.dimension.unaligned(), size))
                else:
                    start = (geometry.offset - self._offset) // step % part.size
                    found[axis].append(part if size == part.size else part.sliced(start, size))
        return [_mended(parts, size) for parts, size in zip(found, geometry.shape, strict=True)]


def _piece(part: Part, size: int, stride: int) -> Part:
    """The inner piece of features are features, and the outer of a side is a coarser side."""
    name, is_outer = part.dimension.name, stride * size == part.size
    kept = stride == 1 if name == "feature" else is_outer and name in ("height", "width")
    name = name if kept else None
    dimension = replace(
        part.dimension, name=name, aligned=False, thinned=False, whole=(part, stride)
    )
    return Part(dimension, size)


def _mended(parts: list[Part], size: int) -> Parts:
    """With pieces that have come together again in their old order as the whole that they were."""
    mended: list[Part] = []
    for part in parts:
        mended.append(part)
        if part.dimension.whole is None or part.dimension.whole[1] != 1:
            continue
        whole, count, reach = part.dimension.whole[0], 0, 1
        for piece in reversed(mended):
            if piece.dimension.whole != (whole, reach):
                break
            count, reach = count + 1, reach * piece.size
        if reach == whole.size:
            mended[-count:] = [whole]
    return tuple(mended) if math.prod(part.size for part in mended) == size else fresh(size)
