"""Why a hooked layer gave nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..core.errors import CaptureError, listing, warn
from ..core.layers import ROOT, is_container
from ..core.models import given_module, is_model, wrapped_module

NOT_RUN = "the model has not run since it was hooked or reset, or its forward pass skips this layer"
SKIPPED = "the latest forward pass did not call it"
PAUSED = "the hook is paused"
NO_BACKWARD = (
    "no backward pass has reached it (gradients need a call of backward(), and a parameter or "
    "input at or before the layer that requires them)"
)
_COMPILED = (
    "the model is compiled, and code compiled before a hook was added skips it; use run_model(), "
    "or hook the model before its first call"
)
_GRAPH = "the model is a traced or exported graph, which does not call its layers; use the original"
_OUT_PROJ = (
    "MultiheadAttention uses the weights of its out_proj without calling it; hook the attention "
    "module, whose first output is the same value"
)
_CONTAINER = "it is a container that is never called; hook its members"


def structural_causes(model: Any, layers: Mapping[str, nn.Module]) -> dict[str, str]:
    """The layers that are likely to stay silent because of how the model is built."""
    causes: dict[int, str] = {}
    for module in given_module(model).modules() if is_model(model) else ():
        compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
        if compiled or isinstance(module, torch.fx.GraphModule):
            inside = (wrapped_module(module) or module).modules()
            causes.update(dict.fromkeys(map(id, inside), _COMPILED if compiled else _GRAPH))
    for module in layers.values():
        if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
            causes[id(module)] = _OUT_PROJ
        elif is_container(module):
            causes[id(module)] = _CONTAINER
    return {n: causes[id(m)] for n, m in layers.items() if id(m) in causes and n != ROOT}


def unheard(
    layers: Iterable[str], heard: Iterable[str], known: Mapping[str, str], otherwise: str
) -> dict[str, str]:
    """A cause for each layer that is not among those heard from."""
    spoke = set(heard)
    return {layer: known.get(layer, otherwise) for layer in layers if layer not in spoke}


def report_silent(causes: Mapping[str, str], fatal: bool) -> None:
    by_cause = defaultdict(list)
    for layer, cause in causes.items():
        by_cause[cause].append(layer)
    message = " ".join(
        f"Nothing was captured from {listing(layers)}: {cause}."
        for cause, layers in by_cause.items()
    )
    if fatal:
        raise CaptureError(message or "No layer is hooked.", next(iter(causes), None))
    if causes:
        warn("silent_layer", message)
