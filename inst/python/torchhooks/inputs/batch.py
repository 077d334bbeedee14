"""`Batch`: the arguments of one pass, with the places of its rows in the input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..modules.call_stack import CallArguments
from ..utils import nested
from ..utils.rows import Rows
from ..values.layout import Labels, Layout
from .decoder import decoder_start


@dataclass
class Batch:
    """The arguments of one forward pass, and which rows of the input they hold."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: Rows  # places in the whole input
    labels: Labels | None = None
    target: Any = None
    data: Any = None  # what a loader yielded
    among: Rows | None = None  # the user's batch, if this is a part of it
    step: int | None = None  # a number that the parts of one batch share

    @classmethod
    def of(
        cls,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rows: Rows,
        **more: Any,
    ) -> "Batch":
        """Make a batch, adding a start token if the model's decoder needs one."""
        kwargs = kwargs | decoder_start(CallArguments(model, args, kwargs))
        return cls(model, args, kwargs, rows, **more)

    @cached_property
    def layout(self) -> Layout:
        return Layout(
            CallArguments(self.model, self.args, self.kwargs), self.rows, self.among, self.labels
        )

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `fn` applied to each tensor of its arguments."""
        args, kwargs = nested.map_tensors(fn, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self, start: int = 0, stop: int | None = None) -> "Batch":
        """Copy some rows into memory of their own, for a run that may write to its input."""
        size = len(self.rows)
        part = self.mapped(lambda t: (t[start:stop] if t.ndim and len(t) == size else t).clone())
        return replace(part, rows=self.rows[start:stop], among=self.among or self.rows)

    def repeated(self, picks: list[int]) -> "Batch":
        """Return a batch of the rows at these places, each as often as it is named."""
        sample, rows = self.layout.sample(picks), [self.rows[pick] for pick in picks]
        among = self.among or self.rows
        return replace(self, args=sample.args, kwargs=sample.kwargs, rows=rows, among=among)

    def argument(self, path: nested.Path) -> Tensor:
        tensor: Tensor = nested.get_at(self.layout.inputs, path)
        return tensor

    def with_argument(self, path: nested.Path, tensor: Tensor) -> "Batch":
        call = CallArguments(self.model, self.args, self.kwargs)
        _, args, kwargs = call.with_inputs(nested.set_at(call.inputs, path, tensor))
        return replace(self, args=args, kwargs=kwargs)
