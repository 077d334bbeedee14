"""`patch_sweep`: what patching or ablating each part of some layers does to a score."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import (
    ArgumentError,
    InputError,
    check_choice,
    check_count,
    listing,
    position,
    warn,
)
from ..core.interrupts import checkpoint
from ..core.layers import Layers
from ..core.models import as_module
from ..core.tensors import widened
from ..hooks import silence
from ..hooks.call import Call
from ..hooks.lifetime import active_edits, unobserved
from ..inputs.batch import Batch, Source, split
from ..inputs.choose import source_for
from ..run.backward import slopes
from ..run.loop import Job, JobWatcher, Loop
from ..run.targets import Target
from ..values.address import Address, Key, names_of
from ..values.by_row import RowValue
from ..values.form import AXIS_NAMES
from ..values.selection import Selection, select_layers
from .cells import Cell, Cells
from .passes import Passes

_ROUNDING = 1e-4  # of a score
_KEPT_IN_A_MEAN = ("head", "channel", "feature")


class Sweep(list[dict[str, Any]]):
    """A line for each cell. `score` is that of `x`, and `source_score` that of `source`."""

    score: float
    source_score: float | None = None
    tokens: list[str] | None = None  # of the first text


class _Held(NamedTuple):
    value: RowValue
    done: int  # pieces of the pass before it


class _Keeper(JobWatcher):
    """With `slopes`, each value has a zero added, whose gradient is the value's."""

    def __init__(self, layers: Selection, passes: Passes, slopes: bool = False) -> None:
        super().__init__()
        self.held: dict[Key, _Held] = {}
        self.zeros: dict[Key, Tensor] = {}
        self._passes, self._grad_of_output = passes, slopes
        self._attach(layers)

    def _value(self, call: Call, whole: Any) -> Any:
        value = call.value(whole)
        by_row = value.by_row
        own, by_row.tensor = by_row.tensor, by_row.tensor.detach().clone()
        self.held[call.key] = _Held(by_row, self._passes.done if call.key.call == 0 else 0)
        if not self._grad_of_output:
            return None
        self.zeros[call.key] = zero = torch.zeros_like(by_row.tensor, requires_grad=True)
        return value.replaced_in(whole, own + zero)


class _Patcher(JobWatcher):
    """Each copy of the batch gets another cell."""

    _edits = True

    def __init__(self, layer: Selection, new: Tensor, masks: list[Tensor]) -> None:
        super().__init__()
        self._new, self._masks = new, masks
        self._attach(layer)

    def _value(self, call: Call, whole: Any) -> Any:
        value = call.value(whole)
        copies = value.by_row.tensor.chunk(len(self._masks))
        new = self._new.to(value.tensor.dtype)
        patched = [
            torch.where(mask, new, old) for mask, old in zip(self._masks, copies, strict=True)
        ]
        return value.replaced_in(whole, torch.cat(patched))


class _Means(Job):
    """Each unit's, over all rows and real positions."""

    any_order = True
    keeps_rows = False

    def __init__(self, layers: Selection) -> None:
        self._layers, self.addresses = layers, list(layers)
        self._totals: dict[Key, tuple[Any, Any]] = defaultdict(lambda: (0, 0))

    def run(self, batch: Batch) -> None:
        passes = Passes(batch)
        with _Keeper(self._layers, passes) as keeper:
            passes.run(through=keeper.forward)
        for key, (value, _) in keeper.held.items():
            kept = [n for n, name in enumerate(value.axes) if name in _KEPT_IN_A_MEAN]
            others = [
                n
                for n in range(value.tensor.ndim)
                if n not in (kept or [value.tensor.ndim - 1]) or not n
            ]
            real = value.real()
            real = (
                torch.ones_like(value.tensor, dtype=torch.bool)
                if real is None
                else real.expand_as(value.tensor)
            )
            total, count = self._totals[key]
            total = total + widened(value.tensor).where(real, 0).sum(others, keepdim=True)
            self._totals[key] = total, count + real.sum(others, keepdim=True)

    def of(self, key: Key) -> Tensor:
        total, count = self._totals[key]
        mean: Tensor = total / count
        return mean


