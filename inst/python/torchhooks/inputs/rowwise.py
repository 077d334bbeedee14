"""The base of inputs that are prepared one row at a time, and may then differ in shape."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..modules.call_stack import Arguments
from ..utils.background import ahead
from ..utils.errors import InputError
from ..utils.interrupts import checkpoint
from ..utils.memory import allocate
from ..utils.nested import set_at, tensor_paths, tensors
from ..utils.rows import Rows, is_padding, join_rows
from ..utils.tensors import tensor_bytes
from .described import Described
from .files import UnreadableError
from .source import Source

_FEWEST_FOR_THREADS = 8


def _end_to_end(rows: tuple[Tensor, ...]) -> Tensor:
    """Concatenate rows of one shape on this thread alone.

    torch.cat() would wait, at each row, for cores that are busy preparing the next ones.
    """
    if any(row.dtype != rows[0].dtype for row in rows):
        return torch.cat(rows)
    joined = allocate((sum(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    np.concatenate(list(map(tensor_bytes, rows)), out=np.asarray(tensor_bytes(joined)))
    return joined


def _stacked(rows: tuple[Tensor, ...]) -> Tensor:
    """Join rows into one tensor, padding with zeros if they differ in shape."""
    if all(row.shape == rows[0].shape for row in rows):
        return _end_to_end(rows)
    joined = join_rows(rows)
    return joined.masked_fill(is_padding(joined), 0).to(rows[0].dtype)


class RowwiseSource(Source):
    """A source whose rows are prepared one at a time.

    Rows of unequal shape never share a pass, since padding would change their values.
    """

    pads_itself = is_made_by_row = True

    def __init__(self, model: nn.Module, described: Described) -> None:
        super().__init__(model, len(described))
        self.items, self.names = described.items, described.names
        self._latest: dict[int, Arguments] = {}  # a batch's rows, for its parts
        self._ahead: Callable[[int], Arguments] | None = None

    def _prepared_row(self, row: int) -> Arguments:
        return self.prepared(self.items[row])

    @contextmanager
    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> Iterator[None]:
        if self._ahead is not None or len(self.items) < _FEWEST_FOR_THREADS:
            yield
            return
        # A row that is at hand already would never be asked for, and would hold its place.
        needed = (r for r in rows if r not in self._latest and r not in (self.skipped or ()))
        try:
            with ahead(self._prepared_row, needed, batch_size) as self._ahead:
                yield
        finally:
            self._ahead = None

    def faults(self, rows: Rows) -> dict[int, str]:
        """Prepare and cache these rows, and return the reason for each that cannot be read."""
        reasons = {}
        self._latest = {row: self._latest[row] for row in rows if row in self._latest}
        for row in (row for row in rows if row not in self._latest):
            checkpoint()
            try:
                self._latest[row] = (self._ahead or self._prepared_row)(row)
            except UnreadableError as error:
                reasons[row] = str(error)
        return reasons

    @abstractmethod
    def prepared(self, item: Any) -> Arguments:
        """Return the model's arguments for a batch of this one row."""

    def _rows(self, rows: Rows) -> list[Arguments]:
        if not all(row in self._latest for row in rows):
            for fault in self.faults(rows).values():
                raise InputError(fault)
        return [self._latest[row] for row in rows]

    def groups(self, rows: Rows) -> list[Rows]:
        by_shape: dict[Any, list[int]] = {}
        for row, arguments in zip(rows, self._rows(rows), strict=True):
            shapes = tuple(tensor.shape for tensor in tensors(arguments))
            by_shape.setdefault(shapes, []).append(row)
        return list(by_shape.values())

    def arguments(self, rows: Rows) -> Arguments:
        by_row = self._rows(rows)
        joined = by_row[0]
        paths = [path for path, _ in tensor_paths(joined)]
        for path, *pieces in zip(paths, *map(tensors, by_row), strict=True):
            joined = set_at(joined, path, self.placement.move(_stacked(tuple(pieces)), copy=False))
        return joined

    def steps(self) -> list[str]:
        return ["Convert the numbers to the model's type, and change nothing else."]

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        for item in self.items:
            if not isinstance(item, Path):
                yield repr(item.shape).encode() + np.asarray(item).tobytes()
            elif files and item.is_file():
                yield item.read_bytes()
