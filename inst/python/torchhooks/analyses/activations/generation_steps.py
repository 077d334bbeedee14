"""The steps of a generation, joined into one run of tokens for each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hooks.call import Call
from ...utils.rows import join_rows
from ...values.axes import TOKEN_AXES
from ...values.by_row import RowValue
from ...values.positions import Tokens


class Steps:
    """The values that one call of a layer gave at each step of a generation.

    A value whose tokens are not the generated ones is kept from the first step alone.
    """

    def __init__(self, call: Call, first: RowValue) -> None:
        self.call, self._first = call, first
        self._axis = (first.token_axes or [0])[0]
        self._rows = [[first.of_rows([row])[0].clone()] for row in range(len(first.tensor))]
        layout, details = first.origin.layout, first.details[self._axis]
        sequences = layout.sequences.items() if layout else ()
        generated = next((name for name, sequence in reversed(sequences) if sequence.ids), None)
        self._grows = bool(self._axis) and details.sequence in (generated, None)
        keys = first.details[-1]
        self._is_self_attention = keys.name == "key" and keys.sequence == details.sequence

    def add(self, value: RowValue) -> None:
        for row, steps in enumerate(self._rows if self._grows else ()):
            steps.append(value.of_rows([row])[0].narrow(self._axis - 1, -1, 1).clone())

    def _row(self, steps: list[Tensor]) -> Tensor:
        if not self._grows:
            return steps[0]
        axis = self._axis - 1
        if self._is_self_attention:  # later keys, and those that a window dropped, have no weight
            ends = range(steps[0].shape[-1], steps[0].shape[-1] + len(steps))
            pairs = zip(steps, ends, strict=True)
            steps = [F.pad(step, (end - step.shape[-1], ends[-1] - end)) for step, end in pairs]
        return join_rows([step.movedim(axis, 0) for step in steps]).movedim(0, axis)

    def joined(self, counts: list[int]) -> RowValue:
        """Join each row's prompt with as many steps as `counts` says that it has new tokens."""
        rows = [
            self._row(steps[: count + 1]) for steps, count in zip(self._rows, counts, strict=True)
        ]
        first = self._first
        origin = first.origin._replace(layout=None, inner=None)
        # A token axis that grew holds the generated text. Any other has tokens of its own.
        details = [
            detail._replace(sequence=None, own=detail.name in TOKEN_AXES and not self._grows)
            for detail in first.details
        ]
        value = RowValue(origin, join_rows([row[None] for row in rows]), tuple(details))
        for axis in first.token_axes:
            width = value.tensor.shape[axis]
            real = torch.arange(width) < torch.tensor([[row.shape[axis - 1]] for row in rows])
            value.tokens[axis] = Tokens(real.to(value.tensor.device), width)
        return value
