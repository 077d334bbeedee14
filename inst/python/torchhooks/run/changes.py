"""The one way to run with changes: keep layers' values, replace them, take gradients, or stop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.utils.rnn import PackedSequence

from ..hooks.call import Call
from ..hooks.gradient_hooks import with_attributes
from ..inspection.infer_axes import infer_axes
from ..modules.call_stack import CallArguments, StopPass
from ..utils.interrupts import interruptible
from ..utils.nested import Path, get_at, set_at
from ..utils.private import as_plain_tensors, base_of, in_backward
from ..utils.tensors import dense
from ..utils.types import Element, Nested
from ..values.address import Address, Key
from ..values.by_row import RowValue
from ..values.selection import Selection
from ..values.value import LayerTensor
from .loop import JobWatcher

Replacement = Callable[[LayerTensor], Tensor]


@interruptible
def gradients_of(total: Tensor, at: Sequence[Any]) -> Sequence[Tensor | None]:
    """Return the gradients of `total` at tensors or their edges, with None for unused ones."""
    if not (at and total.requires_grad):
        return [None] * len(at)
    return torch.autograd.grad(total, at, allow_unused=True)


class Changes(JobWatcher):
    """A watcher that changes what happens at some `layers`, in the passes that `forward` makes.

        with Changes(layers, keep=True, grad=True) as changes:
            changes.backward(score(changes.forward(model, batch)))
        changes.values, changes.gradients

    `replace` has a function for some of the addresses, whose result the model goes on with. With
    `keep`, `values` has a copy of what each call gave. With `grad`, `backward` fills `gradients`,
    and writes to no `.grad`. With `stop`, the pass ends once every layer has been reached.

    All that happens after the user's edits, and after plain torch hooks too unless `as_edit`.
    """

    def __init__(
        self,
        layers: Selection,
        keep: bool = False,
        replace: Mapping[Address, Replacement] | None = None,
        grad: bool = False,
        stop: bool = False,
        as_edit: bool = False,
        element: Element = None,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.values: dict[Key, LayerTensor] = {}
        self.gradients: dict[Key, LayerTensor] = {}
        self.arguments: dict[Key, CallArguments] = {}  # of the calls whose input is kept
        self.packings: dict[Key, PackedSequence] = {}  # of which a value is the data
        self._keep, self._stop = keep, stop
        self._grad_of_output = grad
        self._edits = as_edit
        self._replace = {str(address): function for address, function in (replace or {}).items()}
        self._element = element
        self._paths: dict[Key, Path] = {}
        self._edges: list[GradientEdge] = []
        self._attach(layers)

    @property
    def _joins_graph(self) -> bool:
        return self._grad_of_output or bool(self._replace)

    def _value(self, call: Call, whole: Nested) -> Nested:
        value = call.value(whole, self._element)
        tensor = self._replace[call.layer](value) if call.layer in self._replace else value.tensor
        if self._grad_of_output and tensor.is_floating_point() and torch.is_grad_enabled():
            tensor = self._in_graph(tensor)
        if not in_backward():  # in which a checkpoint recomputes
            self._note(call, value, get_at(whole, value.path[:-1]))
        if tensor is value.tensor:
            return None
        return set_at(whole, value.path, with_attributes(tensor, value.tensor))

    def _note(self, call: Call, value: LayerTensor, holder: Nested) -> None:
        self.calls.append(call)
        self._paths[call.key] = value.path
        if self._keep:
            self.values[call.key] = value.with_tensor(dense(value.tensor).clone())
        if self._keep and call.on_input:
            self.arguments[call.key] = CallArguments(call.module, call.args, call.kwargs)
        if isinstance(holder, PackedSequence):
            self.packings[call.key] = holder
        if self._stop and len(self._paths) == len(self._selection):
            raise StopPass

    def _in_graph(self, tensor: Tensor) -> Tensor:
        """Return the tensor as part of the graph, and note the edges that `backward` must reach."""
        if tensor.grad_fn is None:  # everything before it is frozen
            tensor = tensor.detach().requires_grad_().clone()
        with as_plain_tensors():
            ends = [t for t in (tensor, base_of(tensor)) if t is not None and t.grad_fn is not None]
            self._edges += map(get_gradient_edge, ends)
        return tensor

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Nested) -> None:
        path = self._paths[call.key]
        if (gradient := get_at(inputs if call.on_input else output, path)) is not None:
            self.gradients[call.key] = LayerTensor(call.origin(), path, dense(gradient))

    def by_row(self) -> dict[Key, RowValue]:
        """Return the kept values, with their rows first."""
        return {key: infer_axes(value).by_row for key, value in self.values.items()}

    def backward(self, total: Tensor) -> None:
        """Fill `gradients` with those of `total`."""
        edges, self._edges = self._edges, []
        gradients_of(total, edges)
