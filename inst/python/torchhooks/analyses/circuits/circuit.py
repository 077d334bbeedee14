"""`circuit_score`: the model's score with only some of its edges.

The source's pass is the starting point. A receiver reads the source's stream, plus how far each
sender of a kept edge has moved from its value there.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...run.targets import Target
from ...run.terms import Term
from ...utils.errors import ArgumentError, InputError, check_count, counted
from ...utils.memory import check_fits
from ...utils.tensors import agree, as_vector, widened
from ...utils.types import ArrayLike, Input, Model
from ...values.results import Table
from .donors import gap_between
from .nodes import Nodes
from .paired_job import PairedJob
from .stream import Stream


class CircuitScore(NamedTuple):
    """The score of one circuit, as `circuit_score` lists it.

    Attributes:
        n: The number of its edges.
        score: The mean score on `x`, with all other edges carrying their values from `source`.
        kept: How far that is from the score of `source` (0) to that of `x` (1), or NaN if those are
            equal.
        kept_se: The standard error of `kept` over the rows.
    """

    n: int
    score: float
    kept: float
    kept_se: float


def _ranked(edges: Any, needs_effects: bool) -> list[tuple[str, str]]:
    """Return each edge's sender and receiver, the strongest first."""
    if not isinstance(edges, Mapping) and not hasattr(edges, "iloc"):
        lines = list(edges) if isinstance(edges, Iterable) else [edges]
        if not all(isinstance(line, Mapping) for line in lines):
            raise ArgumentError("`edges` must be a table with the columns `from` and `to`.")
        names = [name for name in ("from", "to", "effect") if all(name in line for line in lines)]
        edges = {name: [line[name] for line in lines] for name in names}
    if "from" not in edges or "to" not in edges or len(edges["from"]) != len(edges["to"]):
        raise ArgumentError("`edges` must be a table with the columns `from` and `to`.")
    pairs = list(zip(map(str, edges["from"]), map(str, edges["to"]), strict=True))
    if not needs_effects:
        return pairs
    effects = np.asarray(edges.get("effect", np.nan), float)
    if effects.shape != (len(pairs),) or np.isnan(effects).any():
        raise ArgumentError("`n` takes the strongest edges, so each needs an `effect`.")
    return [pairs[place] for place in np.argsort(-np.abs(effects), kind="stable")]


def _pruned(kept: np.ndarray, nodes: Nodes) -> np.ndarray:
    """Drop from the mask [receiver, sender] the edges that are on no path from input to output."""
    owners = np.array(
        [nodes.senders.index(name.partition(".")[0]) for name in nodes.receivers[:-1]]
    )
    kept = kept.copy()
    for sender in range(1, len(nodes.senders)):
        kept[:, sender] &= kept[:-1][owners == sender].any()
    for sender in range(len(nodes.senders) - 1, 0, -1):
        kept[:-1][owners == sender] &= kept[:, sender].any()
    return kept


class _Circuit:
    """The runner of circuits on one batch."""

    def __init__(self, own: Stream, source: Stream, nodes: Nodes) -> None:
        self._source, self._nodes = source, nodes
        start = widened(own.start)
        self._moves = start.new_zeros(len(nodes.senders), *start.shape)  # from the source's values
        self._moves[0] = start - source.start

    def _shift(self, senders: np.ndarray) -> Tensor:
        count = int(np.flatnonzero(senders).max(initial=0)) + 1
        weights = torch.tensor(senders[:count]).to(self._moves)
        return torch.tensordot(weights, self._moves[:count], 1).to(self._source.start.dtype)

    def end(self, kept: np.ndarray) -> Tensor:
        """Return what the output reads, where the mask [receiver, sender] has the kept edges."""
        for block, nodes, write in zip(
            self._source.blocks, self._nodes.blocks, self._source.writers, strict=True
        ):
            old = block.values
            if kept[nodes.qkv].any():
                # Receivers with the same senders share a run of the block.
                patterns, members = np.unique(kept[nodes.qkv], axis=0, return_inverse=True)
                streams = (
                    (old["input"] + self._shift(senders), members.reshape(3, -1) == number)
                    for number, senders in enumerate(patterns)
                    if senders.any()
                )
                heads = block.attend(old["input"], streams, "heads") - old["heads"]
                for head in np.flatnonzero(kept[:, nodes.heads].any(0)).tolist():
                    self._moves[nodes.heads.start + head] = write(heads, head)
            if nodes.mlp is not None and kept[nodes.mlp_input].any():
                self._moves[nodes.mlp] = block.mlp(self._shift(kept[nodes.mlp_input])) - old["mlp"]
        return self._source.end + self._shift(kept[-1])


