"""`patch_sweep`: what patching or ablating each part of some layers does to a score.

Several cells run together, as copies of one batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...hooks import silence
from ...hooks.lifetime import active_edits, unobserved
from ...inputs.arrays import with_columns_of
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source, split
from ...inspection.facts import is_said_to_mix_rows
from ...inspection.infer_axes import infer_axes
from ...modules.layers import Layers
from ...modules.models import as_module
from ...run.changes import Changes
from ...run.loop import Loop
from ...run.passes import Passes, without_cache
from ...run.score import Score, ScoringJob
from ...run.targets import Target
from ...run.terms import Term
from ...utils.errors import (
    ArgumentError,
    InputError,
    check_choice,
    check_count,
    listing,
    position,
    warn,
)
from ...utils.interrupts import checkpoint
from ...utils.means import Mean
from ...utils.rows import corner
from ...utils.tensors import widened
from ...utils.types import ArrayLike, Input, Model
from ...values.address import Address, Key, names_of
from ...values.axes import AXIS_NAMES
from ...values.by_row import RowValue
from ...values.results import Table
from ...values.selection import Selection, select_layers
from ...values.value import LayerTensor, Value
from .cells import Cell, Cells

_ROUNDING = 1e-4  # the relative error of a score
_KEPT_IN_A_MEAN = ("head", "channel", "feature")


def _copy_for_each_row(layer_tensor: LayerTensor) -> Tensor:
    """Give each row its own copy, so that a value which all rows share gets a gradient for each."""
    value = infer_axes(layer_tensor)
    return value.from_rows(value.by_row.tensor.clone())


def _patched(new: Tensor, masks: list[Tensor], layer_tensor: LayerTensor) -> Tensor:
    """Put `new` into each copy of the batch, within that copy's cell of `masks`."""
    value = infer_axes(layer_tensor)
    copies = zip(masks, value.by_row.tensor.chunk(len(masks)), strict=True)
    return value.from_rows(torch.cat([new.to(old.dtype).where(mask, old) for mask, old in copies]))


class _Means(ScoringJob):
    """The job that finds each unit's mean over all rows and real positions."""

    any_order = True
    keeps_rows = False

    def __init__(self, layers: Selection, score: Score) -> None:
        self.layers, self.addresses, self.score = layers, list(layers), score
        self.of: dict[Key, Mean] = defaultdict(Mean)

    def run(self, batch: Batch) -> None:
        with Changes(self.layers, keep=True, as_edit=True) as changes:
            changes.forward(batch.model, without_cache(batch))
        for key, by_row in changes.by_row().items():
            axes = by_row.axes
            kept = [n for n, name in enumerate(axes) if name in _KEPT_IN_A_MEAN] or [len(axes) - 1]
            others = [n for n in range(len(axes)) if n not in kept or n == 0]
            self.of[key].add(by_row.tensor, others, by_row.real())


