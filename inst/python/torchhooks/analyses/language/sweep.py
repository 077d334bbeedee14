"""`patch_sweep`: what patching or ablating each part of some layers does to a score."""

from collections import defaultdict
from dataclasses import replace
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
from ...run.loop import Job, Loop
from ...run.passes import Passes, without_cache
from ...run.targets import Target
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
from ...values.address import Address, Key, names_of
from ...values.axes import AXIS_NAMES
from ...values.by_row import RowValue
from ...values.results import Table
from ...values.selection import Selection, select_layers
from ...values.value import LayerTensor, Value
from .cells import Cell, Cells

_ROUNDING = 1e-4  # of a score
_KEPT_IN_A_MEAN = ("head", "channel", "feature")


def _for_each_row(raw: LayerTensor) -> Tensor:
    """So that a value which all rows share gets a gradient for each."""
    value = infer_axes(raw)
    return value.from_rows(value.by_row.tensor.clone())


def _patched(new: Tensor, masks: list[Tensor], raw: LayerTensor) -> Tensor:
    """Each copy of the batch gets another cell."""
    value = infer_axes(raw)
    copies = zip(masks, value.by_row.tensor.chunk(len(masks)), strict=True)
    return value.from_rows(torch.cat([new.to(old.dtype).where(mask, old) for mask, old in copies]))


class _Means(Job):
    """Each unit's, over all rows and real positions."""

    any_order = True
    keeps_rows = False

    def __init__(self, layers: Selection) -> None:
        self._layers, self.addresses = layers, list(layers)
        self.of: dict[Key, Mean] = defaultdict(Mean)

    def run(self, batch: Batch) -> None:
        with Changes(self._layers, keep=True, as_edit=True) as changes:
            changes.forward(batch.model, without_cache(batch))
        for key, by_row in changes.by_row().items():
            axes = by_row.axes
            kept = [n for n, name in enumerate(axes) if name in _KEPT_IN_A_MEAN] or [len(axes) - 1]
            others = [n for n in range(len(axes)) if n not in kept or not n]
            self.of[key].add(by_row.tensor, others, by_row.real())


