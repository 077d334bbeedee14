"""A trial run that finds out which shortcuts an extraction may take."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.guard import looking
from ..core.nested import tensors
from ..core.replica import stand_in
from ..core.steering import ValueReads
from ..core.tensors import dense
from ..hooks.call import Call
from ..hooks.lifetime import list_hooks
from ..hooks.watcher import Watcher
from ..run.arrays import ArraySource
from ..run.batch import Batch, Source
from ..run.text import TextSource

_FEWEST_ROWS = 8  # below this a trial costs more than it saves
_FEWEST_ROWS_FOR_LAYOUT = 64


class _Trial(Watcher):
    """One pass: how often each layer ran, and with `keep` what they and the model gave."""

    def __init__(
        self, model: nn.Module, layers: dict[str, nn.Module], batch: Batch, keep: bool
    ) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.values: list[Tensor] = []
        self._keep = keep
        self._attach(layers)
        with self:
            self._note(batch.run(model))

    def _note(self, value: Any) -> None:
        if self._keep:
            self.values += [dense(tensor).clone() for tensor in tensors(value)]

    def _start(self, call: Call) -> None:
        self.counts[call.layer] += 1

    def _finish(self, call: Call, output: Any) -> None:
        self._note(output)


def _sample_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors((batch.args, batch.kwargs))]


@dataclass
class Survey:
    """How many wanted calls a pass makes, where that is certain."""

    calls: int | None = None
    shapes: list[torch.Size] | None = None  # None: for any shape

    def calls_for(self, batch: Batch) -> int | None:
        return self.calls if self.shapes in (None, _sample_shapes(batch)) else None


def _agree(expected: list[Tensor], found: list[Tensor]) -> bool:
    return len(expected) == len(found) and all(
        a.shape == b.shape and torch.dist(a.double(), b.double()) <= 1e-4 * a.double().norm()
        for a, b in zip(expected, found, strict=True)
    )


def _may_change_layout(source: Source) -> bool:
    if source.placement.device.type != "cpu" or (source.size or 0) < _FEWEST_ROWS_FOR_LAYOUT:
        return False
    # The copy has no edits, and other hooks should see the layout that they would without us.
    convolves = any(isinstance(module, nn.Conv2d) for module in source.model.modules())
    return convolves and not list_hooks(source.model)


def _try_channels_last(source: ArraySource, trial: _Trial, model: nn.Module) -> None:
    """CPU convolutions are faster on channels-last input, but some models cannot take it."""
    source.memory_format = torch.channels_last
    try:
        again = _Trial(model, trial._layers, source.take(range(2)), keep=True)
        suits = _agree(trial.values, again.values)
    except Exception:  # a model may object in any way
        suits = False
    if not suits:
        source.memory_format = torch.contiguous_format


def survey(source: Source, layers: dict[str, nn.Module]) -> Survey:
    """Run two rows to the end on a copy of the model, and set the source's memory layout.

    Nothing is known of other rows if a value steered this pass. Passes stop early only for input
    of the same shape. Sentences differ in length, so for them the longest must call each layer
    once.
    """
    if (source.size or 0) < _FEWEST_ROWS:
        return Survey()
    text = isinstance(source, TextSource)
    rows = (
        [max(source.all_rows(), key=source.length)] if isinstance(source, TextSource) else range(2)
    )
    batch, replica = source.take(rows), stand_in(source.model)
    copies = {name: replica.of(module) for name, module in layers.items()}
    try_layout = isinstance(source, ArraySource) and _may_change_layout(source)
    with looking(replica.model):
        try:
            with ValueReads() as reads:
                trial = _Trial(replica.model, copies, batch, keep=try_layout)
        except Exception:  # the real run reports it, if it is real
            return Survey()
        if reads.seen:
            return Survey()
        if try_layout and isinstance(source, ArraySource):
            _try_channels_last(source, trial, replica.model)
    counts = [trial.counts[layer] for layer in layers]
    if min(counts) == 0 or (text and max(counts) > 1):
        return Survey()
    return Survey(sum(counts), None if text else _sample_shapes(batch))
