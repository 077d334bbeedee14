"""The reasons why a hooked layer gave nothing, and the messages that tell them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from ..modules.layers import ROOT, is_container
from ..modules.models import given_module, is_model, wrapped_module
from ..operations.names import ATTENTION_PARTS
from ..utils.errors import CaptureError, listing, warn
from ..utils.private import COMPILED_CALL, COMPILED_CHILD, own_modules
from ..utils.types import Model
from ..values.address import FEATURES, Address, Key
from ..values.selection import Selection

NOT_RUN = "the model has not run since it was hooked or reset, or its forward pass skips this layer"
SKIPPED = "the latest forward pass did not call it"
NOT_CALLED = "the model's forward pass does not call it"
PAUSED = "the hook is paused"
NO_BACKWARD = (
    "no backward pass has reached it (gradients need a call of backward(), and a parameter or "
    "input at or before the layer that requires them)"
)
NOT_TRAINING = "no pass in training mode has called it; see `training_only`"
_COMPILED = (
    "the model is compiled, and code compiled before a hook was added skips it; use run_model(), "
    "or hook the model before its first call"
)
_GRAPH = "the model is a traced or exported graph, which does not call its layers; use the original"
_OUT_PROJ = (
    "MultiheadAttention uses the weights of its out_proj without calling it; hook the attention "
    "module, whose first output is the same value"
)
_NO_OPERATION = "the layer's own forward has no such operation (find_ops() lists those it has)"
NO_ATTENTION_HINT = (
    'for flash or flex attention, load the model with `attn_implementation = "sdpa"`; for other '
    "kinds, find_ops() lists the steps"
)
_NO_ATTENTION = f"no softmax in it multiplies values ({NO_ATTENTION_HINT})"
_CONTAINER = "it is a container that is never called; hook its members"


def structural_causes(model: Model | None, layers: Selection) -> dict[str, str]:
    """Return a cause for each layer that is likely to stay silent by how the model is built."""
    causes: dict[int, str] = {}
    for module in given_module(model).modules() if is_model(model) else ():
        compiled = COMPILED_CHILD in own_modules(module) or vars(module).get(COMPILED_CALL)
        if compiled or isinstance(module, torch.fx.GraphModule):
            inside = (wrapped_module(module) or module).modules()
            causes.update(dict.fromkeys(map(id, inside), _COMPILED if compiled else _GRAPH))
    for module in layers.values():
        if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
            causes[id(module)] = _OUT_PROJ
        elif is_container(module):
            causes[id(module)] = _CONTAINER
    return {str(a): causes[id(m)] for a, m in layers.items() if id(m) in causes and a.path != ROOT}


def unheard(
    addresses: Iterable[Address], heard: Iterable[Key], causes: Mapping[str, str], otherwise: str
) -> dict[str, str]:
    """Return a cause for each address that none of the keys belongs to.

    It is the one in `causes` if there is one, and else `otherwise`.
    """
    called = {Address(*key.site, call) for key in heard for call in (None, key.call)}
    return {
        str(address): causes.get(str(address)) or or_too_rarely(address, otherwise)
        for address in addresses
        if address not in called
    }


def or_too_rarely(address: Address, cause: str) -> str:
    """Add to a cause that the address may name a missing operation, or too late a call."""
    if address.site.is_inside and cause != NOT_TRAINING:
        cause += f", or {_NO_ATTENTION if address.part in ATTENTION_PARTS else _NO_OPERATION}"
    if address.part == FEATURES:
        cause += ", or its dictionary was removed or paused"
    return f"{cause}, or not {address.call + 1} times in a pass" if address.call else cause


def by_cause(sentence: str, causes: Mapping[str, str]) -> str:
    """Write `sentence` once for each cause, with that cause's layers in its braces."""
    layers = defaultdict(list)
    for layer, cause in causes.items():
        layers[cause].append(layer)
    return " ".join(
        f"{sentence.format(listing(names))}: {cause}." for cause, names in layers.items()
    )


def report_silent(causes: Mapping[str, str], fatal: bool) -> None:
    """Warn of the layers that gave nothing, or raise an error if that is `fatal`."""
    message = by_cause("Nothing was captured from {}", causes)
    if fatal:
        raise CaptureError(message or "No layer is hooked.", next(iter(causes), None))
    if causes:
        warn("silent_layer", message)
