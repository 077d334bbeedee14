"""Following the input's axes through the operators of a dry run.

Since memory is labelled rather than tensors, only products, convolutions, look-ups, joins and
padding need rules.
"""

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
    informativeness,
    is_lost,
    names_in,
    new_axis,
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
    """Return an axis after an operator that may have changed its size, such as a convolution."""
    if not parts or size == 1:
        return new_axis(size)
    if len(parts) > 1:
        same = size == torch.Size(part.size for part in parts).numel()
        return parts if same else new_axis(size)
    if size == parts[0].size:
        return parts
    dimension = parts[0].dimension
    return (Part(dimension if stride == 1 else dimension.unaligned(evenly=bool(stride)), size),)


def _extended(parts: Parts, size: int, before: int, after: int) -> Parts:
    """Return an axis after positions were added `before` and `after` it."""
    if not parts or "row" in names_in(parts):
        return new_axis(size)
    part = as_one(parts, size - before - after)
    return (Part(part.dimension, size, part.before + before, max(part.after + after, 0)),)


class AxisTracer(OperatorMode):
    """A dispatch mode that labels the memory of each result from the labels of the operands."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: dict[Path, Tensor] = {}  # the token ids of each sequence
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()

    def memory(self, tensor: Tensor) -> Memory:
        return self._memories.setdefault(tensor.untyped_storage(), Memory())

    def label(self, tensor: Tensor, axes: Axes) -> None:
        """Label a tensor's axes, and mark it as derived from the model's input."""
        memory = self.memory(tensor)
        memory.derived = True
        memory.write(Geometry.of(tensor), axes)

    def axes(self, tensor: Tensor) -> Axes:
        return self.memory(tensor).read(Geometry.of(tensor))

    def _is_derived(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage()) if is_followable(tensor) else None
        return memory is not None and memory.derived

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = hand_on(func, args, kwargs)
        operands = [tensor for tensor in tensors((args, kwargs)) if is_followable(tensor)]
        if not func.is_view and any(map(self._is_derived, operands)):
            names = (argument.name for argument in schema_of(func).arguments)
            arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
            for output in filter(is_followable, tensors(result)):
                self._follow(func, arguments, operands, output)
        return result

    def _follow(
        self, func: Any, arguments: Arguments, operands: list[Tensor], output: Tensor
    ) -> None:
        """Label one output of an operator by the rule that fits the operator."""
        name = func.overloadpacket.__name__
        pointwise = torch.Tag.pointwise in func.tags or name in _FILL
        if any(output.untyped_storage() is operand.untyped_storage() for operand in operands):
            was_derived = self._is_derived(output)
            self.memory(output).derived = True
            if pointwise:
                self._pointwise(operands, output)
            elif not was_derived and _fills_storage(output):
                self.label(output, [new_axis(size) for size in output.shape])
        elif pointwise:
            self.label(output, self._pointwise(operands, output))
        elif (rule := _RULES.get(name)) is not None:
            self.label(output, rule(self, arguments, output))
        else:
            self.label(output, self._like_first(name, arguments, operands, output))

    def _pointwise(self, operands: list[Tensor], output: Tensor) -> Axes:
        """Label each axis like the operand that knows it best. The others learn from that one."""
        labelled = [(operand, self.axes(operand)) for operand in operands]
        merged = []
        for axis in range(-output.ndim, 0):
            choices = [axes[axis] for operand, axes in labelled if operand.ndim >= -axis]
            merged.append(
                max(
                    filter(None, choices), key=informativeness, default=new_axis(output.shape[axis])
                )
            )
        for operand, axes in labelled:
            if any(parts and is_lost(parts) for parts in axes) and _fills_storage(operand):
                matching = merged[len(merged) - operand.ndim :]
                better = [
                    new if old and is_lost(old) else old
                    for old, new in zip(axes, matching, strict=True)
                ]
                self.memory(operand).write(Geometry.of(operand), better)
        return merged

    def _like_first(
        self, name: str, arguments: Arguments, operands: list[Tensor], output: Tensor
    ) -> Axes:
        """Keep the first operand's axes, less any that are reduced, as most operators do."""
        first = next(filter(self._is_derived, operands))
        axes = self.axes(first)
        dims = arguments.get("dim", arguments.get("dims", -1 if name in _MOVE_POSITIONS else ()))
        listed = [dims] if isinstance(dims, int) else dims or ()
        chosen = {dim % first.ndim for dim in listed if first.ndim}
        if output.ndim == first.ndim - len(chosen):
            axes = [parts for axis, parts in enumerate(axes) if axis not in chosen]
        elif output.ndim != first.ndim:
            return [new_axis(size) for size in output.shape]
        elif name in _MOVE_POSITIONS:
            axes = [_moved(parts) if axis in chosen else parts for axis, parts in enumerate(axes)]
        if "attention" in name and output.ndim > 2:
            for tensor in operands[:3]:
                name_dimensions(self.axes(tensor)[-2:-1], ("token",))
        return [_resized(parts, size) for parts, size in zip(axes, output.shape, strict=True)]

    def _product(self, arguments: Arguments, output: Tensor) -> Axes:
        left, right = [value for value in arguments.values() if isinstance(value, Tensor)][-2:]
        left_axes, right_axes = self.axes(left), self.axes(right)
        if not self._is_derived(right):
            name_dimensions(left_axes[-1:], ("feature",))
        attends_to_itself = left_axes[-2] and left_axes[-2] == right_axes[-1] and output.ndim == 3
        if attends_to_itself:
            name_dimensions(left_axes[-2:-1], ("token",))
        batch = [
            max(a, b, key=informativeness)
            for a, b in zip(left_axes[:-2], right_axes[:-2], strict=True)
        ]
        sides = [
            parts if self._is_derived(operand) else new_axis(size, "feature")
            for operand, parts, size in (
                (left, left_axes[-2], output.shape[-2]),
                (right, right_axes[-1], output.shape[-1]),
            )
        ]
        return batch + sides

    def _convolved(self, arguments: Arguments, output: Tensor) -> Axes:
        axes = self.axes(arguments["input"])
        names = spatial_names(output.ndim - 2)
        name_dimensions(axes[1:], ("channel", *names))
        strides = (list(arguments["stride"]) * len(names))[: len(names)]
        spatial = [
            _resized(parts, size, stride) if parts else new_axis(size, name)
            for parts, size, stride, name in zip(
                axes[2:], output.shape[2:], strides, names, strict=True
            )
        ]
        return [axes[0], new_axis(output.shape[1], "channel"), *spatial]

    def _embedding(self, arguments: Arguments, output: Tensor) -> Axes:
        indices = arguments["indices"]
        axes = self.axes(indices)
        if indices.ndim == 2 and len(axes[1]) == 1:
            name_dimensions(axes[1:], ("token",))
            dimension = axes[1][0].dimension
            ids = None if dimension.sequence is None else self.ids.get(dimension.sequence)
            if ids is not None and ids.shape == indices.shape and not _equal(ids, indices):
                axes[1] = (Part(replace(dimension, of_decoder=True), indices.shape[1]),)
        return [*axes, new_axis(output.shape[-1], "feature")]

    def _cat(self, arguments: Arguments, output: Tensor) -> Axes:
        pieces = [tensor for tensor in arguments["tensors"] if tensor.ndim == output.ndim]
        dim = arguments.get("dim", 0) % output.ndim
        piece_axes = [self.axes(piece) for piece in pieces]
        axes = [max(choices, key=informativeness) for choices in zip(*piece_axes, strict=True)]
        sizes = [piece.shape[dim] for piece in pieces]
        best = max(
            range(len(pieces)), key=lambda i: (informativeness(piece_axes[i][dim]), sizes[i])
        )
        before, after = sum(sizes[:best]), sum(sizes[best + 1 :])
        axes[dim] = _extended(piece_axes[best][dim], output.shape[dim], before, after)
        if (
            sum(any(p.dimension.sequence is not None for p in labels[dim]) for labels in piece_axes)
            > 1
        ):
            axes[dim] = _moved(axes[dim])  # there may be padding in the middle
        if names_in(axes[dim]) == ("token",) and names_in(axes[-1]) == ("channel",):
            axes[-1] = new_axis(output.shape[-1], "feature")  # a picture has become a sequence
        return axes

    def _stacked(self, arguments: Arguments, output: Tensor) -> Axes:
        axes = self.axes(next(filter(self._is_derived, arguments["tensors"])))
        dim = arguments.get("dim", 0) % output.ndim
        return [*axes[:dim], new_axis(output.shape[dim]), *axes[dim:]]

    def _pad(self, arguments: Arguments, output: Tensor) -> Axes:
        axes, pads = self.axes(arguments["self"]), arguments["pad"]
        for from_end, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
            if before or after:
                axes[-from_end] = _extended(axes[-from_end], output.shape[-from_end], before, after)
        return axes

    def _index(self, arguments: Arguments, output: Tensor) -> Axes:
        source, indices = arguments["self"], arguments["indices"]
        used = [axis for axis, index in enumerate(indices) if index is not None]
        axes, lost = self.axes(source), [new_axis(size) for size in output.shape]
        if used != list(range(used[0], used[-1] + 1)):
            return lost
        ahead, behind = axes[: used[0]], axes[used[-1] + 1 :]
        middle = lost[len(ahead) : output.ndim - len(behind)]
        if not self._is_derived(source) and indices[used[0]].ndim == len(middle):
            middle = self.axes(indices[used[0]])  # a table looked up by hand
        return ahead + middle + behind


def _moved(parts: Parts) -> Parts:
    """Return an axis after its positions were reordered or picked out."""
    size = torch.Size(part.size for part in parts).numel()
    return (Part(parts[0].dimension.unaligned(), size),) if len(parts) == 1 else new_axis(size)


def _fills_storage(tensor: Tensor) -> bool:
    """Return whether a tensor covers its whole storage, rather than a slice of it."""
    spanned = torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return spanned.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _equal(one: Tensor, other: Tensor) -> bool:
    return type(one) is not Tensor or one.is_meta or torch.equal(one, other)  # fakes have no values


def input_axis(size: int, name: str | None = None, sequence: Path | None = None) -> Parts:
    """Return the label for an axis of the model's input."""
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
