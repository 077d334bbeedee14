"""`Stream`: the residual stream of one batch, recorded block by block."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ...hooks.lifetime import active_edits
from ...inspection.infer_axes import infer_axes
from ...inspection.wiring import BlockParts, no_circuit, wiring_of
from ...run.changes import Changes, Replacement
from ...run.passes import Passes
from ...run.terms import Term
from ...utils.errors import ArgumentError, InputError, ModelError, listing, position
from ...utils.tensors import agree_by_vector, widened
from ...values.selection import Selection, select_layers
from .block import Block
from .head_writer import HeadWriter
from .nodes import QKV, Nodes
from .sparse_products import SparseProducts

_RECORDED = ("input", "heads", "attention", "mlp", "output")


def _put(rows: Tensor) -> Replacement:
    return lambda old: infer_axes(old).from_rows(rows.clone())


def _remainder(total: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `total` less its terms, and how much of each element of that may be rounding.

    One tolerance for the whole tensor would let an edit of one token pass in half precision.
    """
    epsilon = max(torch.finfo(term.dtype).eps for term in (total, *terms))
    total, *terms = map(widened, (total, *terms))
    smallest = torch.finfo(torch.float16).tiny
    return total - sum(terms), 2 * epsilon * (total.abs() + sum(map(abs, terms)) + smallest)


def _layers_of(passes: Passes, wiring: list[BlockParts]) -> list[dict[str, Selection]]:
    """Return each block's layers by part."""
    parts = [*_RECORDED, *QKV]
    by_block = [{p: own.address(p) for p in parts if p != "mlp" or own.mlp} for own in wiring]
    chosen = select_layers(passes.batch.model, [at for own in by_block for at in own.values()])
    by_name = {str(address): {address: module} for address, module in chosen.items()}
    return [{part: by_name[address] for part, address in own.items()} for own in by_block]


class Stream:
    """The blocks of one pass, which making the stream runs.

    `score` makes that pass and gives its `scores`. Without it, the pass ends after the last block.
    With `start`, the first block gets that in place of the input's embeddings. With `by_head`, it
    has `writers` for the blocks' heads.
    """

    def __init__(
        self,
        passes: Passes,
        score: Callable[..., Tensor] | None = None,
        start: Tensor | None = None,
        by_head: bool = False,
    ) -> None:
        self.passes, batch = passes, passes.batch
        wiring = wiring_of(batch.layout)
        layers = _layers_of(passes, wiring)
        first, self._last = layers[0]["input"], layers[-1]["output"]
        recorded = {
            a: m for own in layers for p in own if p in _RECORDED for a, m in own[p].items()
        }
        replace = {} if start is None else dict.fromkeys(first, _put(start))
        self.writers = [HeadWriter() for _ in layers if by_head]
        for writer, own in zip(self.writers, layers, strict=False):
            replace |= dict.fromkeys(own["heads"], writer.begin)
            replace |= dict.fromkeys(own["attention"], writer.end)
        with (
            Changes(recorded, True, replace, stop=score is None) as changes,
            torch.no_grad(),
            SparseProducts() if by_head else nullcontext(),
        ):
            self.scores: Any = (score or Passes.run)(passes, changes=changes)
        keys = {call.layer: call.key for call in changes.calls}
        if absent := [address for address in map(str, recorded) if address not in keys]:
            raise no_circuit(batch.model, f"this batch did not go through {listing(absent)}")
        values = {key: value.tensor for key, value in changes.by_row().items()}
        self.blocks = []
        for parts, own in zip(wiring, layers, strict=True):
            kept = {part: values[keys[parts.address(part)]] for part in own if part in _RECORDED}
            call = changes.arguments[keys[parts.input]]
            self.blocks.append(Block(parts, own, kept, call, batch))
        if start is not None:
            self.blocks[0].values["input"] = start
        self.start, self.end = self.blocks[0].values["input"], self.blocks[-1].values["output"]
        self._skip = passes.pieces_before(keys[wiring[-1].output])

    def nodes(self) -> Nodes:
        wiring = [block.parts for block in self.blocks]
        return Nodes(wiring, (block.values["heads"].shape[1] for block in self.blocks))

    def _remainders(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield what the stream at each block's ends has beyond a sum, and the most rounding."""
        before = self.start
        for block in self.blocks:
            values = block.values
            added = [values[part] for part in ("input", "attention", "mlp") if part in values]
            if any(part.shape != before.shape for part in (*added, values["output"])):
                raise no_circuit(self.passes.batch.model, "its residual stream changes its shape")
            yield block.parts.input, *_remainder(values["input"], [before])
            yield block.parts.output, *_remainder(before := values["output"], added)

    def check(self, other: "Stream | None") -> None:
        """Refuse a stream that is no sum. It may have constants that an `other` has too."""
        batch = self.passes.batch
        if other is not None and other.start.shape != self.start.shape:
            rows = listing(map(position, batch.rows), quote="")
            raise InputError(f"Rows {rows} of `x` and `source` differ in their number of tokens.")
        theirs = other._remainders() if other else repeat(("", torch.zeros(()), torch.zeros(())))
        for (layer, ours, slack), (_, their, their_slack) in zip(self._remainders(), theirs):  # noqa: B905
            if ((ours - their).abs() > slack + their_slack).any():
                raise self._refusal(
                    f"its residual stream at '{layer}' is not the sum of what was added to it",
                    "A norm changes it, as in BERT",
                )

    def check_heads(self, other: "Stream") -> None:
        """Refuse an attention whose change to the `other` stream is not that of its heads."""
        for write, ours, theirs in zip(self.writers, self.blocks, other.blocks, strict=True):
            old, new = ours.values["attention"], theirs.values["attention"]
            written = write(theirs.values["heads"] - ours.values["heads"])
            if not agree_by_vector(new, old + written):
                raise self._refusal(
                    f"'{ours.parts.attention}' is not the sum of its heads' parts",
                    "A norm or a gate comes after them",
                )

    def _refusal(self, why: str, cause: str) -> ModelError:
        model = self.passes.batch.model
        if edited := [layer for edit in active_edits(model) for layer in edit.layers]:
            cause = f"An edit may be the cause; there are edits of {listing(edited)}"
        return no_circuit(model, f"{why}. {cause}")

    def scores_at(self, term: Term, end: Tensor) -> Tensor:
        """Return the rows' scores if the last block gave `end`."""
        for address, module in term.layers.items():
            is_end = module is self.blocks[-1].module and address.part in ("", "output")
            if not is_end and any(module in set(block.module.modules()) for block in self.blocks):
                raise ArgumentError(
                    f"Paths and edges end at the last block's output, and the unit of '{address}' "
                    "comes before that. patch_sweep() without `to` takes it."
                )
        with Changes(self._last, replace=dict.fromkeys(self._last, _put(end))) as changes:
            return term.scores(self.passes, skip=self._skip, changes=changes)[0]

    def gradient_at(self, term: Term, end: Tensor) -> Tensor:
        with torch.enable_grad():
            total = self.scores_at(term, end := end.clone().requires_grad_()).sum()
        if not total.requires_grad:
            raise ArgumentError("`target` must compute a tensor from the output it is given.")
        return torch.autograd.grad(total, end, materialize_grads=True)[0]
