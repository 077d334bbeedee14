"""What every kind of input becomes: a source of batches, each with its layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from ..core.models import Placement
from ..core.nested import map_tensors
from ..core.rows import Rows
from ..core.stack import Given
from ..values.layout import Labels, Layout, Texts
from .decoder import decoder_start


@dataclass
class Batch:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: Rows  # places in the whole input
    labels: Labels | None = None
    target: Any = None
    data: Any = None  # what a loader yielded
    among: Rows | None = None  # the user's batch, if this is a part of it
    step: int | None = None  # which the parts of a batch share

    @classmethod
    def of(cls, model: nn.Module, args: Any, kwargs: Any, rows: Rows, **more: Any) -> "Batch":
        return cls(model, args, kwargs | decoder_start(Given(model, args, kwargs)), rows, **more)

    @cached_property
    def layout(self) -> Layout:
        return Layout(Given(self.model, self.args, self.kwargs), self.rows, self.among, self.labels)

    def mapped(self, fn: Any) -> "Batch":
        args, kwargs = map_tensors(fn, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self, start: int = 0, stop: int | None = None) -> "Batch":
        """Some rows in memory of their own, for a run that may write to its input."""
        size = len(self.rows)
        part = self.mapped(lambda t: (t[start:stop] if t.ndim and len(t) == size else t).clone())
        return replace(part, rows=self.rows[start:stop], among=self.among or self.rows)


class Source(ABC):
    """Rows of input that can be served in any order and any batch size."""

    names: list[str] | None = None
    texts: Texts | None = None  # if it makes its own padding

    def __init__(self, model: nn.Module, size: int | None) -> None:
        self.model = model
        self.size = size
        self.placement = Placement(model)

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.size, self.names, self.texts)

    def all_rows(self) -> Rows:
        return range(self.size or 0)

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        """The rows in the given order. Without a batch size they form one batch."""
        for group in split(self.all_rows() if rows is None else rows, batch_size):
            yield self.take(group)

    @abstractmethod
    def take(self, rows: Rows) -> Batch: ...

    @abstractmethod
    def contents(self) -> Iterator[bytes | memoryview]:
        """Bytes that identify the input."""

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows) -> Batch:
        return Batch.of(self.model, args, kwargs, rows, labels=self.labels)


def split(rows: Rows, batch_size: int | None) -> Iterator[Rows]:
    step = batch_size or max(len(rows), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))
