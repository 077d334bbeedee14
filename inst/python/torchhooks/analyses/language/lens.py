"""`logit_lens`: what each block would predict, through the model's own final norm and head."""

import math
from typing import NamedTuple

import torch

from ...hub.tokenizer import tokenizer_of
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.blocks import stack_of
from ...inspection.causality import predicting_ids
from ...run.classes import Classes, class_indices, token_labeller
from ...run.loop import Job, Loop
from ...run.passes import Passes
from ...run.targets import TargetObject
from ...run.terms import classes_at
from ...utils.errors import ArgumentError, InputError, check_count, warn
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.types import ArrayLike, Input, Model
from ...values.positions import Positions, Tokens
from ...values.results import Table
from .logits import logits_at


class Prediction(NamedTuple):
    """One token that a block predicts at one position, as `logit_lens` gives it.

    Attributes:
        row: The row's place in the input, from 0.
        layer: The block's address.
        position: Where the prediction is read, among the row's real tokens from 0.
        token: The predicted token's text. Like `id`, it is None if the logits are NaN and there is
            no `target`.
        probability: The probability that the block gives to that token.
        rank: The token's rank, with 1 for the likeliest, or None if the logits are NaN.
        id: The tokenizer's number for the token.
        given: The text of the input's token at that position.
        name: The row's name, or None if it has none.
    """

    row: int
    layer: str
    position: int
    token: str | None
    probability: float
    rank: int | None
    id: int | None
    given: str
    name: str | None


class _Lens(Job):
    """The job that reads each block's predictions, which it collects in `lines`."""

    any_order = True
    keeps_rows = uses_cache = False

    def __init__(
        self,
        source: Source,
        target: torch.Tensor | None,
        k: int,
        positions: ArrayLike | None,
        max_bytes: float | None,
    ) -> None:
        self._source, self._target, self._k, self._max_bytes = source, target, k, max_bytes
        self._positions = None if positions is None else Positions(positions)
        self._label = token_labeller(source.model)
        self._mask_id = tokenizer_of(source.model).backend.mask_token_id if source.text else None
        self.lines: dict[int, list[Prediction]] = {}

    def _mention_masks(self, ids: torch.Tensor, chosen: list[list[int]]) -> None:
        """Warn once if a text has mask tokens and none of them is read."""
        masks = [{n for n, id_ in enumerate(row) if id_ == self._mask_id} for row in ids.tolist()]
        if any(mask and mask.isdisjoint(read) for mask, read in zip(masks, chosen, strict=True)):
            self._mask_id = None
            warn("positions", "A text has a mask that is not among the `positions` that are read.")

    def run(self, batch: Batch) -> None:
        if (predicting := predicting_ids(batch.layout)) is None:
            raise InputError("The lens needs texts or token ids.")
        passes, ids = Passes(batch), batch.argument(predicting[0])
        tokens = Tokens(predicting[1], ids.shape[1])
        real = tokens.columns()
        chosen = real
        if self._positions:
            chosen = self._positions.columns(tokens, batch.layout, "in the text")
        self._mention_masks(ids, chosen)
        reads = [(place, column) for place, columns in enumerate(chosen) for column in columns]
        blocks = stack_of(passes.batch.layout).blocks
        line_count = len(reads) * len(blocks) * self._k * (self._source.size or 1)
        size = line_count * BYTES_PER_LINE / len(batch.rows)
        check_fits(size, self._max_bytes, "Choose fewer `positions`.")
        places = [read[0] for read in reads], [read[1] for read in reads]
        for layer, part, logits in logits_at(passes, places, blocks or ["(model)"]):
            if self._target is None:
                best = logits.topk(min(self._k, logits.shape[1])).indices
                ranks = torch.arange(1, best.shape[1] + 1).expand_as(best)
            else:
                rows = [batch.rows[place] for place in places[0][part]]
                best = classes_at(self._target, rows, logits.shape[1])[:, None].to(logits.device)
                ranks = (logits > logits.gather(1, best)).sum(1, keepdim=True) + 1
            probabilities = (logits.gather(1, best) - logits.logsumexp(1, keepdim=True)).exp()
            per_read = zip(
                reads[part], best.tolist(), probabilities.tolist(), ranks.tolist(), strict=True
            )
            for (place, column), *candidates in per_read:
                row, input_token = batch.rows[place], self._label(int(ids[place, column]))
                name = self._source.names[row] if self._source.names else None
                where = row, str(layer), real[place].index(column)
                for token, probability, rank in zip(*candidates, strict=True):
                    line = Prediction(
                        *where, self._label(token), probability, rank, token, input_token, name
                    )
                    if math.isnan(probability):  # logits of NaN have no order
                        line = line._replace(rank=None)
                        line = line._replace(token=None, id=None) if self._target is None else line
                    self.lines.setdefault(row, []).append(line)


def logit_lens(
    model: Model,
    x: Input,
    target: Classes | None = None,
    k: int = 1,
    positions: ArrayLike | None = -1,
    batch_size: int = 32,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Table[Prediction]:
    """Return what each block would predict, through the model's own final norm and head.

    Args:
        model: A language model, with its head.
        x: Texts or token ids.
        target: The token whose probability to give, by its text, such as " Paris" with its space,
            or by its id: one for all rows, or one for each. By default, the `k` likeliest tokens.
        k: How many tokens to give for each block and position, if there is no `target`.
        positions: Where the prediction is read, among each row's real tokens from 0, or back from
            -1. One list serves all rows, and a list of lists has one for each row. None is all
            tokens.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, those that `x` carries, if any.

    Returns:
        A table of `Prediction`. The last block's lines are the model's own output.

    >>> lens = logit_lens(gpt2, "The United States of")
    >>> lens[-1].layer, lens[-1].token
    ('transformer.h.5', ' America')
    """
    source = source_for(model, x, row_names)
    if callable(target) or isinstance(target, TargetObject):
        raise ArgumentError("The lens gives probabilities, so its `target` must be tokens.")
    wanted = None if target is None else class_indices(target, model, source.size)
    job = _Lens(source, wanted, check_count(k, "k") if target is None else 1, positions, max_bytes)
    with Loop(source, check_count(batch_size, "batch_size")) as loop:
        loop.run(job, progress=progress)
    return Table((line for row in sorted(job.lines) for line in job.lines[row]), Prediction)
