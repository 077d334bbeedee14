"""The decoder's input, for an encoder-decoder model that was given none."""

import torch
from torch import Tensor

from ..core.models import unwrap
from ..core.nested import first_tensor
from ..core.stack import Given, forward_parameters
from ..hub.config import start_token, transformers_config
from ..values.anatomy import watch_trial
from ..values.layout import Layout

_SUPPLIED = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


def _runs(given: Given) -> bool:
    return watch_trial(Layout(given).sample([0]))


def decoder_start(given: Given) -> dict[str, Tensor]:
    """The start token, unless a trial shows that the model builds its decoder's input itself."""
    config = transformers_config(given.module)
    if not getattr(config, "is_encoder_decoder", False):
        return {}
    inputs = given.inputs
    first = first_tensor(inputs)
    takes = "decoder_input_ids" in forward_parameters(unwrap(given.module))
    if not takes or first is None or any(inputs.get(name) is not None for name in _SUPPLIED):
        return {}
    token = start_token(given.module)
    start = {"decoder_input_ids": torch.full((len(first), 1), token, device=first.device)}
    known, kind = Layout(given).findings, ("builds its decoder's input", *inputs)
    if kind not in known:
        if _runs(given):
            known[kind] = True
        elif _runs(given._replace(kwargs=given.kwargs | start)):  # or else the input is at fault
            known[kind] = False
    return {} if known.get(kind) else start
