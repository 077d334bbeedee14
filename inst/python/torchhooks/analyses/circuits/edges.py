"""`edge_attribution`: every edge's effect on a score, estimated from gradients.

An edge's effect is its sender's change times the gradient at what its receiver reads (Syed et al.
2023; Hanna et al. 2024). The gradient is carried back one block at a time, so only that block's
graph is held.
"""

from typing import Any

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...run.targets import Target
from ...run.terms import Term
from ...utils.errors import check_count
from ...utils.means import standard_errors
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.tensors import widened
from ...utils.types import ArrayLike, Input, Model
from ...values.results import Table
from .nodes import Nodes
from .paired_job import PairedJob
from .stream import Stream


def _changes(own: Stream, source: Stream, nodes: Nodes) -> Tensor:
    """Return the change of each sender's output in the source, as [row, sender, value]."""
    start = widened(own.start)
    changes = start.new_empty(len(start), len(nodes.senders), *start.shape[1:])
    changes[:, 0] = source.start - start
    blocks = zip(own.blocks, source.blocks, source.writers, nodes.blocks, strict=True)
    for block, other, write, places in blocks:
        heads = other.values["heads"] - block.values["heads"]
        for head in range(places.head_count):
            changes[:, places.heads.start + head] = write(heads, head)
        if places.mlp is not None:
            changes[:, places.mlp] = other.values["mlp"] - block.values["mlp"]
    return changes.flatten(2)


def _effects(stream: Stream, gradient: Tensor, changes: Tensor, nodes: Nodes) -> Tensor:
    """Return the effects [row, edge], from the `gradient` at the end of a stream."""

    def of_edges(receiver: int, gradients: Tensor) -> Tensor:
        senders = changes[:, : nodes.reach[receiver]]
        return (gradients.flatten(2).to(changes.dtype) @ senders.mT).flatten(1)

    gradient = widened(gradient)
    effects = [of_edges(-1, gradient[:, None])]
    for block, places in zip(stream.blocks[::-1], nodes.blocks[::-1], strict=True):
        at_heads, at_mlp = block.gradients(gradient)
        if at_mlp is not None and places.mlp_input is not None:
            effects.append(of_edges(places.mlp_input, at_mlp[:, None]))
            gradient = gradient + at_mlp
        effects.append(of_edges(places.qkv.start, at_heads))
        gradient = gradient + at_heads.sum(1, dtype=gradient.dtype)
    return torch.cat(effects[::-1], 1).cpu().double()


class _Edges(PairedJob):
    """The job that sums the rows' effects and their squares."""

    steps = 1
    max_bytes: float | None = None
    nodes: Nodes
    _sums: Any = 0

    def _of_term(self, batch: Batch, term: Term) -> Tensor:
        own, source = self.streams(batch, term, score_source=False)
        self.nodes = nodes = own.nodes()
        edges, held = sum(nodes.reach), len(nodes.senders) * widened(own.start).nbytes
        check_fits(edges * BYTES_PER_LINE, self.max_bytes, "The model has too many edges.")
        check_fits(held + 24 * edges * len(own.start), self.max_bytes, "Lower `batch_size`.")
        changes = _changes(own, source, nodes)
        start = source.start
        del source  # whose values are no longer needed
        total = _effects(own, own.gradient_at(term, own.end), changes, nodes)
        for step in range(1, self.steps):
            between = Stream(own.passes, start=start.lerp(own.start, step / self.steps))
            total += _effects(between, own.gradient_at(term, between.end), changes, nodes)
        return total / self.steps

    def run(self, batch: Batch) -> None:
        effects: Any = sum(sign * self._of_term(batch, term) for sign, term in self.score.terms)
        self._sums = self._sums + torch.stack([effects.sum(0), effects.square().sum(0)])

    def table(self) -> Table[dict[str, Any]]:
        rows, (sums, squares) = self.inputs.size or 1, self._sums
        columns = (
            self.nodes.edges(),
            (sums / rows).tolist(),
            standard_errors(sums, squares, rows).tolist(),
        )
        lines = [
            {"from": sender, "to": receiver, "effect": effect, "se": se}
            for (sender, receiver), effect, se in zip(*columns, strict=True)
        ]
        order = sums.abs().argsort(descending=True, stable=True).tolist()
        return Table((lines[place] for place in order), rows=rows, steps=self.steps)


def edge_attribution(
    model: Model,
    x: Input,
    source: Input,
    target: Target | None,
    steps: int = 1,
    positions: ArrayLike | None = None,
    batch_size: int = 16,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Table[dict[str, Any]]:
    """Estimate what patching each edge of a transformer alone would do to a score.

    An edge leads from "input", a head such as "L9H6" or an MLP such as "L9MLP" to a later MLP, to
    "output", or to a head's queries, keys or values, such as "L10H7.q". These names count from 0.

    Args:
        model: A transformer whose residual stream is the sum of what its heads and MLPs add.
        x: The input whose score is explained.
        source: The input whose values the edges would carry: a row for each row of `x`, or a single
            one. Each must have as many tokens as its partner.
        target: The score, as in `patch_sweep`.
        steps: At how many points the gradient is taken, on the way from the embeddings of `source`
            to those of `x`. The last is `x` itself. About five give better circuits than one.
        positions: Where the score is read, as in `patch_sweep`.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.

    Returns:
        A table with a dictionary for each edge, the strongest first: `from`, `to`, `effect` (the
        estimated change in the mean score on `x`) and `se` (its standard error over the rows).

    >>> target = versus(" Italy", " France")
    >>> edges = edge_attribution(gpt2, "The city of Rome is in", "The city of Paris is in", target)
    >>> len(edges), list(edges[0])
    (7588, ['from', 'to', 'effect', 'se'])
    """
    job = _Edges(model, x, source, target, positions)
    job.steps, job.max_bytes = check_count(steps, "steps"), max_bytes
    if job.steps == 1:
        job.score.check_has_gradient()
    job.run_all(batch_size, progress)
    return job.table()
