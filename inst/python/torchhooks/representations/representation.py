"""One layer's rows, read a block at a time wherever they are held."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from ..utils.errors import ArgumentError, InputError, listing, position, warn
from ..utils.interrupts import checkpoint
from ..utils.rows import is_padding
from ..values.axes import Names
from ..values.tokens import TokenColumns

T = TypeVar("T")

BLOCK_BYTES = 32_000_000


def slices(stop: int, step: int, first: int = 0) -> list[slice]:
    return [slice(start, min(start + step, stop)) for start in range(first, stop, step)]


def tracked(steps: Sequence[T], show: bool) -> Iterator[T]:
    """Yield the steps, with a progress bar if `show`, and allow an interrupt before each."""
    with torch.hub.tqdm(total=len(steps), disable=not show, leave=False) as bar:
        for step in steps:
            checkpoint()
            yield step
            bar.update(1)


@dataclass(eq=False)
class Representation:
    """One layer's rows with their labels, whether they are in memory or in a store.

    `size` counts all the rows, and `len()` those that take part.
    """

    name: str
    owner: str  # the argument that it came in
    size: int
    fetch: Callable[[Tensor], Tensor]  # reads rows by their original numbers, as [row, ...] on CPU
    names: list[str] | None = None
    axes: Names = ()
    skipped: Collection[int] = ()
    # The token table of some rows, in which those are numbered anew.
    tokens: Callable[[list[int]], TokenColumns | None] = lambda rows: None
    files: Callable[[list[int]], list[str] | None] = lambda rows: None
    has_own_tokens: bool = False  # if true, its token axis is not the text's
    distance: str | None = None  # for a [row, row] matrix of distances, their kind or "given"
    rows_per_part: int | None = None  # of the store that it is in
    result: object = None  # what it came from, whose layers share their rows' labels
    columns: list[str] | None = None  # the names of its features
    index: list[str] | None = None  # of a pandas table, which need not be meant as its rows' names
    patch_grid: list[int] | None = None  # its height and width, and the tokens before it
    token_counts: Tensor | None = None  # of each text, if its padding may not be marked
    order: Tensor = field(init=False)  # the rows that take part, in the order that all share

    def __post_init__(self) -> None:
        self.order = torch.arange(self.size)

    def __len__(self) -> int:
        return len(self.order)

    def __str__(self) -> str:
        return f"`{self.owner}`" if self.name == self.owner else f"'{self.name}' of `{self.owner}`"

    @cached_property
    def shape(self) -> torch.Size:
        """Return the shape of one row."""
        return self.fetch(self.order[:1]).shape[1:]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stored(self) -> bool:
        return self.rows_per_part is not None

    def unit_axis(self, dim: int | str | None, likely: Sequence[str]) -> int:
        """Return the axis that the user's `dim` names, or else the first of the `likely` ones."""
        rank = len(self.shape) + 1
        if isinstance(dim, str) and dim in self.axes[1:]:
            return self.axes.index(dim)
        if isinstance(dim, int) and 0 < abs(dim) < rank:
            return dim % rank
        if dim is not None:
            names = [name for name in self.axes[1:] if name]
            numbers = f"a dimension from {position(1)} to {position(rank - 1)}"
            or_names = f", or {listing(names)}" if names else ""
            raise ArgumentError(f"`dim` must be {numbers}{or_names}.")
        if named := [self.axes.index(name) for name in likely if name in self.axes]:
            return named[0]
        unnamed = [axis for axis, name in enumerate(self.axes) if name is None]
        if len(unnamed) == 1 or rank == 2:
            return unnamed[0] if rank > 2 else 1
        guess = 2 if rank == 3 else 1
        warn(
            "axes",
            f"No axis of {self} is known to hold the units, so dimension {position(guess)} is "
            "taken. `dim` settles it.",
        )
        return guess

    def row_text(self, place: int) -> str:
        """Name the row at a place in `order`, for a message."""
        row = int(self.order[place])
        return f"row {position(row)}" + (f" ('{self.names[row]}')" if self.names else "")

    def rows_in(self, byte_count: int) -> int:
        """Return how many rows fit into so many bytes as doubles, and at least one."""
        return max(1, byte_count // (8 * max(self.width, 1)))

    def blocks(self, copies: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block's slice of `order`, and its values.

        Blocks are smaller for work that makes many `copies` of each.
        """
        for rows in slices(len(self), self.rows_in(BLOCK_BYTES // copies)):
            checkpoint()
            yield rows, self.fetch(self.order[rows])

    def marked(self, rows: Tensor) -> Tensor:
        """Fetch some rows with NaN at their padding, which the values of hooks do not have."""
        block, counts = self.fetch(rows), self.token_counts
        if counts is None or "token" not in self.axes or not block.is_floating_point():
            return block
        by_token = block.movedim(place := self.axes.index("token"), 1)
        if by_token.shape[1] != counts.max():  # the model has tokens of its own
            return block
        is_padding = torch.arange(by_token.shape[1]) >= counts[rows, None]
        is_padding = is_padding.view(*is_padding.shape, *[1] * (block.ndim - 2))
        return by_token.masked_fill(is_padding, torch.nan).movedim(1, place)

    def vectors(self, rows: Tensor, axis: int) -> Tensor:
        """Return some rows' vectors along an axis, without padding and first tokens.

        A transformer's first token is a start token, or else takes that role and has a huge vector.
        """
        vectors = self.marked(rows).movedim(axis, -1).float()
        kept = vectors.sum(-1).isfinite()
        for place in (~kept).nonzero()[~vectors[~kept].isnan().all(1)][:1]:
            raise InputError(
                f"There are missing or infinite values in {self}, in row "
                f"{position(int(rows[place[0]]))}. Leave out such rows."
            )
        if "token" in self.axes and (tokens := self.axes.index("token")) != axis:
            kept &= kept.cumsum(tokens - (tokens > axis)) > 1
        return vectors[kept]

    def matrix(self, rows: slice) -> Tensor:
        """Return some rows as [row, feature] in doubles, which the caller may overwrite.

        Call `check_numbers` first.
        """
        checkpoint()
        block = self.fetch(self.order[rows])
        if self.distance:
            return block[:, self.order].double()
        flat = torch.empty(block.shape, dtype=torch.float64, device="cpu").copy_(block)
        return flat.view(len(block), -1)

    def check_numbers(self, allow_missing: bool = False) -> None:
        """Refuse a layer that has padding, or infinite values, or unless allowed missing ones."""
        for rows, block in self.blocks():
            self.check_block(rows, block.masked_fill(block.isnan(), 0) if allow_missing else block)

    def check_block(self, rows: slice, block: Tensor) -> None:
        is_padded = block.ndim > 2 and block.sum().isnan() and is_padding(block).any()
        if is_padded or block.shape[1:] != self.shape:
            raise InputError(
                f"The rows of {self} differ in length, and are padded with NA. Extract it with a "
                "`pool` such as 'token_mean'."
            )
        block = block[:, self.order] if self.distance else block
        if not block.sum().isfinite():
            for place in (~block.isfinite()).reshape(len(block), -1).any(1).nonzero()[:1]:
                raise InputError(
                    f"There are missing or infinite values in {self}, first in "
                    f"{self.row_text(rows.start + int(place))}. Leave out such rows or columns."
                )


def texts_of(table: object, axis: str) -> list[str] | None:
    """Return the "index" or "columns" of a pandas object, if they are texts."""
    labels = list(getattr(table, axis, ())) if hasattr(table, "iloc") else []
    return labels if labels and all(isinstance(label, str) for label in labels) else None
