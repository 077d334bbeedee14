"""The job of `patch_sweep`. Several cells run together, as copies of one batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...hooks.lifetime import active_edits
from ...inputs.batch import Batch
from ...inputs.source import Source, split
from ...inspection.facts import is_said_to_mix_rows
from ...inspection.infer_axes import infer_axes
from ...inspection.wiring import block_number
from ...run.changes import Changes
from ...run.passes import Passes
from ...run.score import Score, ScoringJob
from ...run.terms import Term
from ...utils.errors import InputError, listing, position
from ...utils.interrupts import checkpoint
from ...utils.rows import corner
from ...utils.tensors import widened
from ...values.address import Address, Key
from ...values.by_row import RowValue
from ...values.positions import Positions
from ...values.selection import Selection
from ...values.value import LayerTensor, Value
from .cells import Cells
from .donors import UnitMeans, partner_passes
from .paths import Paths
from .stream import Stream
from .sweep_table import Place, SweepTable


def _copy_for_each_row(layer_tensor: LayerTensor) -> Tensor:
    """Give each row its own copy, so that a value which all rows share gets a gradient for each."""
    value = infer_axes(layer_tensor)
    return value.from_rows(value.by_row.tensor.clone())


def _patched(new: Tensor, masks: list[Tensor], layer_tensor: LayerTensor) -> Tensor:
    """Put `new` into each copy of the batch, within that copy's cell of `masks`."""
    value = infer_axes(layer_tensor)
    copies = zip(masks, value.by_row.tensor.chunk(len(masks)), strict=True)
    return value.from_rows(torch.cat([new.to(old.dtype).where(mask, old) for mask, old in copies]))


def _padding(value: RowValue) -> list[list[list[bool]]]:
    return [tokens.real.tolist() for tokens in value.tokens.values() if tokens.is_padded]


def _numbers(scores: Tensor) -> np.ndarray:
    return scores.detach().cpu().double().numpy()


@dataclass
class Sweeping(ScoringJob):
    """The job that finds how much replacing each cell changes each row's score.

    The `donor` of the new values is another input, the means, or None for zeros.
    """

    keeps_rows = uses_cache = False
    takes_rows_apart = True

    layers: Selection
    score: Score
    by: list[str]
    at: list[Positions]
    to: list[str] | None
    donor: Source | UnitMeans | None
    rows_at_once: int
    by_gradient: bool
    table: SweepTable

    def __post_init__(self) -> None:
        self.addresses = list(self.layers)
        self.any_order = not self.score.has_function  # a function may hold data in the rows' order
        self._as_edit = self.to is None  # paths are followed after any plain hooks

    def _replacements(
        self, batch: Batch, term: Term, sign: int, values: dict[Key, RowValue]
    ) -> dict[Key, Tensor]:
        """Return what to put in place of each value, and add to the scores of any source."""
        if isinstance(self.donor, UnitMeans):
            return {
                key: self.donor.of[key].value[corner(old.tensor.shape)]
                for key, old in values.items()
            }
        if self.donor is None:
            return {key: old.tensor.new_zeros(()) for key, old in values.items()}
        passes = partner_passes(self.donor, batch, self.score, term)
        with Changes(self.layers, keep=True, as_edit=self._as_edit) as changes, torch.no_grad():
            scores = term.scores(passes, changes=changes)[0]
        self.table.scores[1, list(batch.rows)] += sign * _numbers(scores)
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
        changes: dict[Place, np.ndarray] = {}
        for sign, term in self.score.terms:
            for place, change in self._sweep(term.begin(batch), term, sign):
                changes[place] = changes.get(place, 0) + sign * change
        self.table.add(batch.rows, changes)

    def _sweep(self, batch: Batch, term: Term, sign: int) -> Iterator[tuple[Place, np.ndarray]]:
        passes, grad = Passes(batch), self.by_gradient
        replace = dict.fromkeys(self.layers, _copy_for_each_row) if grad else None
        with Changes(self.layers, True, replace, grad, as_edit=self._as_edit) as unpatched:
            scores = term.first_scores(passes, keep=not grad, changes=unpatched)
            unpatched.backward(scores.sum())
        self.table.scores[0, list(batch.rows)] += sign * _numbers(scores)
        values = {key: infer_axes(kept) for key, kept in unpatched.values.items()}
        new = self._replacements(batch, term, sign, {key: v.by_row for key, v in values.items()})
        paths = self._paths(passes, term) if self.to else None
        for key, value in values.items():
            if "head" in self.by:
                self.table.blocks[key] = block_number(passes.batch.layout, key.site.path)
            for at, positions in enumerate(self.at or [None]):
                cells = Cells(value.by_row, self.by, positions)
                self.table.check_size(len(cells.all) * len(values) * max(len(self.at), 1))
                if paths:
                    changes = self._path_changes(paths, value, cells, new[key])
                elif grad:
                    changes = _estimates(unpatched, value, cells, new[key])
                else:
                    changes = self._exact_changes(passes, term, value, cells, new[key], scores)
                yield from zip((Place(key, at, cell) for cell in cells.all), changes, strict=True)

    def _paths(self, passes: Passes, term: Term) -> Paths:
        stream, source = Stream(passes, partial(term.scores, keep=True)), None
        if isinstance(self.donor, Source):
            source = Stream(partner_passes(self.donor, passes.batch, self.score, term))
        stream.check(source)
        return Paths(stream, term, self.to or [])

    def _path_changes(
        self, paths: Paths, value: Value, cells: Cells, new: Tensor
    ) -> list[np.ndarray]:
        layer = {Address(*value.key.site, value.key.call): value.origin.module}
        patches = ((layer, partial(_patched, new, [cells.mask(cell)])) for cell in cells.all)
        return [_numbers(paths.changes(value, patch)) for patch in patches]

    def _exact_changes(
        self, passes: Passes, term: Term, value: Value, cells: Cells, new: Tensor, scores: Tensor
    ) -> list[np.ndarray]:
        """Patch each cell in turn, and return the changes of the rows' scores for each."""
        address, skip = Address(*value.key.site, value.key.call), passes.pieces_before(value.key)
        can_tile = not any(edit._minds_batches for edit in active_edits(passes.batch.model))
        can_tile &= not (is_said_to_mix_rows(passes.batch.model) or passes.batch.layout.row_dims)
        # A cell that has its new values already needs no pass, as most sparse features do.
        moving = cells.sums((value.by_row.tensor != new).float()).any(1).nonzero()[:, 0].tolist()
        changes = np.zeros((len(cells.all), len(scores)))
        copies = max(self.rows_at_once // len(scores), 1) if can_tile else 1
        for group in split(moving, copies):
            checkpoint()
            patch = {address: partial(_patched, new, [cells.mask(cells.all[n]) for n in group])}
            with Changes({address: value.origin.module}, replace=patch, as_edit=True) as patching:
                patched_scores = term.scores(passes, len(group), skip=skip, changes=patching)
            changes[list(group)] = _numbers(patched_scores - scores)
        return list(changes)


def _estimates(unpatched: Changes, value: Value, cells: Cells, new: Tensor) -> list[np.ndarray]:
    """Estimate the changes of the rows' scores for each cell, from the gradient."""
    old = value.by_row.tensor
    if value.key not in unpatched.gradients:
        return list(np.zeros((len(cells.all), len(old))))
    gradient = unpatched.gradients[value.key].tensor
    gradient = gradient if value.is_shared else value.arrange(gradient, len(old))
    return list(cells.sums(widened(gradient) * (new - old)).numpy())
