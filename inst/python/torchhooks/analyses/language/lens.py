"""`logit_lens`: what each block would predict, through the model's own final norm and head."""

import math
from typing import Any, NamedTuple

import torch

from ...hub.tokenizer import tokenizer_of
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.causality import predicting_ids
from ...run.loop import Job, Loop
from ...run.passes import Passes
from ...run.targets import Target, token_labeller
from ...utils.errors import ArgumentError, InputError, check_count, warn
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...values.positions import Positions, Tokens
from ...values.results import Table
from .logits import logits_at


class Prediction(NamedTuple):
    row: int
    layer: str
    position: int
    token: str | None
    probability: float
    rank: int | None  # from 1; None if the scores are not numbers
    id: int | None
    given: str  # the token at that position
    name: str | None


class _Lens(Job):
    any_order = True
    keeps_rows = False

    def __init__(
        self, source: Source, target: Target | None, k: int, positions: Any, limit: Any
    ) -> None:
        self._source, self._target, self._k, self._limit = source, target, k, limit
        self._positions = None if positions is None else Positions(positions)
        self._label = token_labeller(source.model)
        self._mask = tokenizer_of(source.model).backend.mask_token_id if source.text else None
        self.lines: dict[int, list[Prediction]] = {}

    def _mention_masks(self, ids: torch.Tensor, chosen: list[list[int]]) -> None:
        masks = [[n for n, token in enumerate(row) if token == self._mask] for row in ids.tolist()]
        if any(own and set(own).isdisjoint(read) for own, read in zip(masks, chosen, strict=True)):
            self._mask = None
            warn("positions", "A text has a mask that is not among the `positions` that are read.")

    def run(self, batch: Batch) -> None:
        if (predicting := predicting_ids(batch.layout)) is None:
            raise InputError("The lens needs texts or token ids.")
        passes, ids = Passes(batch), batch.argument(predicting[0])
        tokens = Tokens(predicting[1], ids.shape[1])
        real = tokens.columns()
        chosen = (
            self._positions.columns(tokens, batch.layout, "in the text")
            if self._positions
            else real
        )
        self._mention_masks(ids, chosen)
        reads = [(place, column) for place, own in enumerate(chosen) for column in own]
        lines = len(reads) * len(passes.stack.blocks) * self._k * (self._source.size or 1)
        check_fits(
            lines * BYTES_PER_LINE / len(batch.rows), self._limit, "Choose fewer `positions`."
        )
        places = [read[0] for read in reads], [read[1] for read in reads]
        for layer, some, logits in logits_at(passes, places, passes.stack.blocks or ["(model)"]):
            if self._target is None:
                best = logits.topk(min(self._k, logits.shape[1])).indices
                ranks = torch.arange(1, best.shape[1] + 1).expand_as(best)
            else:
                rows = [batch.rows[place] for place in places[0][some]]
                best = self._target.classes_for(logits, rows)[:, None].to(logits.device)
                ranks = (logits > logits.gather(1, best)).sum(1, keepdim=True) + 1
            probabilities = (logits.gather(1, best) - logits.logsumexp(1, keepdim=True)).exp()
            found = zip(
                reads[some], best.tolist(), probabilities.tolist(), ranks.tolist(), strict=True
            )
            for (place, column), *own in found:
                row, given = batch.rows[place], self._label(int(ids[place, column]))
                name = self._source.names[row] if self._source.names else None
                at = row, str(layer), real[place].index(column)
                for token, probability, rank in zip(*own, strict=True):
                    line = Prediction(
                        *at, self._label(token), probability, rank, token, given, name
                    )
                    if math.isnan(probability):  # scores that are no numbers have no order
                        line = line._replace(rank=None)
                        line = line if self._target else line._replace(token=None, id=None)
                    self.lines.setdefault(row, []).append(line)


def logit_lens(
    model: Any,
    x: Any,
    target: Any = None,
    k: int = 1,
    positions: Any = -1,
    batch_size: int = 32,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Table[Prediction]:
    """For each block and position, the `target` token's probability, or the `k` likeliest tokens.

    >>> lens = logit_lens(gpt2, "The United States of")
    >>> lens[-1].layer, lens[-1].token
    ('transformer.h.5', ' America')

    `positions=None` is all of them. The last block's lines are the model's own output.
    """
    source = source_for(model, x, row_names)
    wanted = None if target is None else Target(target, model, source.size)
    if wanted is not None and not wanted.is_one_class:
        raise ArgumentError("The lens gives probabilities, so its `target` must be tokens.")
    job = _Lens(source, wanted, 1 if wanted else check_count(k, "k"), positions, max_bytes)
    with Loop(source, check_count(batch_size, "batch_size")) as loop:
        loop.run(job, progress=progress)
    return Table((line for row in sorted(job.lines) for line in job.lines[row]), Prediction)