def _check_only_streams_differ(own: Stream, source: Stream, term: Term) -> None:
    """Refuse partners whose masks, positions or pooling differ, since no edge carries those."""
    names = (a.other_argument(b.call) for a, b in zip(own.blocks, source.blocks, strict=True))
    where = next((f"the blocks' argument `{name}`" for name in names if name), None)
    if where is None and not agree(source.scores[0], own.scores_at(term, source.end)):
        where = "what the model reads after its blocks"
    if where is not None:
        raise InputError(
            f"`x` and `source` differ in {where}, which no edge carries. Give partners the same "
            "padding and positions."
        )


class _Scores(PairedJob):
    """The job that scores each row on `x`, on `source`, and under each circuit."""

    pairs: list[tuple[str, str]]
    counts: list[int]
    max_bytes: float | None = None
    _masks: list[np.ndarray] | None = None

    def _circuits(self, nodes: Nodes) -> list[np.ndarray]:
        if self._masks is None:
            ranks = np.full((len(nodes.receivers), len(nodes.senders)), len(self.pairs))
            for rank, (sender, receiver) in enumerate(self.pairs):
                receivers, place = nodes.edge(sender, receiver)
                if ranks[receivers, place].min() < rank:
                    raise ArgumentError(f"`edges` has '{sender}' to '{receiver}' twice.")
                ranks[receivers, place] = rank
            self._masks = [_pruned(ranks < count, nodes) for count in self.counts]
        return self._masks

    def _of_term(self, batch: Batch, term: Term) -> Tensor:
        own, source = self.streams(batch, term, score_source=True)
        _check_only_streams_differ(own, source, term)
        masks = self._circuits(nodes := own.nodes())
        check_fits(
            len(nodes.senders) * widened(own.start).nbytes, self.max_bytes, "Lower `batch_size`."
        )
        circuit = _Circuit(own, source, nodes)
        scores = (own.scores_at(term, circuit.end(kept)) for kept in masks)
        return torch.stack([own.scores, source.scores[0], *scores]).cpu().double()

    def run(self, batch: Batch) -> None:
        for sign, term in self.score.terms:
            self.scores[:, list(batch.rows)] += sign * self._of_term(batch, term).numpy()

    def table(self, batch_size: int, progress: bool) -> Table[CircuitScore]:
        rows = self.inputs.size or 1
        self.scores = np.zeros((2 + len(self.counts), rows))
        self.run_all(batch_size, progress)
        own, source, *circuits = torch.from_numpy(self.scores)
        means = float(own.mean()), float(source.mean())
        gap = -gap_between(*means, float(own.abs().mean())) or math.nan
        lines = []
        for count, scores in zip(self.counts, circuits, strict=True):
            kept = float((scores - source).mean()) / gap
            residuals = scores - source - kept * (own - source)  # those of a ratio of two means
            error = math.sqrt(residuals.square().sum() / (rows * (rows - 1))) / abs(gap)
            lines.append(CircuitScore(count, float(scores.mean()), kept, error))
        return Table(lines, score=means[0], source_score=means[1], rows=rows)


def circuit_score(
    model: Model,
    x: Input,
    source: Input,
    target: Target | None,
    edges: object,
    n: int | Sequence[int] | None = None,
    positions: ArrayLike | None = None,
    batch_size: int = 16,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Table[CircuitScore]:
    """Run the model on `x` with only some edges, while all others carry their values from `source`.

    All edges give the score of `x`, and none that of `source`.

    Args:
        model: A transformer whose residual stream is the sum of what its heads and MLPs add.
        x: The input whose score the circuit should keep.
        source: A row for each row of `x`, or a single one, with as many tokens.
        target: The score, as in `patch_sweep`.
        edges: What `edge_attribution` gave, or a list of dictionaries, a mapping of columns or a
            data frame with `from` and `to`. In `to`, a head such as "L9H6" stands for its queries,
            keys and values.
        n: How many edges to keep, by their absolute `effect`: one number or several. By default,
            all that are given.
        positions: Where the score is read, as in `patch_sweep`.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.

    Returns:
        A table with a `CircuitScore` for each `n`. Its attributes are `score` (that of `x`) and
        `source_score`.

    >>> texts = "The city of Rome is in", "The city of Paris is in"
    >>> edges = {"from": ["input", "L5MLP"], "to": ["L0MLP", "output"]}
    >>> circuit_score(gpt2, *texts, versus(" Italy", " France"), edges)[0].kept < 0.01
    True
    """
    pairs = _ranked(edges, needs_effects=n is not None)
    counts = [len(pairs)] if n is None else [check_count(v, "n", 0) for v in as_vector(n).tolist()]
    if not counts or max(counts) > len(pairs):
        raise ArgumentError(
            f"`n` must be from 0 to {len(pairs):,}, as there are {counted(len(pairs), 'edge')}."
        )
    job = _Scores(model, x, source, target, positions)
    job.pairs, job.counts, job.max_bytes = pairs, counts, max_bytes
    return job.table(batch_size, progress)
