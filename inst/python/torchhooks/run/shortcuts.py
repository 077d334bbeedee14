"""A dry run that finds out which shortcuts an extraction may take.

It shows whether passes may stop early, and whether channels-last input gives the wanted layers and
the model the same outputs, on rows with noise added. Neither shortcut is taken if a tensor's values
steered the dry run.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..hooks.call import Call
from ..hooks.lifetime import list_hooks
from ..inputs.arrays import ArraySource
from ..inputs.batch import Batch
from ..inputs.source import Source
from ..inspection.dry_run import attempt
from ..inspection.value_reads import ValueReads
from ..modules.copies import ModelCopy, stand_in
from ..utils.errors import DryRunError
from ..utils.nested import tensors
from ..utils.tensors import dense
from ..utils.types import Nested
from ..values.address import FEATURES, Address
from ..values.selection import Selection
from .loop import JobWatcher

_FEWEST_ROWS = 8  # below this a dry run costs more than it saves
_FEWEST_ROWS_FOR_LAYOUT = 64


class _Counting(JobWatcher):
    """A watcher that runs one pass and counts the calls of each address.

    With `keep`, it also keeps what those and the model gave.
    """

    def __init__(self, model: nn.Module, layers: Selection, batch: Batch, keep: bool) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.values: list[Tensor] = []
        self._keep = keep
        self._attach(layers)
        with self:
            self._value(None, self.forward(model, batch))

    def _start(self, call: Call) -> None:
        self.counts[call.layer] += 1

    def _value(self, call: Call | None, value: Nested) -> None:
        if self._keep:
            self.values += [dense(tensor).clone() for tensor in tensors(value)]


def _sample_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors((batch.args, batch.kwargs))]


@dataclass
class Shortcuts:
    """The number of wanted calls in a pass, where that is certain, so that it can stop early."""

    calls: int | None = None
    shapes: list[torch.Size] | None = None  # None: for any shape

    def calls_for(self, batch: Batch) -> int | None:
        """Return the number of wanted calls for this batch, or None if it is not certain."""
        return self.calls if self.shapes in (None, _sample_shapes(batch)) else None


def _agree(expected: list[Tensor], actual: list[Tensor]) -> bool:
    return len(expected) == len(actual) and all(
        a.shape == b.shape and torch.dist(a.double(), b.double()) <= 1e-4 * a.double().norm()
        for a, b in zip(expected, actual, strict=True)
    )


def _may_change_layout(source: Source) -> bool:
    if source.placement.device.type != "cpu" or (source.size or 0) < _FEWEST_ROWS_FOR_LAYOUT:
        return False
    # The copy has no edits, and other hooks should see the layout that they would without us.
    convolves = any(isinstance(module, nn.Conv2d) for module in source.model.modules())
    return isinstance(source, ArraySource) and convolves and not list_hooks(source.model)


def _with_noise(tensor: Tensor) -> Tensor:
    """Add noise to pictures, since a blank one looks the same in any memory layout."""
    if tensor.ndim != 4 or not tensor.is_floating_point():
        return tensor
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + noise.to(tensor) * (1 + tensor.abs().max())


def _channels_last(tensor: Tensor) -> Tensor:
    layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.clone(memory_format=layout)


def _in_a_copy(address: Address) -> Address:
    """Return the layer's output in place of its features, since a copy has no dictionary."""
    return address._replace(part="output") if address.part == FEATURES else address


def _find_shortcuts(source: Source, layers: Selection) -> Shortcuts:
    text = source.text
    longest = source.readable([max(source.all_rows(), key=text.length)]) if text else None
    if longest == []:
        return Shortcuts()
    batch = source.take(longest or source.groups(source.first_rows(2))[0])
    try_layout = _may_change_layout(source)
    reads = ValueReads()
    batch = batch.mapped(_with_noise) if try_layout else batch

    def run(sample: Batch, copy: ModelCopy) -> _Counting:
        copies = {_in_a_copy(address): copy.of(module) for address, module in layers.items()}
        with reads:
            return _Counting(copy.model, copies, sample, keep=try_layout)

    first = attempt(source.model, partial(run, batch.copy()), stand_in, tries=1)
    if first is None or reads.seen:  # the real run reports what is real
        return Shortcuts()
    # CPU convolutions are faster on channels-last input, but some models cannot take it.
    if try_layout and not reads.memory and isinstance(source, ArraySource):
        again = attempt(source.model, partial(run, batch.mapped(_channels_last)), stand_in, tries=1)
        if again is not None and _agree(first.values, again.values):
            source.memory_format = torch.channels_last
    counts = [first.counts[str(_in_a_copy(address))] for address in layers]
    if min(counts) == 0 or (text and max(counts) > 1):
        return Shortcuts()
    return Shortcuts(sum(counts), None if text else _sample_shapes(batch))


def find_shortcuts(source: Source, layers: Selection) -> Shortcuts:
    """Run two rows to the end on a copy of the model, and set the source's memory layout.

    Nothing is known of other rows if a value steered this pass. Passes stop early only for input of
    the same shape. Texts differ in length, so for them the longest must call each layer once.
    """
    with suppress(DryRunError):
        if (source.size or 0) >= _FEWEST_ROWS:
            return _find_shortcuts(source, layers)
    return Shortcuts()
