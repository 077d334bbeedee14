"""The decoder's input, for an encoder-decoder model that was given none."""

import torch
from torch import Tensor

from ..hub.config import start_token, transformers_config
from ..inspection.facts import Fact, found_fact, remembered, stated_fact
from ..inspection.watching import runs
from ..modules.call_stack import CallArguments, forward_parameters
from ..modules.models import unwrap
from ..utils.nested import tensors
from ..values.layout import Layout

_SUPPLIED = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


@remembered()
def _fails_without_start(layout: Layout) -> bool | None:
    """Return whether a dry run needs a start token, or None if it fails even with one."""
    sample = layout.few_rows()
    if runs(sample):
        return False
    if runs(Layout(CallArguments(sample.model, sample.args, sample.kwargs | _start(sample)))):
        return True
    layout.cache.assume("The model refused a dry run, so its decoder got a start token.")
    return None


def _start(layout: Layout) -> dict[str, Tensor]:
    first = tensors(layout.inputs)[0]
    ids = torch.full((len(first), 1), start_token(layout.model), device=first.device)
    return {"decoder_input_ids": ids}


def needs_decoder_start(call: CallArguments) -> Fact:
    """Find out whether the model has a decoder that is given no input and builds none itself."""
    name = "needs_decoder_start"
    model, inputs = unwrap(call.module), call.inputs
    has_decoder = getattr(transformers_config(model), "is_encoder_decoder", False)
    if not has_decoder or "decoder_input_ids" not in forward_parameters(model):
        return Fact(name, False, "It is no encoder-decoder.")
    if not tensors(inputs) or any(inputs.get(argument) is not None for argument in _SUPPLIED):
        return Fact(name, False, "The decoder is given its input.")
    evidence = "Without a start token, it", "fails.", "builds its decoder's input itself."
    return stated_fact(model, name) or found_fact(
        name, _fails_without_start(Layout(call)), *evidence
    )


def decoder_start(call: CallArguments) -> dict[str, Tensor]:
    """Return the keyword argument that starts the decoder, or no argument if it needs none."""
    return {} if needs_decoder_start(call).value is False else _start(Layout(call))
