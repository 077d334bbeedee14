"""The one routine for gradients at layers: a backward pass that writes to no `.grad`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..core.interrupts import interruptible
from ..core.nested import Path, element_path, get_at, set_at
from ..core.private import as_plain_tensors, base_of
from ..hooks.call import Call
from ..hooks.probe import with_attributes
from ..values.selection import Selection
from .loop import JobWatcher


@interruptible
def slopes(total: Tensor, at: Sequence[Any]) -> Sequence[Tensor | None]:
    """At tensors or their edges. None where `total` does not depend on one."""
    if not (at and total.requires_grad):
        return [None] * len(at)
    return torch.autograd.grad(total, at, allow_unused=True)


class SiteGradients(JobWatcher):
    """Collects `gradients` by call, for one tensor of each call's value."""

    _grad_of_output = True

    def __init__(self, layers: Selection, element: Any = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.gradients: dict[Call, Tensor] = {}
        self.paths: dict[Call, Path] = {}
        self._element = element
        self._edges: list[GradientEdge] = []
        self._attach(layers)

    def _start(self, call: Call) -> None:
        self.calls.append(call)

    def _value(self, call: Call, value: Any) -> Any:
        path = self.paths[call] = element_path(value, self._element, call.layer)
        tensor = get_at(value, path)
        if not (tensor.is_floating_point() and torch.is_grad_enabled()):
            return None
        if tensor.grad_fn is None:  # everything before it is frozen
            tensor = with_attributes(tensor.detach().requires_grad_().clone(), tensor)
        with as_plain_tensors():
            ends = [t for t in (tensor, base_of(tensor)) if t is not None and t.grad_fn is not None]
            self._edges += map(get_gradient_edge, ends)
        return set_at(value, path, tensor)

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Any) -> None:
        if (gradient := get_at(inputs if call.on_input else output, self.paths[call])) is not None:
            self.gradients[call] = gradient

    def backward(self, total: Tensor) -> None:
        edges, self._edges = self._edges, []
        slopes(total, edges)
