"""What every kind of input becomes: a source of batches, each with its layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from ..hub.pictures import Pictures
from ..modules.call_stack import Arguments
from ..modules.models import Placement
from ..utils.errors import InputError, listing, position
from ..utils.rows import Rows
from ..utils.tensors import dense, widened
from ..values.layout import Labels, Texts
from .batch import Batch


class TokenRows(Protocol):
    """What batching needs to know of an input's texts."""

    takes_mask: bool

    def length(self, row: int) -> int: ...

    def lengths(self, row: int) -> tuple[int, ...]: ...

    def by_length(self, rows: Rows, batch_size: int | None, padded: bool) -> Iterator[Rows]: ...

    def decoder_tokens(self) -> list[list[str]] | None: ...


class Source(ABC):
    """Rows of input that can be served in any order and any batch size."""

    names: list[str] | None = None
    texts: Texts | None = None  # the tokens of its rows
    text: TokenRows | None = None  # itself or a member, whose lengths decide the batches
    pictures: Pictures | None = None
    skipped: dict[int, str] | None = None  # if it leaves out rows that it cannot read: why
    can_be_split = True
    pads_itself = False  # any padding is ours, not the user's
    is_made_by_row = False  # so it takes memory only as its rows are asked for

    def __init__(self, model: nn.Module, size: int | None) -> None:
        self.model = model
        self.size = size
        self.placement = Placement(model)

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.size, self.names, self.texts, self.pads_itself)

    def all_rows(self) -> Rows:
        return range(self.size or 0)

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        """The rows in the given order. Without a batch size they form one batch."""
        return self.served(split(self.all_rows() if rows is None else rows, batch_size))

    def served(self, groups: Iterable[Rows]) -> Iterator[Batch]:
        return map(self.take, filter(None, map(self.readable, groups)))

    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> AbstractContextManager[None]:
        """A block in which these rows will be asked for in turn. An outer one has priority."""
        return nullcontext()

    def files(self, row: int) -> list[Path]:
        """Those that the row is read from."""
        return []

    def picture_paths(self, rows: Rows) -> list[str] | None:
        """As they were given, so that a result can show its rows."""
        paths = [self.files(row)[:1] for row in rows] if self.pictures else []
        return [str(own[0]) for own in paths] if paths and all(paths) else None

    def check_files(self) -> None:
        """Before any work, refuse or warn of what the files' names and headers show."""
        return None

    def faults(self, rows: Rows) -> dict[int, str]:
        """Why some of the rows cannot be read."""
        return {}

    def readable(self, rows: Rows) -> Rows:
        """All of them, unless it skips."""
        if self.skipped is None:
            return rows
        self.skipped |= self.faults([row for row in rows if row not in self.skipped])
        kept = [row for row in rows if row not in self.skipped]
        return rows if len(kept) == len(rows) else kept

    def first_rows(self, count: int) -> Rows:
        """Of those that can be read."""
        if self.skipped is None:
            return self.all_rows()[:count]
        rows = list(islice((row for row in self.all_rows() if self.readable([row])), count))
        if not rows:
            raise self.none_readable()
        return rows

    def none_readable(self) -> InputError:
        return InputError(f"No row can be read. {next(iter(self.faults([0]).values()))}")

    @cached_property
    def example_row(self) -> int:
        """One that can be read, from which to learn what the rows are like."""
        row = next((row for row in self.all_rows() if not self.faults([row])), None)
        if row is None:
            self.check_files()
            raise self.none_readable()
        return row

    def preparation(self) -> Any:
        """The settings that decide what a file or some pixels become."""
        return None

    def viewable(self, pixels: Tensor) -> Tensor:
        """[row, channel, ...] from 0 to 1: with a known normalisation undone, or else stretched."""
        pixels = widened(dense(pixels)).cpu()
        if self.pictures is not None:
            return self.pictures.viewable(pixels)
        within = tuple(range(1, pixels.ndim))
        low, high = pixels.amin(within, keepdim=True), pixels.amax(within, keepdim=True)
        return (pixels - low) / (high - low).clamp(min=1e-12)

    def check_partner(self, other: "Source", name: str) -> None:
        """It must have one row or one for each of ours, and of as many tokens."""
        if other.size not in (1, self.size):
            raise InputError(f"`x` has {self.size} rows, but `{name}` has {other.size}.")
        if self.text is None or other.text is None:
            return
        counts = (
            (row, self.text.length(row), other.text.length(row % (other.size or 1)))
            for row in self.all_rows()
        )
        if unequal := [f"{position(row)} ({a} and {b})" for row, a, b in counts if a != b]:
            raise InputError(
                f"`x` and `{name}` must have as many tokens in each row, but not so in row "
                f"{listing(unequal, 10, '')}. model_input() shows the tokens."
            )

    def take(self, rows: Rows) -> Batch:
        return self._batch(*self.arguments(rows), rows)

    def arguments(self, rows: Rows) -> Arguments:
        raise InputError("A data loader must be the whole input.")

    def extremes(self) -> Arguments:
        """Of its `text`: the longest and the shortest, for the most padding that there can be."""
        raise NotImplementedError

    def groups(self, rows: Rows) -> list[Rows]:
        """The rows of a batch that can share a pass."""
        return [rows]

    @abstractmethod
    def steps(self) -> list[str]:
        """What is done to the input, in words."""

    @abstractmethod
    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        """Bytes that identify the input, with or without its files."""

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows) -> Batch:
        return Batch.of(self.model, args, kwargs, rows, labels=self.labels)


def split(rows: Rows, batch_size: int | None) -> Iterator[Rows]:
    step = batch_size or max(len(rows), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))
