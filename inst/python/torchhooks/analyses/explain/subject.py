"""The subject of an attribution: cells of the input or of a layer, and the tensors behind them.

A `Scorer` runs copies of a batch's rows with other values for those tensors.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inspection.infer_axes import infer_axes
from ...run.changes import Changes, Replacement, gradients_of
from ...run.passes import Passes
from ...run.score import Score
from ...utils.errors import CaptureError, InputError
from ...utils.interrupts import checkpoint
from ...utils.nested import Path, tensor_paths
from ...utils.tensors import dense, widened
from ...values.address import Address
from ...values.answers import replaced_before_answer, without_answer
from ...values.axes import Names
from ...values.by_row import RowValue
from ...values.selection import Selection
from ...values.value import LayerTensor

_NUMBERS_PER_CPU_PASS, _NUMBERS_PER_GPU_PASS = 2**20, 2**23
_NUMBERS_PER_TOKEN, _MOST_ROWS = 1024, 1024


@dataclass
class Part:
    """A tensor [row, ...] that can be varied `at` an argument's path or a layer's address.

    Its `baseline` is `start`, or else zero, wherever it is varied. With `columns`, its places on
    the second axis stand for those cells (-1 for none), and their features are summed.
    """

    at: Path | Address
    value: Tensor
    start: InitVar[Tensor | None]
    real: Tensor | None  # false at padding, which is never varied
    columns: Tensor | None = None
    baseline: Tensor = field(init=False)

    def __post_init__(self, start: Tensor | None) -> None:
        start = torch.zeros_like(self.value) if start is None else start
        if start.numel() != self.value.numel():
            raise InputError(f"Layer '{self.at}' gives values of another size for the baseline.")
        self.baseline = self.held(start.to(self.value).reshape(self.value.shape))

    def held(self, varied: Tensor, picks: Tensor | slice = slice(None)) -> Tensor:
        """Return `varied`, with padding and places that stand for no cell held at their values.

        `picks` says which row of the batch each row of `varied` belongs to.
        """
        if self.real is not None:
            varied = varied.where(self.real[picks], self.value[picks])
        if self.columns is not None:
            varied = varied.where(self._along(self.columns >= 0)[None], self.value[picks])
        return varied

    def _along(self, by_place: Tensor) -> Tensor:
        """Add trailing axes to a tensor [..., place], so that it broadcasts against the value."""
        return by_place.reshape(*by_place.shape, *[1] * (self.value.ndim - 2))

    def cells(self, by_element: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Sum a tensor that is shaped as the value into the subject's cells."""
        if self.columns is None:
            return by_element
        by_place = by_element.reshape(len(by_element), len(self.columns), -1).sum(2)
        # A column of -1 goes to a spare cell.
        cells = by_place.new_zeros(len(by_place), shape[0] + 1)
        return cells.index_add(1, self.columns % (shape[0] + 1), by_place)[:, :-1]

    def elements(self, cells: Tensor) -> Tensor:
        """Turn a mask of cells [n, ...] into one that broadcasts against the value."""
        if self.columns is None:
            return cells
        return self._along(cells[:, self.columns] & (self.columns >= 0))


@dataclass
class Subject:
    """One array of the result, with the parts that are varied to compute it."""

    name: str
    parts: list[Part]
    shape: tuple[int, ...]  # of one row
    axes: Names  # including the axis of rows
    kind: str  # "text", "table", "picture", "sound", "layer" or "array"
    has_result: Tensor | None = None  # false where the result is NaN

    def cells(self, by_part: list[Tensor]) -> Tensor:
        """Sum a tensor for each part into one array of cells."""
        first, *others = (p.cells(t, self.shape) for p, t in zip(self.parts, by_part, strict=True))
        return sum(others, first)

    def hold(self, cells: Tensor) -> None:
        """Make some `cells` their own baseline, so that they are never removed."""
        for part in self.parts:
            part.baseline = part.value.where(part.elements(cells), part.baseline)

    def differs(self) -> Tensor:
        """Return a mask of the cells in which the rows differ from their baseline."""
        return self.cells([(part.value != part.baseline).float() for part in self.parts]) > 0

    def marked(self, cells: Tensor) -> Tensor:
        """Put NaN into the cells that have no result."""
        return cells if self.has_result is None else cells.where(self.has_result, torch.nan)


