"""Path patching: a patch reaches only some receivers, and only directly (Wang et al. 2022)."""

import numpy as np
import torch
from torch import Tensor

from ...inspection.infer_axes import infer_axes
from ...operations.names import ATTENTION_PARTS
from ...run.changes import Changes
from ...run.terms import Term
from ...utils.errors import LayerError
from ...values.address import FEATURES
from ...values.value import Value
from .block import Patch
from .stream import Stream

# What a patch adds to the stream, by its stage: 2n before block n, and 2n + 1 after its attention.
Sent = list[tuple[int, Tensor]]


def _sent_before_blocks(stream: Stream, value: Value, patch: Patch) -> Sent:
    inputs = {at: m for block in stream.blocks for at, m in block.layers["input"].items()}
    with Changes(patch[0] | inputs, True, dict.fromkeys(*patch), stop=True) as changes:
        stream.passes.run(changes=changes)
    keys = {call.layer: call.key for call in changes.calls}
    if changes.calls[0].key != value.key:
        raise LayerError(f"Layer '{value.layer}' comes after every receiver.", value.layer)
    for block in stream.blocks:
        if name := block.other_argument(changes.arguments[keys[block.parts.input]]):
            raise LayerError(
                f"With `to`, '{value.layer}' cannot be swept, as it reaches the blocks as their "
                f"argument `{name}`, and not through the residual stream.",
                value.layer,
            )
    start = infer_axes(changes.values[keys[stream.blocks[0].parts.input]]).by_row.tensor
    return [(0, start - stream.start)]


def _sent(stream: Stream, value: Value, patch: Patch) -> Sent:
    """Return what a patch adds to the stream, with every later attention and MLP held still."""
    module, part = value.origin.module, value.key.site.part or "output"
    owners = [n for n, block in enumerate(stream.blocks) if module in set(block.module.modules())]
    if not owners:
        return _sent_before_blocks(stream, value, patch)
    number, block = owners[0], stream.blocks[owners[0]]
    if module is block.module and part in ("input", "output"):
        shift = value.arrange(patch[1](value) - value.tensor, len(stream.start))
        return [(2 * number + 2 * (part == "output"), shift)]
    if module is block.module and part == FEATURES:
        raise LayerError(
            f"With `to`, the features of a whole block cannot be swept. Sweep '{value.layer}' "
            "without `to`, or put the dictionary on an attention or an MLP.",
            value.layer,
        )
    if part in ATTENTION_PARTS:  # then the block need not run to its end
        attention = block.run(block.values["input"], ["attention"], None, patch)["attention"]
        return [(2 * number + 1 + block.parts.is_parallel, attention - block.values["attention"])]
    held = {name: old for name, old in block.values.items() if name in ("attention", "mlp")}
    seen = block.run(block.values["input"], [*held, "output"], held, patch)
    unpatched = (
        block.run(block.values["input"], ["output"], held) if module is block.module else seen
    )
    if len(owners) > 1 or not torch.equal(seen["output"], unpatched["output"]):
        raise LayerError(
            f"With `to`, '{value.layer}' cannot be swept, as it belongs to no one attention or "
            "MLP. For the residual stream, sweep a block or its ':input'.",
            value.layer,
        )
    stages = {"attention": 2 * number + 1 + block.parts.is_parallel, "mlp": 2 * number + 2}
    return [(stages[part], seen[part] - held[part]) for part in held]


class Paths:
    """The paths from any patch to the receivers `to`, in one batch."""

    def __init__(self, stream: Stream, term: Term, to: list[str]) -> None:
        self._stream, self._term, self._nodes = stream, term, stream.nodes()
        self._chosen = self._nodes.receivers_of(stream.passes.batch.model, to)

    def changes(self, value: Value, patch: Patch) -> Tensor:
        """Return how much a patch of `value` changes each row's score."""
        stream = self._stream
        sent, zeros = _sent(stream, value, patch), torch.zeros_like(stream.start)

        def arriving(stage: int) -> Tensor:
            return sum((shift for sent_at, shift in sent if sent_at <= stage), zeros)

        shift = zeros  # of the stream itself, by the receivers so far and what follows from them
        for number, (block, nodes) in enumerate(
            zip(stream.blocks, self._nodes.blocks, strict=True)
        ):
            old, heads = block.values, self._chosen[nodes.qkv].reshape(3, -1)
            to_heads = arriving(2 * number) if heads.any() else zeros
            is_receiver = nodes.mlp_input is not None and self._chosen[nodes.mlp_input]
            to_mlp = arriving(2 * number + 1) if is_receiver else zeros
            if to_heads.any() or to_mlp.any():
                readers: list[tuple[Tensor, np.ndarray]] = [
                    (old["input"] + shift + to_heads, heads)
                ]
                added = (
                    block.attend(old["input"] + shift, readers[: int(heads.any())], "attention")
                    - old["attention"]
                )
                to_mlp = to_mlp + (shift if block.parts.is_parallel else shift + added)
                shift = shift + added + (block.mlp(to_mlp) - old["mlp"] if "mlp" in old else 0)
            elif shift is not zeros:
                shift = block.run(old["input"] + shift, ["output"])["output"] - old["output"]
        to_output = arriving(2 * len(stream.blocks)) if self._chosen[-1] else zeros
        return stream.scores_at(self._term, stream.end + shift + to_output) - stream.scores[0]
