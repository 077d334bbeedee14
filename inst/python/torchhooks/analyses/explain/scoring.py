"""Forward passes that score copies of a batch's rows, with other values for their parts."""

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

_NUMBERS_PER_CPU_PASS, _NUMBERS_PER_GPU_PASS = 2**20, 2**23
_NUMBERS_PER_TOKEN, _MOST_ROWS = 1024, 1024


def putting_in(new: Mapping[Address, Tensor]) -> dict[Address, Replacement]:
    """Return replacements that put these tensors, which have their rows first, into layers."""

    def replacement(rows: Tensor, layer_tensor: LayerTensor) -> Tensor:
        value = infer_axes(layer_tensor)
        return value.from_rows(rows.reshape(value.by_row.tensor.shape).clone())

    return {address: partial(replacement, rows) for address, rows in new.items()}


def held_by(changes: Changes) -> dict[Address, RowValue]:
    """Return the values that `changes` kept, by the address of each call."""
    return {Address(*key.site, key.call): value for key, value in changes.by_row().items()}


def as_scores(scores: Tensor) -> Tensor:
    """Return scores as floats on the CPU, which can be subtracted even if they were classes."""
    return widened(dense(scores if scores.is_floating_point() else scores.float())).cpu()


def rows_per_pass(batch: Batch, parts: list[Part]) -> int:
    """Choose how many rows to run at once, so that a pass takes similar memory for any input."""
    layout = batch.layout
    tokens = sum(s.length for s in layout.sequences.values() if s.ids) * _NUMBERS_PER_TOKEN
    input_size = sum(tensor.numel() for _, tensor in tensor_paths(layout.inputs))
    size = max(input_size, sum(part.value.numel() for part in parts)) // len(batch.rows)
    room = _NUMBERS_PER_CPU_PASS if parts[0].value.is_cpu else _NUMBERS_PER_GPU_PASS
    return min(max(room // max(size, tokens, 1), 1), _MOST_ROWS)


class Scorer:
    """The target's score for one batch, as a function of its parts' values.

    `target` must already have settled what it reads for this batch.
    """

    def __init__(
        self, batch: Batch, parts: list[Part], layers: Selection, target: Target, at_once: int
    ) -> None:
        self.batch, self.parts, self.at_once = batch, parts, at_once
        self.rows = torch.arange(len(batch.rows))
        self.device = parts[0].value.device
        self.reached: set[int] = set()  # the parts that have had a gradient
        self._layers = {p.at: layers[p.at] for p in parts if isinstance(p.at, Address)}
        self._target = target

    def pairs(self, rows: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of `rows` paired with each number below `count`, a pass at a time."""
        for start in range(0, len(rows) * count, self.at_once):
            pairs = torch.arange(start, min(start + self.at_once, len(rows) * count))
            yield rows[pairs // count].to(self.device), (pairs % count).to(self.device)

    def scores(self, picks: Tensor, points: list[Tensor]) -> Tensor:
        """Score the batch's rows at `picks`, with `points` as the parts' values for each."""
        checkpoint()
        batch = self.batch.repeated(picks.tolist())
        target = self._target.repeated(picks.tolist())
        new = {}
        for part, point in zip(self.parts, points, strict=True):
            if isinstance(part.at, Address):
                new[part.at] = point
            else:
                shape = (len(point), *batch.argument(part.at).shape[1:])
                batch = batch.with_argument(part.at, point.reshape(shape).clone())
        with Changes(self._layers, replace=putting_in(new), as_edit=True) as changes:
            if target.places is None:
                return target.of_copies(changes.forward(batch.model, batch), batch, 1)[0]
            logits = Passes(batch).run(target.places, changes=changes)
            return target.of_logits(logits[0], batch)

    def gradients(self, picks: Tensor, points: list[Tensor]) -> list[Tensor]:
        """Return the gradient of the scores at each of `points`, or zeros where there is none."""
        leaves = [point.detach().requires_grad_() for point in points]
        gradients = gradients_of(self.scores(picks, leaves).sum(), leaves)
        self.reached |= {number for number, grad in enumerate(gradients) if grad is not None}
        if not self.reached:
            raise CaptureError(
                "The target has no gradient there: the model, or `target`, takes a step that is "
                'not differentiable. `method = "occlusion"` needs none.'
            )
        return [
            widened(torch.zeros_like(leaf) if grad is None else dense(grad))
            for leaf, grad in zip(leaves, gradients, strict=True)
        ]

    @torch.no_grad()
    def at_baseline(self) -> Tensor:
        """Score every row of the batch with its parts at their baselines."""
        passes = (picks for picks, _ in self.pairs(self.rows, 1))
        scores = [self.scores(picks, [p.baseline[picks] for p in self.parts]) for picks in passes]
        return as_scores(torch.cat(scores))
