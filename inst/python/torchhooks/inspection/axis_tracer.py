"""Following the input's axes through the operators of a dry run."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..modules.blame import hand_on
from ..utils.nested import Path, tensors
from ..utils.private import OperatorMode, schema_of
from ..utils.tensors import is_followable
from ..values.axes import Names, spatial_names
from .memory_labels import (
    Dimension,
    Geometry,
    Memory,
    Part,
    Parts,
    as_one,
    fresh,
    is_lost,
    names_in,
    worth,
)

Axes = list[Parts]
Arguments = dict[str, Any]

_MOVE_POSITIONS = {"gather", "index_select", "sort", "topk", "flip", "roll"}
_FILL = {"copy_", "masked_fill", "masked_fill_", "where"}  # pointwise, but not all tagged so


def name_dimensions(axes: Axes, names: Names) -> None:
    """Give names to the axes that have none yet. Only the input says where the rows are."""
    for parts, name in zip(axes, names, strict=True):
        if len(parts) == 1 and parts[0].dimension.name is None and name != "row":
            parts[0].dimension.name = name


def _resized(parts: Parts, size: int, stride: int | None = None) -> Parts:
    """An axis after an operator that may have changed its size, such as a convolution."""
    if not parts or size == 1:
        return fresh(size)
    if len(parts) > 1:
        same = size == torch.Size(part.size for part in parts).numel()
        return parts if same else fresh(size)
    if size == parts[0].size:
        return parts
    dimension = parts[0].dimension
    return (Part(dimension if stride == 1 else dimension.unaligned(evenly=bool(stride)), size),)


def _extended(parts: Parts, size: int, before: int, after: int) -> Parts:
    if not parts or "row" in names_in(parts):
        return fresh(size)
    part = as_one(parts, size - before - after)
    return (Part(part.dimension, size, part.before + before, max(part.after + after, 0)),)


class AxisTracer(OperatorMode):
    """Labels the memory of each result from the labels of the operands."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: dict[Path, Tensor] = {}  # of each sequence
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()

    def memory(self, tensor: Tensor) -> Memory:
        return self._memories.setdefault(tensor.untyped_storage(), Memory())

    def label(self, tensor: Tensor, axes: Axes) -> None:
        memory = self.memory(tensor)
        memory.derived = True
        memory.write(Geometry.of(tensor), axes)

    def axes(self, tensor: Tensor) -> Axes:
        return self.memory(tensor).read(Geometry.of(tensor))

    def _is_derived(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage()) if is_followable(tensor) else None
        return memory is not None and memory.derived

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = hand_on(func, args, kwargs)
        operands = [tensor for tensor in tensors((args, kwargs)) if is_followable(tensor)]
        if not func.is_view and any(map(self._is_derived, operands)):
            names = (argument.name for argument in schema_of(func).arguments)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            for output in filter(is_followable, tensors(result)):
                self._follow(func, given, operands, output)
        return result

    def _follow(self, func: Any, given: Arguments, operands: list[Tensor], output: Tensor) -> None:
        name = func.overloadpacket.__name__
        pointwise = torch.Tag.pointwise in func.tags or name in _FILL
        if any(output.untyped_storage() is operand.untyped_storage() for operand in operands):
            was_derived, self.memory(output).derived = self._is_derived(output), True
            if pointwise:
                self._pointwise(operands, output)
            elif not was_derived and _fills_storage(output):
                self.label(output, [fresh(size) for size in output.shape])
        elif pointwise:
            self.label(output, self._pointwise(operands, output))
        elif (rule := _RULES.get(name)) is not None:
            self.label(output, rule(self, given, output))
        else:
            self.label(output, self._like_first(name, given, operands, output))

    def _pointwise(self, operands: list[Tensor], output: Tensor) -> Axes:
        """Each axis by the operand that knows it best. The others learn it from that one."""
        known = [(operand, self.axes(operand)) for operand in operands]
        merged = []
        for axis in range(-output.ndim, 0):
            choices = [axes[axis] for operand, axes in known if operand.ndim >= -axis]
            merged.append(max(filter(None, choices), key=worth, default=fresh(output.shape[axis])))
        for operand, axes in known:
            if any(parts and is_lost(parts) for parts in axes) and _fills_storage(operand):
                theirs = merged[len(merged) - operand.ndim :]
                better = [b if a and is_lost(a) else a for a, b in zip(axes, theirs, strict=True)]
                self.memory(operand).write(Geometry.of(operand), better)
        return merged

    def _like_first(
        self, name: str, given: Arguments, operands: list[Tensor], output: Tensor
    ) -> Axes:
        """Most operators keep their first operand's axes, less those that they reduce."""
        first = next(filter(self._is_derived, operands))
        axes = self.axes(first)
        dims = given.get("dim", given.get("dims", -1 if name in _MOVE_POSITIONS else ()))
        listed = [dims] if isinstance(dims, int) else dims or ()
        chosen = {dim % first.ndim for dim in listed if first.ndim}
        if output.ndim == first.ndim - len(chosen):
            axes = [parts for axis, parts in enumerate(axes) if axis not in chosen]
        elif output.ndim != first.ndim:
            return [fresh(size) for size in output.shape]
        elif name in _MOVE_POSITIONS:
            axes = [_moved(parts) if axis in chosen else parts for axis, parts in enumerate(axes)]
        if "attention" in name and output.ndim > 2:
            for tensor in operands[:3]:
                name_dimensions(self.axes(tensor)[-2:-1], ("token",))
        return [_resized(parts, size) for parts, size in zip(axes, output.shape, strict=True)]

    def _product(self, given: Arguments, output: Tensor) -> Axes:
        left, right = [value for value in given.values() if isinstance(value, Tensor)][-2:]
        lefts, rights = self.axes(left), self.axes(right)
        if not self._is_derived(right):
            name_dimensions(lefts[-1:], ("feature",))
        if lefts[-2] and lefts[-2] == rights[-1] and output.ndim == 3:  # it attends to itself
            name_dimensions(lefts[-2:-1], ("token",))
        batch = [max(a, b, key=worth) for a, b in zip(lefts[:-2], rights[:-2], strict=True)]
        sides = [
            parts if self._is_derived(operand) else fresh(size, "feature")
            for operand, parts, size in (
                (left, lefts[-2], output.shape[-2]),
                (right, rights[-1], output.shape[-1]),
            )
        ]
        return batch + sides

    def _convolved(self, given: Arguments, output: Tensor) -> Axes:
        axes = self.axes(given["input"])
        names = spatial_names(output.ndim - 2)
        name_dimensions(axes[1:], ("channel", *names))
        strides = (list(given["stride"]) * len(names))[: len(names)]
        spatial = [
            _resized(parts, size, stride) if parts else fresh(size, name)
            for parts, size, stride, name in zip(
                axes[2:], output.shape[2:], strides, names, strict=True
            )
        ]
        return [axes[0], fresh(output.shape[1], "channel"), *spatial]

    def _embedding(self, given: Arguments, output: Tensor) -> Axes:
        indices = given["indices"]
        axes = self.axes(indices)
        if indices.ndim == 2 and len(axes[1]) == 1:
            name_dimensions(axes[1:], ("token",))
            dimension = axes[1][0].dimension
            ids = None if dimension.sequence is None else self.ids.get(dimension.sequence)
            if ids is not None and ids.shape == indices.shape and not _equal(ids, indices):
                axes[1] = (Part(replace(dimension, own=True), indices.shape[1]),)
        return [*axes, fresh(output.shape[-1], "feature")]

    def _cat(self, given: Arguments, output: Tensor) -> Axes:
        pieces = [tensor for tensor in given["tensors"] if tensor.ndim == output.ndim]
        dim = given.get("dim", 0) % output.ndim
        known = [self.axes(piece) for piece in pieces]
        axes = [max(choices, key=worth) for choices in zip(*known, strict=True)]
        sizes = [piece.shape[dim] for piece in pieces]
        best = max(range(len(pieces)), key=lambda i: (worth(known[i][dim]), sizes[i]))
        before, after = sum(sizes[:best]), sum(sizes[best + 1 :])
        axes[dim] = _extended(known[best][dim], output.shape[dim], before, after)
        if sum(any(p.dimension.sequence is not None for p in each[dim]) for each in known) > 1:
            axes[dim] = _moved(axes[dim])  # there may be padding in the middle
        if names_in(axes[dim]) == ("token",) and names_in(axes[-1]) == ("channel",):
            axes[-1] = fresh(output.shape[-1], "feature")  # a picture has become a sequence
        return axes

    def _stacked(self, given: Arguments, output: Tensor) -> Axes:
        axes = self.axes(next(filter(self._is_derived, given["tensors"])))
        dim = given.get("dim", 0) % output.ndim
        return [*axes[:dim], fresh(output.shape[dim]), *axes[dim:]]

    def _pad(self, given: Arguments, output: Tensor) -> Axes:
        axes, pads = self.axes(given["self"]), given["pad"]
        for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
            if before or after:
                axes[-back] = _extended(axes[-back], output.shape[-back], before, after)
        return axes

    def _index(self, given: Arguments, output: Tensor) -> Axes:
        source, indices = given["self"], given["indices"]
        used = [axis for axis, index in enumerate(indices) if index is not None]
        axes, lost = self.axes(source), [fresh(size) for size in output.shape]
        if used != list(range(used[0], used[-1] + 1)):
            return lost
        ahead, behind = axes[: used[0]], axes[used[-1] + 1 :]
        middle = lost[len(ahead) : output.ndim - len(behind)]
        if not self._is_derived(source) and indices[used[0]].ndim == len(middle):
            middle = self.axes(indices[used[0]])  # a table looked up by hand
        return ahead + middle + behind


def _moved(parts: Parts) -> Parts:
    size = torch.Size(part.size for part in parts).numel()
    return (Part(parts[0].dimension.unaligned(), size),) if len(parts) == 1 else fresh(size)


def _fills_storage(tensor: Tensor) -> bool:
    spanned = torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return spanned.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _equal(one: Tensor, other: Tensor) -> bool:
    return type(one) is not Tensor or one.is_meta or torch.equal(one, other)  # fakes have no values


def input_axis(size: int, name: str | None = None, sequence: Path | None = None) -> Parts:
    return (Part(Dimension(name, sequence), size),) if size > 1 else ()


_RULES: dict[str, Callable[[AxisTracer, Arguments, Tensor], Axes]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), AxisTracer._product),
    "convolution": AxisTracer._convolved,
    "embedding": AxisTracer._embedding,
    "cat": AxisTracer._cat,
    "stack": AxisTracer._stacked,
    "constant_pad_nd": AxisTracer._pad,
    "index": AxisTracer._index,
}
