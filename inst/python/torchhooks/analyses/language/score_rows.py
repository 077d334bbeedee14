"""`score_rows`: any target's value for each row."""

import torch
from torch import Tensor

from ...hooks.lifetime import unobserved
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...modules.layers import ROOT
from ...run.loop import Loop
from ...run.passes import Passes
from ...run.score import Score, ScoringJob
from ...run.targets import Target
from ...utils.errors import InputError, check_count
from ...utils.rows import KeyedRows
from ...utils.tensors import dense, widened
from ...utils.types import ArrayLike, Input, Model
from ...values.results import with_labels


class _Scoring(ScoringJob):
    """The job that collects each row's score."""

    keeps_rows = uses_cache = False

    def __init__(self, score: Score, rows: int | None) -> None:
        self.score, self.table = score, KeyedRows[str](rows, None, "Score fewer rows at a time.")
        self.any_order = not score.has_function  # a function may hold data in the rows' order

    def run(self, batch: Batch) -> None:
        total = torch.zeros((), device="cpu")
        for sign, term in self.score.terms:
            scores = term.first_scores(Passes(term.begin(batch)))
            total = total + sign * widened(dense(scores)).cpu()
        self.table.write(batch.rows, {ROOT: total})


def score_rows(
    model: Model,
    x: Input,
    target: Target | None = None,
    positions: ArrayLike | None = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> Tensor:
    """Return the value of `target` for each row of `x`.

    Edits apply, but hooks that only watch do not see these passes. A language model makes only the
    logits that are read. No start token is added, unless `x` has one as `as_words` does.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        target: What is scored: the logit of a class or token, by its label or its index from 0, for
            all rows or for each; any `target_*` function or `versus`; or a function from the
            model's output to one number for each row. By default, each row's highest logit.
        positions: Where a score for each token is read, among each row's real tokens from 0, or
            back from -1. One list serves all rows, and a list of lists has one for each row.
            Several scores are added. By default, at the mask of a masked language model, and
            otherwise at the last real token.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, any names that `x` has.

    Returns:
        A tensor with a number for each row. Its attributes are `row_names`, and where they apply,
        each row's class as `target` and its `label`.

    >>> bool(score_rows(gpt2, "Rome is the capital of", versus(" Italy", " Spain")) > 0)
    True
    """
    source = source_for(model, x, row_names)
    job = _Scoring(Score(target, model, source, positions), source.size)
    with Loop(source, check_count(batch_size, "batch_size")) as loop, unobserved(source.model):
        loop.run(job, progress=progress)
    if not job.table.written:
        raise InputError("`x` has no rows.")
    scores = job.table.result()[ROOT]
    classes, labels = job.score.described(len(scores))
    axes = {ROOT: ("row",)}
    return with_labels(
        scores, row_names=source.names, target=classes, label=labels, axis_names=axes
    )
