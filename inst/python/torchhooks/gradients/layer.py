"""`layer_gradients`: how each row's score depends on each layer's output."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import CaptureError, check_count
from ..core.guard import looking
from ..core.layers import Layers, by_call, select_layers
from ..core.models import as_module
from ..core.nested import get_at
from ..core.padding import join_rows
from ..core.tensors import dense
from ..hooks import silence
from ..hooks.call import Call
from ..run.batch import Batch
from ..run.inputs import source_for
from ..run.loop import forward
from .backward import OutputGradients
from .targets import Target

_NO_PATH = "the target does not depend on it through differentiable operations"


class _WithValues(OutputGradients):
    def _finish(self, call: Call, output: Any) -> Any:
        replacement = super()._finish(call, output)
        call.note = dense(get_at(output, self._paths[call])).clone()
        return replacement


def _differentiable(tensor: Tensor) -> Tensor:
    """On a frozen model, a graph from the input on spares the layers a copy of their own."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    return tensor.detach().requires_grad_().clone()


def explain(
    model: nn.Module,
    layers: dict[str, nn.Module],
    batch: Batch,
    target: Target,
    element: Any,
    with_values: bool = False,
) -> dict[str, tuple[Tensor | None, Tensor]]:
    """The value, if asked for, and the gradient of each call that the target depends on."""
    with (_WithValues if with_values else OutputGradients)(layers, element) as watcher:
        output = forward(model, batch.mapped(_differentiable))
        watcher.backward(target.total(output, batch))
    calls = by_call({call.key: call for call in watcher.calls})
    causes = silence.structural_causes(None, layers)
    called = {call.layer for call in watcher.calls}
    silent = silence.unheard(layers, called, causes, silence.SKIPPED)
    silent |= {name: _NO_PATH for name, call in calls.items() if call not in watcher.gradients}
    silence.report_silent(silent, fatal=not watcher.gradients)
    return {
        name: (call.note, dense(watcher.gradients[call]))
        for name, call in calls.items()
        if call in watcher.gradients
    }


def layer_gradients(
    model: Any,
    x: Any,
    layers: Layers = None,
    target: Any = None,
    batch_size: int | None = None,
    element: Any = None,
) -> dict[str, Tensor]:
    """The gradient of each row's target score at each layer's output.

    `target` is a class index or label (one, or one per row), a function of the output, or None
    for the predicted class.
    """
    selected = select_layers(as_module(model), layers)
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    source = source_for(model, x)
    aim = Target(target, model, source.size)
    with looking(source.model, grad=True):
        found = [
            explain(source.model, selected, b, aim, element) for b in source.batches(batch_size)
        ]
    if any(each.keys() != found[0].keys() for each in found):
        raise CaptureError("The batches called different layers. Leave out `batch_size`.")
    return {name: join_rows([each[name][1].cpu() for each in found]) for name in found[0]}
