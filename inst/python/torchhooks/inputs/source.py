"""`Source`: what every kind of input becomes, so that it can be served in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from ..hub.pictures import Pictures
from ..modules.call_stack import Arguments
from ..modules.models import Placement
from ..utils.errors import InputError, listing, position, warn
from ..utils.rows import Rows
from ..utils.tensors import dense, widened
from ..values.layout import Labels, RowDims, Texts
from .batch import Batch
from .files import check_exist


class TokenRows(Protocol):
    """The part of an input's texts that batching needs to know: their lengths and masks."""

    takes_mask: bool

    def length(self, row: int) -> int: ...

    def lengths(self, row: int) -> tuple[int, ...]: ...

    def by_length(self, rows: Rows, batch_size: int | None, padded: bool) -> Iterator[Rows]: ...

    def leave_decoder_open(self) -> bool: ...

    def decoder_tokens(self) -> list[list[str]] | None: ...


class Source(ABC):
    """Rows of input that can be served in any order and any batch size."""

    items: Sequence[Any] = ()  # each row's file or array, if the rows have one each
    file_kind = "image"
    names: list[str] | None = None
    texts: Texts | None = None  # the tokens of its rows
    text: TokenRows | None = None  # itself or a member, whose lengths decide the batches
    pictures: Pictures | None = None
    skipped: dict[int, str] | None = None  # why rows were unreadable; None unless it skips them
    can_be_split = True
    pads_itself = False  # any padding is ours, not the user's
    is_made_by_row = False  # whether it takes memory only as its rows are asked for

    def __init__(self, model: nn.Module, size: int | None) -> None:
        self.model = model
        self.size = size
        self.placement = Placement(model)
        self.row_dims: RowDims = {}

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.size, self.names, self.texts, self.pads_itself, row_dims=self.row_dims)

    def all_rows(self) -> Rows:
        return range(self.size or 0)

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        """Serve the rows in the given order. Without a batch size they form one batch."""
        return self.served(split(self.all_rows() if rows is None else rows, batch_size))

    def served(self, groups: Iterable[Rows]) -> Iterator[Batch]:
        """Serve a batch for each group of rows, leaving out the rows that are skipped."""
        return map(self.take, filter(None, map(self.readable, groups)))

    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> AbstractContextManager[None]:
        """Return a block in which these rows may be prepared ahead, to be asked for in turn.

        An outer block has priority.
        """
        return nullcontext()

    def files(self, row: int) -> list[Path]:
        """Return the files that a row is read from."""
        return [item for item in self.items[row : row + 1] if isinstance(item, Path)]

    def paths(self, rows: Rows) -> list[str] | None:
        """Return the files' paths as they were given, by which a result shows and matches rows."""
        paths = [self.files(row)[:1] for row in rows] if self.files(0) else []
        return [str(files[0]) for files in paths] if paths and all(paths) else None

    def check_files(self) -> None:
        """Refuse or warn of what the files' names and headers show, before any work is done."""
        if self.skipped is None:
            check_exist(self.items, self.file_kind)

    def check_rows_come_first(self, batch_size: int | None) -> None:
        """Refuse to be taken apart along a first axis that the model does not treat as rows."""
        return None

    def faults(self, rows: Rows) -> dict[int, str]:
        """Return the reason for each of these rows that cannot be read."""
        return {}

    def readable(self, rows: Rows) -> Rows:
        """Return the rows to run: all, or if the source skips, those that can be read."""
        if self.skipped is None:
            return rows
        self.skipped |= self.faults([row for row in rows if row not in self.skipped])
        kept = [row for row in rows if row not in self.skipped]
        return rows if len(kept) == len(rows) else kept

    def first_rows(self, count: int) -> Rows:
        """Return the first `count` rows that are not skipped."""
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
        """Return the first row that can be read, from which to learn what the rows are like."""
        row = next((row for row in self.all_rows() if not self.faults([row])), None)
        if row is None:
            self.check_files()
            raise self.none_readable()
        return row

    def preparation(self) -> Any:
        """Return the settings that decide what a file or some pixels become."""
        return None

    def viewable(self, pixels: Tensor) -> Tensor:
        """Scale [row, channel, ...] from 0 to 1, by undoing a known normalisation or stretching."""
        pixels = widened(dense(pixels)).cpu()
        if self.pictures is not None:
            return self.pictures.viewable(pixels)
        within = tuple(range(1, pixels.ndim))
        low, high = pixels.amin(within, keepdim=True), pixels.amax(within, keepdim=True)
        return (pixels - low) / (high - low).clamp(min=1e-12)

    def check_partner(self, other: "Source", name: str) -> None:
        """Raise unless `other` has one row or one for each of ours, with as many tokens."""
        if _moved(self.row_dims) != _moved(other.row_dims):
            raise InputError(f"Give both `x` and `{name}` through as_rows(), with the same `dim`.")
        if other.size not in (1, self.size):
            raise InputError(f"`x` has {self.size} rows, but `{name}` has {other.size}.")
        if self.names and other.names != self.names and set(other.names or ()) == set(self.names):
            warn(
                "order",
                f"`{name}` has the names of the rows of `x` in another order, but is paired with "
                "them by order. Sort it first.",
            )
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
        return Batch.of(self.model, *self.arguments(rows), rows, labels=self.labels)

    def arguments(self, rows: Rows) -> Arguments:
        """Return the model's positional and keyword arguments for these rows."""
        raise InputError("A data loader must be the whole input.")

    def extremes(self) -> Arguments:
        """Return the arguments for the longest and the shortest text, which pad the most."""
        raise NotImplementedError

    def groups(self, rows: Rows) -> list[Rows]:
        """Split the rows of a batch into groups that can share a pass."""
        return [rows]

    @abstractmethod
    def steps(self) -> list[str]:
        """Return what is done to the input, in words."""

    @abstractmethod
    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        """Yield bytes that identify the input, with or without its files."""


def _moved(row_dims: RowDims) -> set[int]:
    return set(row_dims.values()) - {0}


def split(rows: Rows, batch_size: int | None) -> Iterator[Rows]:
    """Split rows into batches of `batch_size`, or without one, into a single batch."""
    step = batch_size or max(len(rows), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))