@dataclass
class _Sweeping(ScoringJob):
    """The job that finds how much replacing each cell changes the score.

    The `donor` of the new values is another input, the means, or None for zeros.
    """

    keeps_rows = False
    takes_rows_apart = True

    layers: Selection
    score: Score
    by: list[str]
    donor: Source | _Means | None
    rows_at_once: int
    by_gradient: bool

    def __post_init__(self) -> None:
        self.addresses = list(self.layers)
        self.any_order = not self.score.has_function  # a function may hold data in the rows' order
        self.changes: dict[Key, dict[Cell, float]] = {}  # summed over the rows, as the scores are
        self.x_score = self.source_score = self.magnitude = 0.0

    def _replacements(
        self, batch: Batch, term: Term, sign: int, values: dict[Key, RowValue]
    ) -> dict[Key, Tensor]:
        """Return what to put in place of each value, and add to `source_score` if there is one."""
        if isinstance(self.donor, _Means):
            return {
                key: self.donor.of[key].value[corner(old.tensor.shape)]
                for key, old in values.items()
            }
        if self.donor is None:
            return {key: old.tensor.new_zeros(()) for key, old in values.items()}
        rows = [0] * len(batch.rows) if self.donor.size == 1 else batch.rows
        donor = replace(self.donor.take(rows), rows=batch.rows, labels=batch.labels)
        passes = Passes(term.continued(self.prepared(donor)))
        with Changes(self.layers, keep=True, as_edit=True) as changes, torch.no_grad():
            self.source_score += sign * float(term.scores(passes, changes=changes).sum())
        sources = changes.by_row()
        for key, old in values.items():
            partner = sources.get(key)
            if (
                partner is None
                or partner.tensor.shape != old.tensor.shape
                or _padding(partner) != _padding(old)
            ):
                raise InputError(
                    f"At layer '{old.layer}', rows {listing(map(position, batch.rows), quote='')} "
                    "of `x` and `source` differ in size or in their number of tokens."
                )
        return {key: sources[key].tensor for key in values}

    def run(self, batch: Batch) -> None:
        for sign, term in self.score.terms:
            self._sweep(term.begin(batch), term, sign)

    def _sweep(self, batch: Batch, term: Term, sign: int) -> None:
        passes, grad = Passes(batch), self.by_gradient
        replace = dict.fromkeys(self.layers, _copy_for_each_row) if grad else None
        with Changes(self.layers, True, replace, grad, as_edit=True) as unpatched:
            scores = term.per_row(passes.run(keep=not grad, changes=unpatched), passes.batch)
            unpatched.backward(scores.sum())
        self.x_score += sign * float(scores.detach().sum())
        self.magnitude += float(scores.detach().abs().sum())
        values = {key: infer_axes(kept) for key, kept in unpatched.values.items()}
        new = self._replacements(batch, term, sign, {key: v.by_row for key, v in values.items()})
        for key, value in values.items():
            cells, old = Cells(value.by_row, self.by), value.by_row.tensor
            if not grad:
                changes = self._exact_changes(passes, term, value, cells, new[key], scores)
            elif key in unpatched.gradients:
                gradient = unpatched.gradients[key].tensor
                gradient = gradient if value.is_shared else value.arrange(gradient, len(old))
                changes = cells.sums(widened(gradient) * (new[key] - old))
            else:
                changes = [0.0] * len(cells.all)
            totals = self.changes.setdefault(key, defaultdict(float))
            for cell, change in zip(cells.all, changes, strict=True):
                totals[cell] += sign * change

    def _exact_changes(
        self, passes: Passes, term: Term, value: Value, cells: Cells, new: Tensor, scores: Tensor
    ) -> list[float]:
        """Patch each cell in turn, and return the change of the rows' summed score for each."""
        address, skip = Address(*value.key.site, value.key.call), passes.pieces_before(value.key)
        can_tile = not any(edit._minds_batches for edit in active_edits(passes.batch.model))
        can_tile &= not (is_said_to_mix_rows(passes.batch.model) or passes.batch.layout.row_dims)
        changes: list[float] = []
        copies = max(self.rows_at_once // len(scores), 1) if can_tile else 1
        for group in split(range(len(cells.all)), copies):
            checkpoint()
            patch = {address: partial(_patched, new, [cells.mask(cells.all[n]) for n in group])}
            with Changes({address: value.origin.module}, replace=patch, as_edit=True) as patching:
                patched_scores = term.scores(passes, len(group), skip=skip, changes=patching)
            changes += (patched_scores - scores).cpu().double().sum(1).tolist()
        return changes

    def table(self, x: Source) -> Table[dict[str, Any]]:
        silent = silence.unheard(self.layers, self.changes, {}, silence.NOT_CALLED)
        silence.report_silent(silent, fatal=not self.changes)
        names, patched = names_of(self.changes, self.layers), isinstance(self.donor, Source)
        rows, gap = x.size or 1, self.source_score - self.x_score
        if patched and abs(gap) <= _ROUNDING * self.magnitude:
            gap = 0
            warn(
                "equal_scores",
                "`x` and `source` have the same mean score, so there is nothing to recover. If "
                "rows are patched in both directions, give each its own `target`.",
            )
        lines = (
            {
                "layer": names[key],
                **dict(zip(self.by, cell, strict=True)),
                "score": (self.x_score + change) / rows,
                "recovered": change / gap if patched and gap else None,
            }
            for key, cells in self.changes.items()
            for cell, change in sorted(cells.items())
        )
        return Table(
            lines,
            score=self.x_score / rows,
            source_score=self.source_score / rows if patched else None,
            tokens=x.texts.token_columns([0])["token"] if x.texts else None,
        )


def _padding(value: RowValue) -> list[Any]:
    return [tokens.real.tolist() for tokens in value.tokens.values() if tokens.is_padded]


def patch_sweep(
    model: Model,
    x: Input,
    target: Target | None,
    layers: Layers,
    source: Input | None = None,
    by: str | Sequence[str] | None = None,
    ablate: str | None = None,
    positions: ArrayLike | None = None,
    method: str = "exact",
    batch_size: int = 32,
    progress: bool = False,
) -> Table[dict[str, Any]]:
    """Patch or ablate each of `layers` in turn, and return the mean score for each.

    Each cell, which is a layer or a place in it, gets its values from the run on `source`, or is
    ablated. Edits apply to these passes, but hooks that only watch do not see them.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        target: The score: a class or a token, by its text or its index from 0, as one for all rows
            or one for each; `target_log_prob`, `target_kl` or `versus`; or a function of the output
            that gives a number for each row. None is each row's highest score before patching. An
            answer's tokens are in every cell but those by token.
        layers: Addresses or globs of the layers to sweep, such as "transformer.h.*". For heads they
            end in ":heads"; `transformer_parts` lists them.
        source: The input whose values are patched in: a row for each row of `x`, or a single one.
            Each text must have as many tokens as its partner.
        by: The names of axes to go along one place at a time, such as "head", "token" or "channel".
            By default, each layer is patched whole.
        ablate: What to put in instead of `source`: "zero", or "mean" for each feature's mean over
            all rows and real positions of `x`.
        positions: Where the score is read, among each row's real tokens from 0, or back from -1.
            Unlike in `hook_patch`, it does not limit what is patched; to patch one token at a time,
            use `by="token"`. One list serves all rows, and a list of lists has one for each row. By
            default, the score is read at the mask of a masked model, and otherwise at the last
            token.
        method: "exact" runs the model for each cell. "gradient" estimates all cells from one
            backward pass, which is rough where a patch is a large change.
        batch_size: The number of rows in each forward pass, in which several cells may each have a
            copy of the rows.
        progress: Whether to show a progress bar.

    Returns:
        A table with a dictionary for each cell: its `layer`, its place on each axis of `by`, the
        mean `score`, and `recovered`, which is how far that moved from the score of `x` (0) to that
        of `source` (1), or None for an ablation or where those are equal. The table's attributes
        are `score` (that of `x`), `source_score` and the first text's `tokens`.

    >>> cells = patch_sweep(model, x, versus(0, 1), "1", by="feature", ablate="mean")
    >>> len(cells), list(cells[0])
    (8, ['layer', 'feature', 'score', 'recovered'])
    """
    if (source is None) == (ablate is None):
        raise ArgumentError("Give either `source`, whose values are patched in, or `ablate`.")
    by_gradient = check_choice(method, "method", ("exact", "gradient")) == "gradient"
    axes = [
        check_choice(name, "by", AXIS_NAMES[1:])
        for name in ([by] if isinstance(by, str) else by or ())
    ]
    selected = select_layers(as_module(model), layers)
    batch_size = check_count(batch_size, "batch_size")
    inputs = source_for(model, x)
    donor = None if source is None else source_for(model, with_columns_of(x, source, "source"))
    if inputs.size is None or len(set(axes)) < len(axes):
        raise ArgumentError("`x` must have a known length, and `by` must name each axis once.")
    if donor is not None:
        inputs.check_partner(donor, "source")
    by_mean = ablate is not None and check_choice(ablate, "ablate", ("zero", "mean")) == "mean"
    wanted = Score(target, model, inputs, positions)
    means = _Means(selected, wanted) if by_mean else None
    if donor is not None:
        wanted.adapt(donor)
    if by_gradient:
        wanted.check_has_gradient()
    job = _Sweeping(selected, wanted, axes, donor or means, batch_size, by_gradient)
    with Loop(inputs, batch_size, grad=by_gradient) as loop, unobserved(inputs.model):
        if means:
            with torch.no_grad():
                loop.run(means)
        loop.run(job, progress=progress)
    return job.table(inputs)
