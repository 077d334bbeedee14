"""Telling whether whole numbers are ids or measurements, by the first layer that they reach."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..inspection.dry_run import attempt
from ..modules.blame import hand_on
from ..modules.copies import ModelCopy
from ..modules.models import Placement
from ..utils.nested import map_tensors, tensors
from ..utils.types import Nested
from .batch import Batch

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LOOKUPS = ("embedding", "embedding_bag")


class _IntegerTracker(TorchFunctionMode):
    """A mode that follows integers through a pass, and makes them floats where only those work."""

    def __init__(self, followed: list[Tensor], floating: torch.dtype) -> None:
        super().__init__()
        self.ids: set[int] = set()  # the places, among those followed, that were looked up
        self.measurements: set[int] = set()
        self._floating = floating
        self._sources: Any = WeakIdKeyDictionary({t: {place} for place, t in enumerate(followed)})

    def _sources_of(self, values: Nested) -> set[int]:
        """Return the places of the followed tensors that these values were computed from."""
        return {place for tensor in tensors(values) for place in self._sources.get(tensor, ())}

    def as_floats(self, values: Nested) -> Nested:
        """Convert the followed tensors among `values`, and note their sources as measurements."""
        self.measurements |= self._sources_of(values)
        return map_tensors(lambda t: t.to(self._floating) if t in self._sources else t, values)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        arguments = args, kwargs or {}
        sources = self._sources_of(arguments)
        if getattr(func, "__name__", "") in _LOOKUPS:
            self.ids |= self._sources_of(args[:1])
            return hand_on(func, *arguments)
        try:
            result = hand_on(func, *arguments)
        except RuntimeError:
            if not sources:
                raise
            arguments = self.as_floats(arguments)
            return hand_on(func, *arguments)
        for tensor in tensors(result) if sources else ():
            if tensor.dtype == torch.int64:
                self._sources[tensor] = sources
        return result


def measurements(batch: Batch, undecided: list[Tensor]) -> set[int]:
    """Return the places, in `undecided`, of the batch's integer tensors that must be floats.

    If the dry run fails, every tensor that was not looked up in an embedding counts as one.
    """
    model, inputs = batch.model, (batch.args, batch.kwargs)
    floating = Placement(model).dtype or torch.get_default_dtype()
    trackers: list[_IntegerTracker] = []

    def run(copy: ModelCopy) -> set[int]:
        (args, kwargs), followed = copy.convert_inputs((inputs, undecided))
        tracker = _IntegerTracker(followed, floating)
        with ExitStack() as stack:
            # RNNs check their input's type before any operation does.
            for module in (m for m in copy.model.modules() if isinstance(m, nn.RNNBase)):
                hook = module.register_forward_pre_hook(lambda _, a: tracker.as_floats(a))
                stack.enter_context(hook)
            trackers.append(tracker)
            # An id that is out of range is for the real run to report.
            with tracker, suppress(IndexError):
                copy.call(*batch.layout.in_models_order(args, kwargs))
        return tracker.measurements

    if (places := attempt(model, run)) is not None:
        return places
    return trackers[-1].measurements | (set(range(len(undecided))) - trackers[-1].ids)
