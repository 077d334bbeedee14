"""`transformer_parts`: the address of each part of each block."""

from typing import Any, NamedTuple

from ...hooks.silence import NO_ATTENTION_HINT
from ...inputs.made_up import first_pass
from ...inspection.block_parts import parts_in
from ...modules.models import as_module, type_name
from ...utils.errors import CaptureError, position
from ...values.results import Table


class Part(NamedTuple):
    block: int
    part: str
    layer: str


def transformer_parts(model: Any, x: Any = None) -> Table[Part]:
    """The address of each part of each block that has attention.

    >>> [part.layer for part in transformer_parts(gpt2) if part.part == "neurons"][0]
    'transformer.h.0.mlp.act'

    "attention" and "mlp" are what those add to the residual stream, and "neurons" is what enters
    the MLP's last projection.
    """
    parts = parts_in(first_pass(model, x, 2))
    if not parts:
        raise CaptureError(
            f"No attention was found in {type_name(as_module(model))} ({NO_ATTENTION_HINT})."
        )
    numbers = {block: n for n, block in enumerate(dict.fromkeys(part[0] for part in parts))}
    return Table(Part(position(numbers[block]), part, layer) for block, part, layer in parts)
