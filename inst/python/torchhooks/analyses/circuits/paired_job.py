"""The base of jobs that work on the residual streams of `x` and of its `source`."""

from functools import partial

import torch

from ...hooks.lifetime import unobserved
from ...inputs.batch import Batch
from ...run.loop import Loop
from ...run.passes import Passes
from ...run.score import Score, ScoringJob
from ...run.targets import Target
from ...run.terms import Term
from ...utils.errors import ArgumentError, check_count
from ...utils.types import ArrayLike, Input, Model
from .donors import paired_inputs, partner_passes
from .stream import Stream


class PairedJob(ScoringJob):
    """A job that records both streams of each batch, and checks that they are sums."""

    keeps_rows = uses_cache = False
    takes_rows_apart = True

    def __init__(
        self,
        model: Model,
        x: Input,
        source: Input,
        target: Target | None,
        positions: ArrayLike | None,
    ) -> None:
        self.inputs, donor = paired_inputs(model, x, source)
        if donor is None:
            raise ArgumentError("`source` must be an input, whose values the edges may carry.")
        self._donor, self.score = donor, Score(target, model, self.inputs, positions)
        self.score.adapt(donor)
        self.any_order = not self.score.has_function  # a function may hold data in the rows' order

    def streams(self, batch: Batch, term: Term, score_source: bool) -> tuple[Stream, Stream]:
        passes = Passes(term.begin(batch))
        own = Stream(passes, partial(term.first_scores, keep=True))
        partner = partner_passes(self._donor, passes.batch, self.score, term)
        source = Stream(partner, term.scores if score_source else None, by_head=True)
        own.check(source)
        source.check_heads(own)
        return own, source

    def run_all(self, batch_size: int, progress: bool) -> None:
        loop = Loop(self.inputs, check_count(batch_size, "batch_size"), grad=True)
        with loop, unobserved(self.inputs.model), torch.no_grad():
            loop.run(self, progress=progress)