class _Sweeping(Job):
    any_order = True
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
        self.changes: dict[Key, dict[Cell, float]] = {}  # summed over the rows, as the scores are
        self.score = self.source_score = self.magnitude = 0.0

    def _replacements(self, batch: Batch, held: dict[Key, _Held]) -> dict[Key, Tensor]:
        if isinstance(self._other, _Means):
            return {key: self._other.of(key) for key in held}
        if self._other is None:
            return {key: own.value.tensor.new_zeros(()) for key, own in held.items()}
        rows = [0] * len(batch.rows) if self._other.size == 1 else batch.rows
        passes = Passes(replace(self._other.take(rows), rows=batch.rows, labels=batch.labels))
        with _Keeper(self._layers, passes) as keeper, torch.no_grad():
            self.source_score += float(self._scores(passes, through=keeper.forward).sum())
        for key, (own, _) in held.items():
            theirs = keeper.held[key].value if key in keeper.held else None
            if (
                theirs is None
                or theirs.tensor.shape != own.tensor.shape
                or _padding(theirs) != _padding(own)
            ):
                raise InputError(
                    f"At layer '{own.layer}', rows {listing(map(position, batch.rows), quote='')} "
                    "of `x` and `source` differ in size or in their number of tokens."
                )
        return {key: keeper.held[key].value.tensor for key in held}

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
        passes = Passes(batch)
        with _Keeper(self._layers, passes, self._by_gradient) as keeper:
            output = passes.run(keep=not self._by_gradient, through=keeper.forward)
            scores = self._target.per_row(output, passes.batch)
        del output
        self.score += float(scores.detach().sum())
        self.magnitude += float(scores.detach().abs().sum())
        new = self._replacements(batch, keeper.held)
        if self._by_gradient and keeper.zeros:
            zeros = list(keeper.zeros.values())
            found = zip(slopes(scores.sum(), zeros), zeros, strict=True)
            gradients = [zero.detach() if own is None else own for own, zero in found]
        for number, (key, held) in enumerate(keeper.held.items()):
            cells = Cells(held.value, self._by)
            if self._by_gradient:
                changes = cells.sums(widened(gradients[number]) * (new[key] - held.value.tensor))
            else:
                changes = self._tried(passes, key, held, cells, new[key], scores)
            known = self.changes.setdefault(key, defaultdict(float))
            for cell, change in zip(cells.all, changes, strict=True):
                known[cell] += change

    def _tried(
        self, passes: Passes, key: Key, held: _Held, cells: Cells, new: Tensor, scores: Tensor
    ) -> list[float]:
        layer = {Address(*key.site, key.call): held.value.origin.module}
        can_tile = not any(edit._minds_batches for edit in active_edits(passes.batch.model))
        changes: list[float] = []
        for some in split(
            range(len(cells.all)), max(self._rows_at_once // len(scores), 1) if can_tile else 1
        ):
            checkpoint()
            with _Patcher(layer, new, [cells.mask(cells.all[n]) for n in some]) as patcher:
                found = self._scores(passes, len(some), skip=held.done, through=patcher.forward)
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
) -> Sweep:
    """The mean score when each of `layers` gets its values from `source`, or is ablated.

    >>> cells = patch_sweep(model, x, versus(0, 1), "1", by="feature", ablate="mean")
    >>> len(cells), list(cells[0])
    (8, ['layer', 'feature', 'score', 'recovered'])

    `by` names axes along which to do that one place at a time. `positions` is where the score is
    read. With `method="gradient"` all cells are estimated from one backward pass.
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
    given, other = source_for(model, x), None if source is None else source_for(model, source)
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
        with loop.progress(given.size, progress):
            loop.run(job)
    silent = silence.unheard(selected, job.changes, {}, silence.NOT_CALLED)
    silence.report_silent(silent, fatal=not job.changes)
    return _table(job, given, axes, names_of(job.changes, selected), other is not None)


def _table(job: _Sweeping, x: Source, by: list[str], names: dict[Key, str], patched: bool) -> Sweep:
    rows, gap = x.size or 1, job.source_score - job.score
    if patched and abs(gap) <= _ROUNDING * job.magnitude:
        gap = 0
        warn(
            "equal_scores",
            "`x` and `source` have the same mean score, so there is nothing to recover. If rows "
            "are patched in both directions, give each its own `target`.",
        )
    table = Sweep(
        {
            "layer": names[key],
            **dict(zip(by, cell, strict=True)),
            "score": (job.score + change) / rows,
            "recovered": change / gap if patched and gap else None,
        }
        for key, cells in job.changes.items()
        for cell, change in sorted(cells.items())
    )
    table.score, table.source_score = job.score / rows, job.source_score / rows if patched else None
    table.tokens = x.texts.token_columns([0])["token"] if x.texts else None
    return table
