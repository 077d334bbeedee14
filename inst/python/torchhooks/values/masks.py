"""Where a sequence's real tokens are on one axis of a value, and `positions` among them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ArgumentError, ShapeError, check_count, position
from ..core.rows import Rows
from .form import Axis
from .layout import Layout
from .sequences import Sequence


class Tokens(NamedTuple):
    real: Tensor  # [row, position]; what the model added counts, and what it filled up does not
    width: int  # without that filling
    before: int = 0
    after: int = 0
    past: list[int] | None = None  # each row's tokens in earlier passes, which a cache holds

    @property
    def is_padded(self) -> bool:
        return not bool(self.real.all())

    def columns(self) -> list[list[int]]:
        """Of each row's real positions."""
        return [np.flatnonzero(row).tolist() for row in self.real.cpu().numpy()]


def _past(sequence: Sequence) -> list[int] | None:
    cached = sequence.real.shape[1] - sequence.length
    return sequence.real[:, :cached].sum(1).tolist() if cached else None


def followed(axis: Axis, sequence: Sequence, size: int) -> Tokens | None:
    """For an axis that a trial traced back to the sequence."""
    if axis.thinned and sequence.spectrogram:  # the frames that begin within the sound
        starts = torch.arange(size, device=sequence.real.device) * sequence.length // size
        return Tokens(sequence.current[:, starts], size)
    if not axis.aligned:
        return None
    known = sequence.real.shape[1]
    if size == known != sequence.length or sequence.length + max(axis.extra, 0) < size < known:
        return Tokens(sequence.real[:, known - size :], size)  # keys, with those that a cache keeps
    mask, width = sequence.current, sequence.length + axis.extra
    if not 0 < width <= size or (size > width and axis.after):
        return None
    if (axis.before, axis.after, size) == (0, 0, sequence.length):
        return Tokens(mask, size, past=_past(sequence))
    before = max(axis.before, 0)
    real = mask.new_zeros(len(mask), size)
    if axis.extra == axis.before + axis.after:
        real[:, before : width - axis.after] = mask[:, before - axis.before :]
        real[:, :before] = True
    else:  # a convolution or a slice made each row as much longer or shorter
        ends = mask.sum(1, keepdim=True) + axis.extra - axis.after
        real = torch.arange(size, device=mask.device) < ends
    real[:, width - axis.after : width] = True
    return Tokens(real, width, before, axis.after, _past(sequence))


def fitting(sequences: Iterable[Sequence], shape: tuple[int, ...], axis: Axis) -> Tokens | None:
    """For an axis of which only the size is known."""
    for sequence in sequences:
        if sequence.real.shape == shape:
            return Tokens(sequence.real, shape[1], max(axis.before, 0))
        if sequence.current.shape == shape:
            return Tokens(sequence.current, shape[1], past=_past(sequence))
    return None


class Positions:
    """Tokens within each row's real ones: one list for all rows, or a list for each."""

    def __init__(self, positions: Any) -> None:
        listed = positions.tolist() if hasattr(positions, "tolist") else positions
        listed = list(listed) if isinstance(listed, list | tuple | range) else [listed]
        self.per_row = any(np.ndim(item) for item in listed)
        self.lists = [
            [check_count(p, "positions", -(2**31)) for p in np.atleast_1d(item).tolist()]
            for item in (listed if self.per_row else [listed])
        ]
        if not any(self.lists):
            raise ArgumentError("`positions` must have at least one position.")

    def _for_rows(self, layout: Layout | None, rows: int) -> list[list[int]]:
        count = len(self.lists)
        places: Rows | None = [0] * rows if count == 1 else range(rows) if count == rows else None
        if count > 1 and layout is not None and layout.size == rows:
            places = layout.rows_among(count)
        if places is None:
            total = (layout and layout.labels.size) or rows
            raise ArgumentError(f"`positions` is a list of {count}, but there are {total} rows.")
        return [self.lists[place] for place in places]

    def columns(
        self, tokens: Tokens, layout: Layout | None, where: str, in_prompt: bool = False
    ) -> list[list[int]]:
        """Each row's chosen columns. `where` says in a message whose tokens these are.

        In a generation they count through the whole text, unless they must be `in_prompt`.
        """
        chosen, generation = [], layout.generation if layout and not in_prompt else None
        for row, (real, wanted) in enumerate(
            zip(tokens.columns(), self._for_rows(layout, len(tokens.real)), strict=True)
        ):
            given = real[tokens.before : len(real) - tokens.after]
            if generation is not None:
                prompt, past = generation.prompts[row], generation.past[row]
                past = max(prompt + generation.step - len(given), 0) if past else 0
                wanted = [(p + prompt if -prompt <= p < 0 else p) for p in wanted]
                wanted = [
                    p - past * (p >= 0) for p in wanted if p < 0 or 0 <= p - past < len(given)
                ]
            elif tokens.past is not None:  # those of other passes are not ours to choose
                past = tokens.past[row]
                wanted = [p if p < 0 else p - past for p in wanted if not 0 <= p < past]
                wanted = [p for p in wanted if -len(given) <= p < len(given)]
            if outside := [p for p in wanted if not -len(given) <= p < len(given)]:
                raise ShapeError(
                    f"Row {row_number(layout, row)} has no position {position(outside[0])} "
                    f"{where}, as it has {len(given)} token{'s' * (len(given) != 1)}."
                )
            chosen.append([given[p] for p in wanted])
        return chosen


def row_number(layout: Layout | None, row: int) -> int:
    """A row of the pass as the user knows it."""
    return position(layout.rows[row] if layout and row < len(layout.rows) else row)


def as_mask(columns: list[list[int]], size: int) -> Tensor:
    mask = torch.zeros(len(columns), size, dtype=torch.bool)
    rows = [row for row, own in enumerate(columns) for _ in own]
    mask[rows, [column for own in columns for column in own]] = True
    return mask