def putting_in(new: Mapping[Address, Tensor]) -> dict[Address, Replacement]:
    """Return replacements that put these tensors, which have their rows first, into layers."""

    def replacement(rows: Tensor, layer_tensor: LayerTensor) -> Tensor:
        value = infer_axes(layer_tensor)
        return replaced_before_answer(
            value, rows.reshape(without_answer(value).by_row.tensor.shape).clone()
        )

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

    `score` must already have settled what it reads for this batch. With `settles`, the one pass is
    of the rows as they are, and does that itself.
    """

    def __init__(
        self, batch: Batch, parts: list[Part], layers: Selection, score: Score, at_once: int
    ) -> None:
        self.batch, self.parts, self.at_once = batch, parts, at_once
        self.rows = torch.arange(len(batch.rows))
        self.device = parts[0].value.device
        self.reached: set[int] = set()  # the parts that have had a gradient
        self._layers = {p.at: layers[p.at] for p in parts if isinstance(p.at, Address)}
        self._score = score
        self.settles = False
        self.latest = torch.empty(0)  # the scores of the latest pass with gradients

    def pairs(self, rows: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each of `rows` paired with each number below `count`, a pass at a time."""
        for start in range(0, len(rows) * count, self.at_once):
            pairs = torch.arange(start, min(start + self.at_once, len(rows) * count))
            yield rows[pairs // count].to(self.device), (pairs % count).to(self.device)

    def scores(self, picks: Tensor, points: list[Tensor]) -> Tensor:
        """Score the batch's rows at `picks`, with `points` as the parts' values for each."""
        checkpoint()
        batch = self.batch.repeated(picks.tolist())
        new = {}
        for part, point in zip(self.parts, points, strict=True):
            if isinstance(part.at, Address):
                new[part.at] = point
            else:
                shape = (len(point), *batch.argument(part.at).shape[1:])
                batch = batch.with_argument(part.at, point.reshape(shape).clone())
        scores = []
        for sign, settled in self._score.terms:
            term = settled if self.settles else settled.repeated(picks.tolist())
            own = term.continued(batch if len(self._score.terms) == 1 else batch.copy())
            with Changes(self._layers, replace=putting_in(new), as_edit=True) as changes:
                if self.settles:
                    of_term = term.first_scores(Passes(own), changes=changes)[None]
                elif term.places is None:
                    of_term = term.of_copies(changes.forward(own.model, own), own, 1)
                else:
                    of_term = term.scores(Passes(own), changes=changes)
            scores.append(of_term[0] if sign > 0 else -of_term[0])
        return sum(scores[1:], scores[0])

    def without(self, subjects: list[Subject], picks: Tensor, cells: Sequence[Tensor]) -> Tensor:
        """Score the rows at `picks`, with each subject at its baseline within a mask of `cells`."""
        points = [
            part.baseline[picks].where(
                part.elements(mask.reshape(-1, *subject.shape)), part.value[picks]
            )
            for subject, mask in zip(subjects, cells, strict=True)
            for part in subject.parts
        ]
        return as_scores(self.scores(picks, points))

    def gradients(self, picks: Tensor, points: list[Tensor]) -> list[Tensor]:
        """Return the gradient of the scores at each of `points`, or zeros where there is none."""
        leaves = [point.detach().requires_grad_() for point in points]
        scores = self.scores(picks, leaves)
        gradients, self.latest = gradients_of(scores.sum(), leaves), as_scores(scores.detach())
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
