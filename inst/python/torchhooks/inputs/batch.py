"""`Batch`: the arguments of one pass, with the places of its rows in the input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..hub.config import start_token, transformers_config
from ..inspection.facts import Fact, found_fact, remembered, stated_fact
from ..inspection.watching import runs
from ..modules.call_stack import CallArguments, forward_parameters
from ..modules.models import unwrap
from ..utils.nested import Path, get_at, map_tensors, set_at, tensors
from ..utils.rows import Rows
from ..values.layout import Answer, Labels, Layout

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")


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
    answer: Answer | None = None
    # Given the batch and what runs it, this returns what stands for the model's output.
    reader: Callable[["Batch", Callable[[], Any]], Any] | None = None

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
        call = CallArguments(model, args, kwargs)
        start = {} if needs_decoder_start(call).value is False else _start(Layout(call))
        return cls(model, args, kwargs | start, rows, **more)

    @cached_property
    def layout(self) -> Layout:
        call = CallArguments(self.model, self.args, self.kwargs)
        layout = Layout(call, self.rows, self.among, self.labels)
        layout.answer = self.answer
        return layout

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with `fn` applied to each tensor of its arguments."""
        args, kwargs = map_tensors(fn, (self.args, self.kwargs))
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

    def argument(self, path: Path) -> Tensor:
        tensor: Tensor = get_at(self.layout.inputs, path)
        return tensor

    def with_argument(self, path: Path, tensor: Tensor) -> "Batch":
        call = CallArguments(self.model, self.args, self.kwargs)
        _, args, kwargs = call.with_inputs(set_at(call.inputs, path, tensor))
        return replace(self, args=args, kwargs=kwargs)


def without_cache(batch: Batch) -> Batch:
    """Turn the model's key-value cache off for a batch, as skipped layers would not write to it."""
    takes = "use_cache" in forward_parameters(unwrap(batch.model))
    if not takes or batch.kwargs.get("use_cache") is False:
        return batch
    return replace(batch, kwargs=batch.kwargs | {"use_cache": False})


@remembered()
def _fails_without_start(layout: Layout) -> bool | None:
    """Return whether a dry run needs a start token, or None if it fails even with one."""
    sample = layout.few_rows()
    if runs(sample):
        return False
    if runs(Layout(CallArguments(sample.model, sample.args, sample.kwargs | _start(sample)))):
        return True
    layout.cache.assume("The model refused a dry run, so its decoder got a start token.")
    return None


def _start(layout: Layout) -> dict[str, Tensor]:
    first = tensors(layout.inputs)[0]
    ids = torch.full((len(first), 1), start_token(layout.model), device=first.device)
    return {"decoder_input_ids": ids}


def needs_decoder_start(call: CallArguments) -> Fact:
    """Find out whether the model has a decoder that is given no input and builds none itself."""
    name = "needs_decoder_start"
    model, inputs = unwrap(call.module), call.inputs
    has_decoder = getattr(transformers_config(model), "is_encoder_decoder", False)
    if not has_decoder or "decoder_input_ids" not in forward_parameters(model):
        return Fact(name, False, "It is no encoder-decoder.")
    if not tensors(inputs) or any(inputs.get(key) is not None for key in _DECODER_INPUTS):
        return Fact(name, False, "The decoder is given its input.")
    evidence = "Without a start token, it", "fails.", "builds its decoder's input itself."
    return stated_fact(model, name) or found_fact(
        name, _fails_without_start(Layout(call)), *evidence
    )
