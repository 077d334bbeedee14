"""A backward pass that reaches chosen layers and writes to no `.grad`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..core.nested import element_path, get_at, set_at
from ..hooks.call import Call
from ..hooks.probe import with_attributes
from ..hooks.watcher import Watcher


class OutputGradients(Watcher):
    """Collects `gradients` by call, for one tensor of each call's output."""

    _grad_of_output = True

    def __init__(self, layers: dict[str, nn.Module], element: Any = None) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.gradients: dict[Call, Tensor] = {}
        self._element = element
        self._paths: dict[Call, tuple[Any, ...]] = {}
        self._edges: list[GradientEdge] = []
        self._attach(layers)

    def _start(self, call: Call) -> None:
        self.calls.append(call)

    def _finish(self, call: Call, output: Any) -> Any:
        path = self._paths[call] = element_path(output, self._element, call.layer)
        tensor = get_at(output, path)
        if not (tensor.is_floating_point() and torch.is_grad_enabled()):
            return None
        if tensor.grad_fn is None:  # everything before it is frozen
            tensor = with_attributes(tensor.detach().requires_grad_().clone(), tensor)
        with torch._C.DisableTorchFunctionSubclass():
            ends = [t for t in (tensor, tensor._base) if t is not None and t.grad_fn is not None]
            self._edges += map(get_gradient_edge, ends)
        return set_at(output, path, tensor)

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Any) -> None:
        if (gradient := get_at(output, self._paths[call])) is not None:
            self.gradients[call] = gradient

    def backward(self, total: Tensor) -> None:
        edges, self._edges = self._edges, []
        if edges and total.requires_grad:
            torch.autograd.grad(total, edges, allow_unused=True)
