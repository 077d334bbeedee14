"""What every kind of input becomes: a source of batches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.models import unwrap
from ..core.nested import map_tensors
from ..core.stack import named_inputs
from ..core.tensors import dense
from ..hub.prepare import decoder_start

Rows = Sequence[int]


@dataclass
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: Rows  # positions in the whole input
    target: Any = None
    data: Any = None  # what a loader yielded

    def run(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def mapped(self, fn: Any) -> "Batch":
        args, kwargs = map_tensors(fn, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self, start: int = 0, stop: int | None = None) -> "Batch":
        """Some rows in memory of their own, for a run that may write to its input."""
        size = len(self.rows)
        part = self.mapped(lambda t: (t[start:stop] if t.ndim and len(t) == size else t).clone())
        return replace(part, rows=self.rows[start:stop])


class Placement:
    """The device and floating type in which a model takes its input."""

    def __init__(self, model: nn.Module) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device = torch.device("cpu") if first is None else first.device
        self.dtype = None if first is None else first.dtype

    def move(self, tensor: Tensor, copy: bool = True) -> Tensor:
        """By default a copy, since an in-place first layer would overwrite the user's tensor."""
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        device = tensor.device if self.dtype is None else self.device
        return tensor.to(device, dtype, copy=copy)


class Source(ABC):
    """Rows of input that can be served in any order and any batch size."""

    names: list[str] | None = None

    def __init__(self, model: nn.Module, size: int | None) -> None:
        self.model = model
        self.size = size
        self.placement = Placement(model)

    def all_rows(self) -> Rows:
        return range(self.size or 0)

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        """The rows in the given order. Without a batch size they form one batch."""
        for group in split(self.all_rows() if rows is None else rows, batch_size):
            yield self.take(group)

    def efficient_batches(
        self, batch_size: int, rows: Rows | None, padded: bool
    ) -> Iterator[Batch]:
        """The rows in whichever order is fastest. Unless `padded`, no batch contains padding."""
        return self.batches(batch_size, rows)

    @abstractmethod
    def take(self, rows: Rows) -> Batch: ...

    @abstractmethod
    def contents(self) -> Iterator[bytes | memoryview]:
        """Bytes that identify the input."""

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows) -> Batch:
        start = decoder_start(self.model, named_inputs(unwrap(self.model), args, kwargs))
        return Batch(args, kwargs | start, rows)


def split(rows: Rows, batch_size: int | None) -> Iterator[Rows]:
    step = batch_size or max(len(rows), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def tensor_bytes(tensor: Tensor) -> memoryview:
    return memoryview(dense(tensor).cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
