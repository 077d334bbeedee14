"""What every kind of input becomes: a source of batches, each with its layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from ..core.errors import InputError
from ..core.models import Placement
from ..core.nested import map_tensors
from ..core.rows import Rows
from ..core.stack import Arguments, Given
from ..hub.pictures import Pictures
from ..values.layout import Labels, Layout, Texts
from .decoder import decoder_start

if TYPE_CHECKING:
    from .text import TextSource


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
    texts: Texts | None = None  # the tokens of its rows
    text: "TextSource | None" = None  # itself or a member, whose lengths decide the batches
    pictures: Pictures | None = None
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
        for group in split(self.all_rows() if rows is None else rows, batch_size):
            yield self.take(group)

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
    def contents(self) -> Iterator[bytes | memoryview]:
        """Bytes that identify the input."""

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows) -> Batch:
        return Batch.of(self.model, args, kwargs, rows, labels=self.labels)


def split(rows: Rows, batch_size: int | None) -> Iterator[Rows]:
    step = batch_size or max(len(rows), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))
