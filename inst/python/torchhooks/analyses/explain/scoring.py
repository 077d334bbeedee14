"""Passes in which parts have other values: any rows of a batch, each as often as is wanted."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...run.changes import Changes, Replacement, gradients_of
from ...run.passes import Passes
from ...run.targets import Target
from ...utils.errors import CaptureError
from ...utils.interrupts import checkpoint
from ...utils.nested import tensor_paths
from ...utils.tensors import dense, widened
from ...values.address import Address
from ...values.by_row import RowValue
from ...values.selection import Selection
from ...values.value import LayerTensor
from .subject import Part

_NUMBERS_PER_PASS = {"cpu": 2**20}, 2**23
_NUMBERS_PER_TOKEN, _MOST_ROWS = 1024, 1024


def putting_in(new: Mapping[Address, Tensor]) -> dict[Address, Replacement]:
    """Replacements by tensors that have their rows first."""

    def replacement(rows: Tensor, raw: LayerTensor) -> Tensor:
        value = infer_axes(raw)
        return value.from_rows(rows.reshape(value.by_row.tensor.shape).clone())

    return {address: partial(replacement, rows) for address, rows in new.items()}


def held_by(changes: Changes) -> dict[Address, RowValue]:
    return {Address(*key.site, key.call): value for key, value in changes.by_row().items()}


def as_scores(found: Tensor) -> Tensor:
    """On the CPU, and fit to be subtracted, even if the model gives classes."""
    return widened(dense(found if found.is_floating_point() else found.float())).cpu()


def rows_per_pass(batch: Batch, parts: list[Part]) -> int:
    """As many as keep the memory of a pass about the same for any input."""
    layout = batch.layout
    tokens = sum(s.length for s in layout.sequences.values() if s.ids) * _NUMBERS_PER_TOKEN
    given = sum(tensor.numel() for _, tensor in tensor_paths(layout.inputs))
    size = max(given, sum(part.value.numel() for part in parts)) // len(batch.rows)
    by_device, otherwise = _NUMBERS_PER_PASS
    room = by_device.get(parts[0].value.device.type, otherwise)
    return min(max(room // max(size, tokens, 1), 1), _MOST_ROWS)


class Scorer:
    """Of one batch, for which `target` has settled what it reads."""

    def __init__(
        self, batch: Batch, parts: list[Part], layers: Selection, target: Target, at_once: int
    ) -> None:
        self.batch, self.parts, self.at_once = batch, parts, at_once
        self.device = parts[0].value.device
        self.reached: set[int] = set()  # the parts that have had a gradient
        self._layers = {part.layer: layers[part.layer] for part in parts if part.layer}
        self._target = target

    def pairs(self, rows: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of the rows with each number below `count`, a pass at a time."""
        for start in range(0, len(rows) * count, self.at_once):
            pairs = torch.arange(start, min(start + self.at_once, len(rows) * count))
            yield rows[pairs // count].to(self.device), (pairs % count).to(self.device)

    def scores(self, picks: Tensor, points: list[Tensor]) -> Tensor:
        """`picks` are places in the batch, and `points` the parts' values for each."""
        checkpoint()
        batch, target = self.batch.repeated(picks.tolist()), self._target.repeated(picks.tolist())
        for part, point in zip(self.parts, points, strict=True):
            if part.argument is not None:
                shape = (len(point), *batch.argument(part.argument).shape[1:])
                batch = batch.with_argument(part.argument, point.reshape(shape).clone())
        new = {part.layer: point for part, point in zip(self.parts, points, strict=True)}
        replace = putting_in({at: point for at, point in new.items() if at})
        with Changes(self._layers, replace=replace, as_edit=True) as changes:
            if target.places is None:
                return target.of_copies(changes.forward(batch.model, batch), batch, 1)[0]
            logits = Passes(batch).run(target.places, changes=changes)
            return target.of_logits(logits[0], batch)

    def gradients(self, picks: Tensor, points: list[Tensor]) -> list[Tensor]:
        leaves = [point.detach().requires_grad_() for point in points]
        found = gradients_of(self.scores(picks, leaves).sum(), leaves)
        self.reached |= {number for number, own in enumerate(found) if own is not None}
        if not self.reached:
            raise CaptureError(
                "The target has no gradient there: the model, or `target`, takes a step that is "
                'not differentiable. `method = "occlusion"` needs none.'
            )
        return [
            widened(torch.zeros_like(leaf) if own is None else dense(own))
            for leaf, own in zip(leaves, found, strict=True)
        ]

    def of_all_rows(self, points: list[Tensor]) -> Tensor:
        with torch.no_grad():
            each = self.pairs(torch.arange(len(self.batch.rows)), 1)
            return torch.cat([self.scores(picks, [p[picks] for p in points]) for picks, _ in each])
