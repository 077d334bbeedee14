"""`Block`: one block's values in a recorded pass, and the block run again on other values.

The model's own block is called, with the arguments that it had. So norms, rotary positions, grouped
keys and the user's edits all apply as they do in the model.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...inspection.wiring import BlockParts
from ...modules.call_stack import CallArguments
from ...run.changes import Changes, Replacement
from ...utils.interrupts import checkpoint, interruptible
from ...values.address import Address
from ...values.selection import Selection
from ...values.value import LayerTensor
from .nodes import QKV
from .sparse_products import SparseProducts

New = Tensor | Callable[[Tensor], Tensor]
Patch = tuple[Selection, Replacement]


@interruptible
def pulled_back(
    output: Tensor, inputs: list[Tensor], gradient: Tensor, create_graph: bool = False
) -> list[Tensor]:
    """Carry a gradient from `output` back to `inputs`, with zeros where it does not reach."""
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return list(torch.autograd.grad(output, inputs, gradient.to(output.dtype), **options))


def one_head(values: Tensor, head: int) -> Tensor:
    """Return [row, head, ...] with all other heads set to zero."""
    alone = torch.zeros_like(values)
    alone[:, head] = values[:, head]
    return alone


class Block:
    """A block and what it computed. All tensors have their rows first.

    Attributes:
        parts: The addresses of its parts.
        values: Its "input", "heads", "attention", "output" and any "mlp" in the recorded pass.
    """

    def __init__(
        self,
        parts: BlockParts,
        layers: Mapping[str, Selection],
        values: dict[str, Tensor],
        call: CallArguments,
        batch: Batch,
    ) -> None:
        self.parts, self.values, self.module = parts, values, call.module
        self._layers, self._call, self._batch = layers, call, batch

    def run(
        self,
        stream: Tensor,
        wanted: Iterable[str],
        new: Mapping[str, New] | None = None,
        patch: Patch | None = None,
    ) -> dict[str, Tensor]:
        """Run the block on `stream` until it has the `wanted` parts, and return those.

        It goes on from the `new` values of some parts, or what those functions make of the old
        ones. A `patch` of any one layer applies before that.
        """
        checkpoint()
        changed = {"input": stream, **(new or {})}
        seen: dict[str, Tensor] = {}
        layers, patching = ({**patch[0]}, dict.fromkeys(*patch)) if patch else ({}, {})

        def change(part: str, address: Address, old: LayerTensor) -> Tensor:
            value = infer_axes(
                old.with_tensor(patching[address](old)) if address in patching else old
            )
            seen[part] = rows = value.by_row.tensor
            replacement = changed.get(part, rows)
            rows = replacement if isinstance(replacement, Tensor) else replacement(rows)
            return value.from_rows(rows.reshape(seen[part].shape).clone())  # it may be written to

        replace = dict(patching)
        for part in dict.fromkeys((*changed, *wanted)):
            layers |= self._layers[part]
            replace |= {address: partial(change, part, address) for address in self._layers[part]}
        with Changes(layers, replace=replace, stop=True) as changes:
            changes.forward(self._batch.model, self._batch, self._call)
        return seen

    def attend(
        self, stream: Tensor, others: Iterable[tuple[Tensor, np.ndarray]], wanted: str
    ) -> Tensor:
        """Return "heads" or "attention", where some receivers read other streams than the rest.

        Each of the `others` comes with a mask [query, key or value; head] of those that read it.
        """
        read: dict[str, Tensor] = {}
        readers = np.zeros((len(QKV), self.values["heads"].shape[1]), bool)

        def merged(mask: np.ndarray, new: Tensor, old: Tensor) -> Tensor:
            return new.where(torch.tensor(mask, device=new.device)[:, None, None], old)

        for other, masks in others:
            chosen = {part: mask for part, mask in zip(QKV, masks, strict=True) if mask.any()}
            seen = self.run(other, chosen)
            read |= {p: merged(mask, seen[p], read.get(p, seen[p])) for p, mask in chosen.items()}
            readers |= masks
        new = {part: partial(merged, readers[QKV.index(part)], read[part]) for part in read}
        return self.run(stream, [wanted], new)[wanted]

    def mlp(self, shift: Tensor) -> Tensor:
        """Return what the MLP adds if `shift` is added to what it reads."""
        frozen = {"attention": self.values["attention"]}
        return self.run(self.values["input"] + shift, ["mlp"], frozen)["mlp"]

    def gradients(self, at_output: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the gradients at what the receivers read, given that at the block's output.

        They are [row, query, key or value of each head, token, feature], and that of any MLP.
        """
        stream = self.values["input"].clone().requires_grad_()
        wanted = [*QKV, "attention", *(["mlp"] if self.parts.mlp else [])]
        with torch.enable_grad(), SparseProducts():
            seen = self.run(stream, wanted)
        at_mlp, at_attention = None, at_output
        if self.parts.mlp:
            read = stream if self.parts.is_parallel else seen["attention"]
            at_mlp = pulled_back(seen["mlp"], [read], at_output.reshape(seen["mlp"].shape))[0]
            at_attention = at_output if self.parts.is_parallel else at_output + at_mlp
        parts, count = [seen[part] for part in QKV], self.values["heads"].shape[1]
        by_receiver = stream.new_empty(len(stream), len(QKV) * count, *stream.shape[1:])
        for number, gradient in enumerate(pulled_back(seen["attention"], parts, at_attention)):
            for head in range(count):
                alone = pulled_back(parts[number], [stream], one_head(gradient, head))[0]
                by_receiver[:, number * count + head] = alone
        return by_receiver, at_mlp
