"""Gradients at a layer's inputs and outputs, read by tensor hooks.

Nothing is cloned, so the model computes exactly what it would unhooked. A tensor that others also
use is passed on as a view, whose gradient is this layer's share. Writing into a view bypasses its
hook; then the gradient is read off the view's base.

torch's module-level backward hooks are no alternative, as they fail on in-place layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..utils.nested import children, map_leaves, map_tensors, tensors
from ..utils.private import after_backward, as_plain_tensors, base_of, version_of
from ..utils.types import Nested
from .call import Call


def with_attributes(replacement: Tensor, original: Tensor) -> Tensor:
    """Copy the original's Python attributes to its replacement, and return that.

    Some models carry data on their tensors, as fastai's skip connections do.
    """
    vars(replacement).update(vars(original))
    return replacement


class _Point:
    """The gradient of one tensor, as it was when the layer saw it."""

    def __init__(self, tensor: Tensor) -> None:
        self.at_tensor: Tensor | None = None
        self.at_base: Tensor | None = None
        self.base: Tensor | None = None
        base = base_of(tensor)
        if base is None or base.grad_fn is None or base.dtype != tensor.dtype:
            return
        if not (tensor.is_nested or base.is_nested):
            self.base = base.detach()  # shares the version counter, but not the graph
            self.version = version_of(base)
            offset = tensor.storage_offset() - base.storage_offset()
            self.geometry = (tensor.shape, tensor.stride(), offset)

    def overwritten(self) -> bool:
        return self.base is not None and version_of(self.base) != self.version

    def arrived(self) -> bool:
        return (self.at_base if self.overwritten() else self.at_tensor) is not None

    def take(self) -> Tensor | None:
        """Return the gradient and forget it. That of an overwritten view is cut from its base's."""
        at_tensor, at_base = self.at_tensor, self.at_base
        self.at_tensor = self.at_base = None
        if at_base is None or self.base is None:
            return at_tensor
        laid_out = at_base.new_empty_strided(self.base.shape, self.base.stride())
        return laid_out.copy_(at_base).as_strided(*self.geometry)


class _Collector:
    """The gradients of one call, which it collects and delivers once per backward pass."""

    def __init__(self, deliver: Callable[[Any, Any], None]) -> None:
        self._deliver = deliver
        self._points: list[_Point] = []
        self._waiting = False
        self.inputs: Any = ()
        self.output: Any = None

    def watch(self, value: Nested) -> Any:
        """Hook each tensor. The result mirrors `value` but holds nothing of the graph."""
        points = map_tensors(self._watch_tensor, value)
        return map_leaves(lambda leaf: leaf if isinstance(leaf, _Point) else None, points)

    def _watch_tensor(self, tensor: Tensor) -> _Point | None:
        with as_plain_tensors():
            if tensor.grad_fn is None:
                return None
            point = _Point(tensor)
            self._points.append(point)
            tensor.register_hook(partial(self._receive, point, "at_tensor"))
            if point.base is not None and (base := base_of(tensor)) is not None:
                base.register_hook(partial(self._receive, point, "at_base"))
            return point

    def _receive(self, point: _Point, slot: str, gradient: Tensor | None) -> None:
        if gradient is None or (slot == "at_base" and not point.overwritten()):
            return
        setattr(point, slot, gradient)
        if not self._waiting:
            self._waiting = True
            # Tensors that the loss does not depend on never report.
            after_backward(self._flush)
        if all(watched.arrived() for watched in self._points):
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        self._waiting = False
        gradients = {id(point): point.take() for point in self._points}
        inputs, output = (
            map_leaves(lambda leaf: gradients.get(id(leaf)), points)
            for points in (self.inputs, self.output)
        )
        self._deliver(inputs, output)


def _separate(tensor: Tensor) -> Tensor:
    """Return a view of the tensor, whose gradient leaves out the tensor's other uses."""
    if not tensor.requires_grad or tensor.is_nested or tensor.layout != torch.strided:
        return tensor
    return with_attributes(tensor.view_as(tensor), tensor)


class CallProbe:
    """Tensor hooks on one call's output, and with `of_input` on its inputs.

    The probe itself lasts only while the call runs.
    """

    def __init__(self, call: Call, deliver: Callable[[Any, Any], None], of_input: bool) -> None:
        self._collector = _Collector(deliver)
        self._arguments = (*call.args, *call.kwargs.values())
        originals = self._views = tensors(self._arguments)
        if of_input:
            call.args, call.kwargs = map_tensors(_separate, (call.args, call.kwargs))
            self._collector.inputs = self._collector.watch(call.inputs)
            self._views = tensors((call.args, call.kwargs))  # keeps the ids below in use
        self._passed = (*call.args, *call.kwargs.values())
        self._versions = {id(view): version_of(view) for view in self._views}
        self._originals = dict(zip(map(id, self._views), originals, strict=True))

    def finish(self, output: Nested) -> Nested:
        """Hook the output, and return what the model must go on with."""
        self._write_back()
        output = map_tensors(self._separate_if_shared, output)
        self._collector.output = self._collector.watch(output)
        return output

    def _separate_if_shared(self, tensor: Tensor) -> Tensor:
        passed_through = self._versions.get(id(tensor), -1) == version_of(tensor)
        return _separate(tensor) if passed_through or tensor.is_leaf else tensor

    def _write_back(self) -> None:
        """Carry a layer's changes to a list or dict from our copy over to the caller's original."""
        for original, passed in zip(self._arguments, self._passed, strict=True):
            if original is not passed and type(original) in (list, dict):
                restored = map_tensors(lambda t: self._originals.get(id(t), t), passed)
                members = children(restored) or {}
                original.clear()
                if isinstance(original, dict):
                    original.update(members)
                else:
                    original.extend(members.values())
