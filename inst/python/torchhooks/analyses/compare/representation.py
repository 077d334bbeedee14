"""One layer's rows, read a block at a time wherever they are held, and matched to others' rows."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from ...utils.errors import InputError, counted, listing, position, warn
from ...utils.interrupts import checkpoint
from ...utils.rows import is_padding
from ...values.axes import Names
from ...values.tokens import TokenColumns, rows_are_words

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
    is_stored: bool = False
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

    def check_numbers(self) -> None:
        """Refuse a layer that has padding, or missing or infinite values."""
        for rows, block in self.blocks():
            self.check_block(rows, block)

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


def places_of(wanted: list[str], names: list[str], wanted_in: str, names_in: str) -> Tensor:
    """Return where each of the `wanted` names stands in `names`.

    `wanted_in` and `names_in` say whose names they are, for messages.
    """
    if names == wanted:
        return torch.arange(len(names))
    problems = []
    for owner, side, others in ((wanted_in, wanted, set(names)), (names_in, names, set(wanted))):
        if extra := [name for name in dict.fromkeys(side) if name not in others]:
            problems.append(f"Only {owner} has {listing(extra, 3)}.")
    repeated = [name for side in (wanted, names) for name, n in Counter(side).items() if n > 1]
    if problems or repeated:
        cause = " ".join(problems) or f"They differ in order, and '{repeated[0]}' is repeated."
        raise InputError(
            f"The row names of {wanted_in} and {names_in} do not match. {cause} To pair the rows "
            "by their order, remove the names from one of them."
        )
    row_numbers = [str(position(row)) for row in range(len(names))]
    if row_numbers in (wanted, names):
        warn(
            "numbered_rows",
            f"The rows of {wanted_in} and {names_in} were matched by their names, which are "
            "numbers in different orders. If those are only automatic, remove them.",
        )
    place = {name: i for i, name in enumerate(names)}
    return torch.tensor([place[name] for name in wanted])


def align(layers: Sequence[Representation], fewest: int, job: str) -> Representation:
    """Give all layers one `order`, without the unreadable rows, and return the one that leads.

    The leader is the first layer with row names, which is one of `x` if that has any. Layers
    without names are taken to be in its order.
    """
    named = [layer for layer in layers if layer.names]
    leader = (named or layers)[0]
    for layer in layers:
        if layer.names and leader.names:
            layer.order = places_of(leader.names, layer.names, str(leader), str(layer))
        elif layer.size != leader.size:
            raise InputError(
                f"They must have the same rows, but {leader} has {leader.size:,} and {layer} has "
                f"{layer.size:,}."
            )
    kept = torch.ones(leader.size, dtype=torch.bool)
    for layer in layers:
        kept &= ~torch.isin(layer.order, torch.tensor(list(layer.skipped), dtype=torch.int64))
    if not kept.all():
        first = leader.row_text(int((~kept).nonzero()[0]))
        are_words = rows_are_words(leader.tokens(leader.order[kept][:1].tolist() or [0]))
        count = counted(int((~kept).sum()), "missing word" if are_words else "unreadable row")
        warn("skipped", f"Left out {count}, starting with {first}.")
    for layer in layers:
        layer.order = layer.order[kept]
    if len(leader) < fewest:
        raise InputError(f"{job} needs at least {fewest} rows, but there are {len(leader)}.")
    return leader


def follow_store(layers: Sequence[Representation]) -> None:
    """Put the aligned rows into the order of the first layer that is in a store, if any is.

    A store is quick to read only in its own order, and measures over pairs of rows do not depend on
    the order.
    """
    if stored := [layer for layer in layers if layer.is_stored]:
        sorting = stored[0].order.argsort()
        for layer in layers:
            layer.order = layer.order[sorting]
