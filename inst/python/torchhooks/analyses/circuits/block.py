"""`Block`: one block's values in a recorded pass, and the block run again on other values.

The model's own block is called, with the arguments that it had. So norms, rotary positions, grouped
keys and the user's edits all apply as they do in the model.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...inspection.wiring import BlockParts, no_circuit
from ...modules.call_stack import CallArguments
from ...run.changes import Changes, Replacement
from ...utils.interrupts import checkpoint, interruptible
from ...utils.nested import tensor_paths
from ...utils.tensors import agree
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


def _is_reached(start: Tensor, end: Tensor, avoiding: list[Tensor]) -> bool:
    """Return whether `end` was computed from the leaf `start` by a way that avoids some tensors."""
    seen, waiting = {None, *(tensor.grad_fn for tensor in avoiding)}, [end.grad_fn]
    while waiting:
        if (step := waiting.pop()) is None or step in seen:
            continue
        if getattr(step, "variable", None) is start:
            return True
        seen.add(step)
        waiting += [earlier for earlier, _ in step.next_functions]
    return False


def _has_other_way(start: Tensor, end: Tensor, through: list[Tensor]) -> bool:
    """Return whether `end` depends on `start` other than `through` some tensors.

    A way in the graph may carry nothing, as that of the largest score which a softmax subtracts.
    """
    if not _is_reached(start, end, through):
        return False
    whole, *at_parts = pulled_back(end, [start, *through], end.detach().sin())
    by_part = (
        pulled_back(part, [start], at)[0] for part, at in zip(through, at_parts, strict=True)
    )
    return not agree(whole, sum(by_part, torch.zeros_like(whole)))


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
        self.layers, self.call, self._batch = layers, call, batch

    def other_argument(self, call: CallArguments) -> str | None:
        """Return the name of an argument beside the stream that is not the same in another call."""
        ours, theirs = (dict([*tensor_paths(own.inputs)][1:]) for own in (self.call, call))
        for path in ours | theirs:
            if path not in ours or path not in theirs or not torch.equal(ours[path], theirs[path]):
                return str(path[0])
        return None

    def _with_graph(self, wanted: list[str]) -> tuple[Tensor, dict[str, Tensor]]:
        """Run the block with gradients, and refuse an attention that has other receivers."""
        with torch.enable_grad(), SparseProducts():
            stream = self.values["input"].clone().requires_grad_()
            seen = self.run(stream, [*QKV, "attention", *wanted])
        if _has_other_way(stream, seen["attention"], [seen[part] for part in QKV]):
            raise no_circuit(
                self._batch.model,
                f"'{self.parts.attention}' reads the residual stream not only as queries, keys and "
                "values, but also for a gate or a mask",
            )
        return stream, seen

    @cached_property
    def _checked_head_count(self) -> int:
        return int(self._with_graph([])[1]["query"].shape[1])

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
            layers |= self.layers[part]
            replace |= {address: partial(change, part, address) for address in self.layers[part]}
        with Changes(layers, replace=replace, stop=True) as changes:
            changes.forward(self._batch.model, self._batch, self.call)
        return seen

    def attend(
        self, stream: Tensor, others: Iterable[tuple[Tensor, np.ndarray]], wanted: str
    ) -> Tensor:
        """Return "heads" or "attention", where some receivers read other streams than the rest.

        Each of the `others` comes with a mask [query, key or value; head] of those that read it.
        """
        read: dict[str, Tensor] = {}
        readers = np.zeros((len(QKV), self._checked_head_count), bool)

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
        stream, seen = self._with_graph(["mlp"] if self.parts.mlp else [])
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