class _Sweeping(Job):
    keeps_rows = False

    def __init__(
        self,
        layers: Selection,
        target: Target,
        by: list[str],
        other: Source | _Means | None,
        rows_at_once: int,
        by_gradient: bool,
    ) -> None:
        self.addresses, self._layers, self._target, self._by = list(layers), layers, target, by
        self._other, self._rows_at_once, self._by_gradient = other, rows_at_once, by_gradient
        self.any_order = not target.is_function  # which may have data of its own for each row
        self.changes: dict[Key, dict[Cell, float]] = {}  # summed over the rows, as the scores are
        self.score = self.source_score = self.magnitude = 0.0

    def _replacements(self, batch: Batch, held: dict[Key, RowValue]) -> dict[Key, Tensor]:
        if isinstance(self._other, _Means):
            return {
                key: self._other.of[key].value[corner(own.tensor.shape)]
                for key, own in held.items()
            }
        if self._other is None:
            return {key: own.tensor.new_zeros(()) for key, own in held.items()}
        rows = [0] * len(batch.rows) if self._other.size == 1 else batch.rows
        passes = Passes(replace(self._other.take(rows), rows=batch.rows, labels=batch.labels))
        with Changes(self._layers, keep=True, as_edit=True) as changes, torch.no_grad():
            self.source_score += float(self._scores(passes, changes=changes).sum())
        sources = changes.by_row()
        for key, own in held.items():
            theirs = sources.get(key)
            if (
                theirs is None
                or theirs.tensor.shape != own.tensor.shape
                or _padding(theirs) != _padding(own)
            ):
                raise InputError(
                    f"At layer '{own.layer}', rows {listing(map(position, batch.rows), quote='')} "
                    "of `x` and `source` differ in size or in their number of tokens."
                )
        return {key: sources[key].tensor for key in held}

    def _scores(self, passes: Passes, times: int = 1, **options: Any) -> Tensor:
        """[copy, row]."""
        target, batch = self._target, passes.batch
        if target.places is None:
            output = passes.run(times=times, **options)
            return target.of_copies(output, batch, times)
        rows, columns = target.places
        many = [copy * len(batch.rows) + row for copy in range(times) for row in rows]
        logits = passes.run((many, columns * times), times=times, **options)[0]
        return torch.stack([target.of_logits(own, batch) for own in logits.chunk(times)])

    def run(self, batch: Batch) -> None:
        passes, grad = Passes(batch), self._by_gradient
        replace = dict.fromkeys(self._layers, _for_each_row) if grad else None
        with Changes(self._layers, True, replace, grad, as_edit=True) as found:
            scores = self._target.per_row(passes.run(keep=not grad, changes=found), passes.batch)
            found.backward(scores.sum())
        self.score += float(scores.detach().sum())
        self.magnitude += float(scores.detach().abs().sum())
        values = {key: infer_axes(raw) for key, raw in found.values.items()}
        new = self._replacements(batch, {key: value.by_row for key, value in values.items()})
        for key, value in values.items():
            cells, old = Cells(value.by_row, self._by), value.by_row.tensor
            if not grad:
                changes = self._tried(passes, value, cells, new[key], scores)
            elif key in found.gradients:
                slope = found.gradients[key].tensor
                slope = slope if value.is_shared else value.arrange(slope, len(old))
                changes = cells.sums(widened(slope) * (new[key] - old))
            else:
                changes = [0.0] * len(cells.all)
            known = self.changes.setdefault(key, defaultdict(float))
            for cell, change in zip(cells.all, changes, strict=True):
                known[cell] += change

    def _tried(
        self, passes: Passes, value: Value, cells: Cells, new: Tensor, scores: Tensor
    ) -> list[float]:
        address, skip = Address(*value.key.site, value.key.call), passes.pieces_before(value.key)
        can_tile = not any(edit._minds_batches for edit in active_edits(passes.batch.model))
        can_tile &= not is_said_to_mix_rows(passes.batch.model)
        changes: list[float] = []
        for some in split(
            range(len(cells.all)), max(self._rows_at_once // len(scores), 1) if can_tile else 1
        ):
            checkpoint()
            patch = {address: partial(_patched, new, [cells.mask(cells.all[n]) for n in some])}
            with Changes({address: value.origin.module}, replace=patch, as_edit=True) as patching:
                found = self._scores(passes, len(some), skip=skip, changes=patching)
            changes += (found - scores).cpu().double().sum(1).tolist()
        return changes


def _padding(value: RowValue) -> list[Any]:
    return [tokens.real.tolist() for tokens in value.tokens.values() if tokens.is_padded]


def patch_sweep(
    model: Any,
    x: Any,
    target: Any,
    layers: Layers,
    source: Any = None,
    by: Any = None,
    ablate: str | None = None,
    positions: Any = None,
    method: str = "exact",
    batch_size: int = 32,
    progress: bool = False,
) -> Table[dict[str, Any]]:
    """The mean score when each of `layers` gets its values from `source`, or is ablated.

    >>> cells = patch_sweep(model, x, versus(0, 1), "1", by="feature", ablate="mean")
    >>> len(cells), list(cells[0])
    (8, ['layer', 'feature', 'score', 'recovered'])

    `by` names axes along which to do that one place at a time. `positions` is where the score is
    read. With `method="gradient"` all cells are estimated from one backward pass.

    The table's attributes are `score` (that of `x`), `source_score` and the first text's `tokens`.
    """
    if (source is None) == (ablate is None):
        raise ArgumentError("Give either `source`, whose values are patched in, or `ablate`.")
    by_gradient = check_choice(method, "method", ("exact", "gradient")) == "gradient"
    axes = [
        check_choice(name, "by", AXIS_NAMES[1:])
        for name in ([by] if isinstance(by, str) else by or ())
    ]
    selected, batch_size = (
        select_layers(as_module(model), layers),
        check_count(batch_size, "batch_size"),
    )
    given = source_for(model, x)
    other = None if source is None else source_for(model, with_columns_of(x, source, "source"))
    if given.size is None or len(set(axes)) < len(axes):
        raise ArgumentError("`x` must have a known length, and `by` must name each axis once.")
    if other is not None:
        given.check_partner(other, "source")
    means = (
        _Means(selected)
        if ablate and check_choice(ablate, "ablate", ("zero", "mean")) == "mean"
        else None
    )
    wanted = Target(target, model, given.size, positions)
    job = _Sweeping(selected, wanted, axes, other or means, batch_size, by_gradient)
    with Loop(given, batch_size, grad=by_gradient) as loop, unobserved(given.model):
        with torch.no_grad():
            for first in [means] if means else ():
                loop.run(first)
        loop.run(job, progress=progress)
    silent = silence.unheard(selected, job.changes, {}, silence.NOT_CALLED)
    silence.report_silent(silent, fatal=not job.changes)
    return _table(job, given, axes, names_of(job.changes, selected), other is not None)


def _table(
    job: _Sweeping, x: Source, by: list[str], names: dict[Key, str], patched: bool
) -> Table[dict[str, Any]]:
    rows, gap = x.size or 1, job.source_score - job.score
    if patched and abs(gap) <= _ROUNDING * job.magnitude:
        gap = 0
        warn(
            "equal_scores",
            "`x` and `source` have the same mean score, so there is nothing to recover. If rows "
            "are patched in both directions, give each its own `target`.",
        )
    lines = (
        {
            "layer": names[key],
            **dict(zip(by, cell, strict=True)),
            "score": (job.score + change) / rows,
            "recovered": change / gap if patched and gap else None,
        }
        for key, cells in job.changes.items()
        for cell, change in sorted(cells.items())
    )
    return Table(
        lines,
        score=job.score / rows,
        source_score=job.source_score / rows if patched else None,
        tokens=x.texts.token_columns([0])["token"] if x.texts else None,
    )
