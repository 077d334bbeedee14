"""The places of a sequence's real tokens on one axis of a value, and `positions` among them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import ArgumentError, ShapeError, check_count, counted, position
from ..utils.rows import Rows
from ..utils.tensors import as_vector
from ..utils.types import ArrayLike
from .axes import Axis
from .layout import Excerpt, Layout
from .sequences import Sequence


class Tokens(NamedTuple):
    """The places of the real tokens on one axis of a value."""

    real: Tensor  # [row, position]; true for the model's added tokens too, but not for its padding
    width: int  # without the padding that the model added
    before: int = 0  # how many tokens the model added in front
    after: int = 0  # and at the end
    past: list[int] | None = None  # each row's tokens in earlier passes, which a cache holds
    appended: int = 0  # how many tokens of an answer follow each row's own

    @property
    def is_padded(self) -> bool:
        return not bool(self.real.all())

    def columns(self) -> list[list[int]]:
        """Return the columns of each row's real tokens."""
        return [np.flatnonzero(row).tolist() for row in self.real.cpu().numpy()]

    def given_columns(self) -> list[list[int]]:
        """Return the columns of each row's real tokens, without the model's or an answer's."""
        others = self.after + self.appended
        return [real[self.before : len(real) - others] for real in self.columns()]

    def without_last(self, count: int) -> "Tokens":
        """Take the last `count` real positions of each row for padding."""
        kept = self.real.cumsum(1) <= self.real.sum(1, keepdim=True) - count
        return self._replace(real=self.real & kept)

    def with_unseen(self, unseen: list[bool]) -> "Tokens":
        """Add a last column for the rows whose text has one more token than was run."""
        column = torch.tensor(unseen, device=self.real.device)[:, None]
        return self._replace(real=torch.cat([self.real, column], 1))


def _past(sequence: Sequence) -> list[int] | None:
    """Return how many of each row's tokens are in a cache, or None if there is no cache."""
    cached = sequence.real.shape[1] - sequence.length
    return sequence.real[:, :cached].sum(1).tolist() if cached else None


def followed(axis: Axis, sequence: Sequence, size: int) -> Tokens | None:
    """Locate the tokens on an axis that a dry run traced back to the sequence, if possible."""
    if axis.thinned and sequence.spectrogram:  # the frames that begin within the sound
        starts = torch.arange(size, device=sequence.real.device) * sequence.length // size
        return Tokens(sequence.current[:, starts], size)
    if not axis.aligned:
        return None
    mask_width = sequence.real.shape[1]
    if (
        size == mask_width != sequence.length
        or sequence.length + max(axis.extra, 0) < size < mask_width
    ):
        # These are keys, with those that a cache keeps.
        return Tokens(sequence.real[:, mask_width - size :], size)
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
    """Locate the tokens on an axis of which only the size is known, by a mask of that shape."""
    for sequence in sequences:
        if sequence.real.shape == shape:
            return Tokens(sequence.real, shape[1], max(axis.before, 0))
        if sequence.current.shape == shape:
            return Tokens(sequence.current, shape[1], past=_past(sequence))
    return None


class Positions:
    """A choice among each row's real tokens: one list for all rows, or a list for each."""

    def __init__(self, positions: ArrayLike) -> None:
        listed = positions.tolist() if hasattr(positions, "tolist") else positions
        listed = list(listed) if isinstance(listed, list | tuple | range) else [listed]
        self.per_row = any(np.ndim(item) for item in listed)
        self.lists = [
            [check_count(p, "positions", -(2**31)) for p in as_vector(item).tolist()]
            for item in (listed if self.per_row else [listed])
        ]
        if not any(self.lists):
            raise ArgumentError("`positions` must have at least one position.")

    def _for_rows(self, layout: Layout | None, rows: int) -> list[list[int]]:
        count = len(self.lists)
        places: Rows | None
        if count == 1:
            places = [0] * rows
        elif layout is not None and layout.size == rows:
            places = layout.rows_among(count)
        else:
            places = range(rows) if count == rows else None
        if places is None:
            total = (layout and layout.labels.size) or rows
            raise ArgumentError(f"`positions` is a list of {count}, but there are {total} rows.")
        return [self.lists[place] for place in places]

    def columns(
        self, tokens: Tokens, layout: Layout | None, where: str, in_prompt: bool = False
    ) -> list[list[int]]:
        """Return each row's chosen columns. `where` says in a message whose tokens these are.

        In windows and generations, positions count through the whole text, unless `in_prompt`.
        """
        chosen = []
        excerpts = layout.excerpts if layout and not in_prompt else None
        for row, (real_columns, wanted) in enumerate(
            zip(tokens.given_columns(), self._for_rows(layout, len(tokens.real)), strict=True)
        ):
            count = excerpts[row].length if excerpts else len(real_columns)
            if not excerpts and tokens.past is not None:  # skip positions of other passes
                past = tokens.past[row]
                wanted = [p if p < 0 else p - past for p in wanted if not 0 <= p < past]
                wanted = [p for p in wanted if -count <= p < count]
            is_growing = bool(excerpts and layout and layout.generation)
            if outside := [p for p in wanted if p < -count or (p >= count and not is_growing)]:
                raise ShapeError(
                    f"Row {row_number(layout, row)} has no position {position(outside[0])} "
                    f"{where}, as it has {counted(count, 'token')}."
                )
            columns = columns_by_place(real_columns, excerpts[row] if excerpts else None)
            places = (p + count if p < 0 else p for p in wanted)
            chosen.append([columns[place] for place in places if place in columns])
        return chosen


def columns_by_place(columns: list[int], excerpt: Excerpt | None) -> dict[int, int]:
    """Return the columns of a row's tokens, by their places in its whole text."""
    if excerpt is None or len(excerpt.places) == len(columns):
        return dict(zip(excerpt.places if excerpt else range(len(columns)), columns, strict=True))
    # These are the keys of a cache.
    return dict(enumerate(columns, max(excerpt.places[-1] + 1 - len(columns), 0)))


def row_number(layout: Layout | None, row: int) -> int:
    """Return the number by which the user knows a row of the pass."""
    return position(layout.input_rows[row] if layout and row < len(layout.rows) else row)


def as_mask(columns: list[list[int]], size: int) -> Tensor:
    mask = torch.zeros(len(columns), size, dtype=torch.bool)
    rows = [row for row, row_columns in enumerate(columns) for _ in row_columns]
    mask[rows, [column for row_columns in columns for column in row_columns]] = True
    return mask
