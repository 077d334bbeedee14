"""`Explaining`: the base of jobs that run altered copies of each row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...hooks.ablation import MeanAblation
from ...hooks.lifetime import active_edits, unobserved
from ...inputs.batch import Batch, without_cache
from ...inputs.source import split
from ...inspection.facts import is_said_to_mix_rows
from ...inspection.infer_axes import infer_axes
from ...run.batching import Padding
from ...run.loop import Loop, forward
from ...run.output import outputs_of
from ...run.passes import Passes
from ...run.score import Score, ScoringJob
from ...utils.errors import ArgumentError, check_count
from .arguments import data_arguments
from .choose_subjects import Chooser
from .subject import Scorer, Subject, as_scores, rows_per_pass

_ROWS, _TABLE_ROWS = 32, 1024  # how many rows are prepared together

Numbers = dict[Any, Tensor]  # each with a row for each row of a batch


def _check_rows_are_apart(batch: Batch) -> None:
    """Refuse a model whose output compares the rows of its inputs with each other, as CLIP's."""
    first = outputs_of(forward(batch.model, batch.copy()), batch)[:1]
    if any(
        value.tensor.shape == (len(batch.rows),) * 2 and infer_axes(value).pairs_rows
        for value in first
    ):
        raise ArgumentError(
            "The model compares the rows of its inputs with each other, so a row has no score of "
            "its own. Explain a module that takes one input and holds the other fixed."
        )


class Explaining(ScoringJob):
    """A job that finds each batch's subjects, and averages its numbers over any background."""

    any_order = True
    padding: Padding = "never"
    keeps_rows = uses_cache = False
    takes_rows_apart = True

    def __init__(self, loop: Loop, chooser: Chooser, score: Score, batch_size: int | None) -> None:
        if any(isinstance(edit, MeanAblation) for edit in active_edits(score.module)):
            raise ArgumentError(
                "A mean ablation mixes the rows of a pass, which here are copies of one row. "
                "Remove it, or patch in fixed values with hook_patch()."
            )
        self.loop, self.source, self.chooser, self.score = loop, loop.source, chooser, score
        self._at_once = None if batch_size is None else check_count(batch_size, "batch_size")

    def prepared(self, batch: Batch) -> Batch:
        return without_cache(super().prepared(batch))

    def numbers(self, batch: Batch, subjects: list[Subject], scores: Tensor) -> Numbers:
        """Return the results for one baseline of each row."""
        raise NotImplementedError

    def file(self, batch: Batch, subjects: list[Subject], scores: Tensor, numbers: Numbers) -> None:
        """Keep a batch's results."""
        raise NotImplementedError

    def scorer(self, batch: Batch, subjects: list[Subject]) -> Scorer:
        parts = [part for subject in subjects for part in subject.parts]
        at_once = self._at_once or rows_per_pass(batch, parts)
        at_once = 1 if is_said_to_mix_rows(batch.model) else at_once
        return Scorer(batch, parts, self.chooser.varied, self.score, at_once)

    @torch.no_grad()
    def _subjects(self, batch: Batch) -> list[Subject]:
        subjects = self.chooser.subjects(batch)
        if len(data_arguments(self.source, batch)) > 1:
            _check_rows_are_apart(batch)
        return subjects

    @torch.no_grad()
    def _scores(self, batch: Batch) -> Tensor:
        """Return the rows' own scores, and settle what the target reads."""
        scores = [
            sign * as_scores(term.first_scores(Passes(term.begin(batch))))
            for sign, term in self.score.terms
        ]
        return sum(scores[1:], scores[0])

    def _settled(self, batch: Batch) -> tuple[list[Subject], Tensor]:
        return self._subjects(batch), self._scores(batch)

    def _over_background(self, batch: Batch, count: int) -> Iterator[Numbers]:
        """Yield the sums over a few rows of the background at a time."""
        assert self.chooser.baseline is not None
        size = len(batch.rows)
        together = 1 if is_said_to_mix_rows(batch.model) else (self.loop.batch_size or 1) // size
        for draws in split(range(count), max(together, 1)):
            self.loop.say(f"background row {draws[0] + 1:,} of {count:,}")
            self.chooser.baseline.draws = [draw for draw in draws for _ in range(size)]
            copies = batch.repeated([*range(size)] * len(draws))
            numbers = self.numbers(copies, *self._settled(copies))
            yield {
                key: n.cpu().double().unflatten(0, (-1, size)).sum(0) for key, n in numbers.items()
            }
        self.chooser.baseline.draws = [0] * size

    def run(self, batch: Batch) -> None:
        batch, baseline = self.chooser.measured(batch), self.chooser.baseline
        if baseline is None or baseline.background is None:
            settled = self._settled(batch)
            return self.file(batch, *settled, self.numbers(batch, *settled))
        totals: Numbers = {}
        for sums in self._over_background(batch, baseline.count):
            totals = {key: totals.get(key, 0) + own for key, own in sums.items()}
        subjects, scores = self._settled(batch)
        means = {key: (total / baseline.count).to(scores.dtype) for key, total in totals.items()}
        self.file(batch, subjects, scores, means)

    def run_all(self, progress: bool) -> None:
        source = self.source
        with self.loop, unobserved(source.model):
            if source.can_be_split:
                kinds = set(data_arguments(source, next(source.batches(1))).values())
                rows = _TABLE_ROWS if kinds == {"table"} else _ROWS
                self.loop.batch_size = min(rows, self._at_once or rows)
            self.loop.run(self, progress=progress)
