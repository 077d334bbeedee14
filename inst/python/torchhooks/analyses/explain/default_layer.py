"""The layer at which a class map is taken if the user names none."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...hooks.lifetime import unobserved
from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...modules.layers import is_leaf
from ...modules.outputs import scores_of
from ...run.changes import Changes
from ...utils.errors import ArgumentError, CaptureError, ShapeError
from ...utils.private import Convolution
from ...values.address import Address, names_of
from ...values.selection import Selection, select_layers
from ...values.value import Value

Arranger = Callable[[Value], Tensor | None]  # gives a value as maps, or None if it is none


def _is_candidate(module: nn.Module) -> bool:
    """Return whether a module has weights, and is no mere projection inside a block."""
    ranks = [parameter.ndim for parameter in module.parameters()]
    is_projection = (
        is_leaf(module) and 2 in ranks and not isinstance(module, Convolution | nn.RNNBase)
    )
    return bool(ranks) and not is_projection


def default_layer(batch: Batch, as_maps: Arranger) -> tuple[str, Selection]:
    """Return the last layer with weights that gives maps on which the prediction depends.

    In a vision transformer that reads its class token, the patches matter only up to the last
    attention, so that is the last block's first norm. A bare convolution gets its activation too.
    """
    layers, row = (
        select_layers(batch.model, None if is_leaf(batch.model) else "**"),
        batch.copy(0, 1),
    )
    with unobserved(batch.model), Changes(layers, grad=True) as changes:
        scores = scores_of(changes.forward(row.model, row)).flatten()
        # Unequal weights, since probabilities have a constant sum.
        changes.backward(scores @ torch.linspace(1, 2, len(scores)).to(scores))
    calls = [call for call in changes.calls if call.key in changes.gradients]
    for place, call in reversed(list(enumerate(calls))):
        gradient = changes.gradients[call.key]
        try:
            maps = as_maps(infer_axes(gradient)) if _is_candidate(call.module) else None
        except (ShapeError, CaptureError):
            continue
        # A single channel is a gate on other maps, such as a spatial attention.
        is_gate = maps is not None and maps.shape[1] == 1 and place > 0
        if maps is None or is_gate or math.prod(maps.shape[2:]) == 1 or not maps.any():
            continue
        for later in calls[place + 1 :] if is_leaf(call.module) else ():
            is_alike = changes.gradients[later.key].tensor.shape == gradient.tensor.shape
            if not is_alike or any(True for _ in later.module.parameters()):
                break
            call = later
        name = names_of([each.key for each in changes.calls], layers)[call.key]
        return name, {Address(*call.key.site, call.key.call): call.module}
    raise ArgumentError(
        "No layer was found that gives feature maps or patch tokens on which the prediction "
        "depends. Name one as `layer`, or use attribution()."
    )
