"""The base of jobs that take the gradients of a target at some layers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..hooks import silence
from ..inputs.batch import Batch
from ..inspection.infer_axes import infer_axes
from ..utils.types import Element
from ..values.address import Key, names_of
from ..values.selection import Selection
from ..values.value import Value
from .changes import Changes
from .loop import Job
from .targets import Target

_NO_PATH = "the target does not depend on it through differentiable operations"


class Explained(NamedTuple):
    """The target's gradient at one call of a layer."""

    gradient: Value
    value: Tensor | None  # if the job keeps it
    packing: PackedSequence | None  # of which the tensor is the data


def _differentiable(tensor: Tensor) -> Tensor:
    """Return a copy of a floating-point input that requires gradients.

    On a frozen model, a graph from the input on spares the layers a copy of their own.
    """
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    return tensor.detach().requires_grad_().clone()


class TargetGradients(Job):
    """The base of jobs that work on the gradients of a target."""

    keeps_values = False

    def __init__(self, layers: Selection, target: Target, element: Element = None) -> None:
        self.layers, self.target, self._element = layers, target, element
        self.reads_elements = element is not None
        self.reads, self.addresses = [*layers.values(), target.module], list(layers)
        self._called: dict[Key, bool] = {}  # whether a gradient has reached it

    def explain(self, batch: Batch) -> Iterator[Explained]:
        """Yield the gradient at each call that the target depends on."""
        batch = batch.mapped(_differentiable)
        with Changes(self.layers, self.keeps_values, grad=True, element=self._element) as changes:
            changes.backward(self.target.total(changes.forward(batch.model, batch), batch))
        for key in (call.key for call in sorted(changes.calls, key=lambda call: call.order)):
            self._called[key] = self._called.get(key, False) or key in changes.gradients
            if key in changes.gradients:
                value = changes.values[key].tensor if self.keeps_values else None
                yield Explained(
                    infer_axes(changes.gradients[key]), value, changes.packings.get(key)
                )

    def names(self) -> dict[Key, str]:
        return names_of(self._called, self.layers)

    def report_silent(self) -> None:
        causes = silence.structural_causes(None, self.layers)
        silent = silence.unheard(self.layers, self._called, causes, silence.SKIPPED)
        silent |= {name: _NO_PATH for key, name in self.names().items() if not self._called[key]}
        silence.report_silent(silent, fatal=not any(self._called.values()))
