"""`transformer_parts`: the address of each part of each block."""

from typing import NamedTuple

from ...hooks.silence import NO_ATTENTION_HINT
from ...inputs.made_up import first_pass
from ...inspection.blocks import parts_in
from ...modules.models import as_module, type_name
from ...utils.errors import CaptureError, position
from ...utils.types import Input, Model
from ...values.results import Table


class Part(NamedTuple):
    """One part of a transformer's block, as `transformer_parts` gives it.

    Attributes:
        block: The block's number, from 0.
        part: Which part it is. "block_input" and "block_output" are the residual stream, and
            "attention" and "mlp" are what those add to it. "pattern" is the attention's weights,
            "heads" is each head's mixed values, and "neurons" is what enters the MLP's last
            projection.
        layer: The part's address, which can be passed as `layers`.
    """

    block: int
    part: str
    layer: str


def transformer_parts(model: Model, x: Input | None = None) -> Table[Part]:
    """Return the address of each part of each block that has attention.

    Args:
        model: A module or a fastai Learner.
        x: An input, of which only the first batch is used, in a dry run. By default, a row is made
            up.

    Returns:
        A table of `Part`, whose help lists the parts.

    >>> [part.layer for part in transformer_parts(gpt2) if part.part == "neurons"][0]
    'transformer.h.0.mlp.act'
    """
    parts = parts_in(first_pass(model, x, 2))
    if not parts:
        raise CaptureError(
            f"No attention was found in {type_name(as_module(model))} ({NO_ATTENTION_HINT})."
        )
    numbers = {block: n for n, block in enumerate(dict.fromkeys(part[0] for part in parts))}
    return Table(Part(position(numbers[block]), part, layer) for block, part, layer in parts)
