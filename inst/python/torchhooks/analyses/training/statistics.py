"""`hook_stats`: per-step statistics of layers during training."""

import math
import operator
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...hooks import silence
from ...hooks.call import Call
from ...hooks.watcher import Watcher
from ...modules.layers import Layers
from ...modules.models import as_module, is_model
from ...utils.errors import ArgumentError, check_choice, check_count, warn
from ...utils.nested import first_tensor
from ...utils.rows import is_padding
from ...utils.tensors import dense, widened
from ...utils.transfers import InTransit
from ...utils.types import Model, Nested
from ...values.address import FEATURES, Key
from ...values.results import Table
from ...values.selection import select_layers
from .diagnose import Finding, StatsRow, diagnose, relative_slope
from .moments import NearZero, finished, histogram, histogram_edges, merged, moments

_MOST_LEFT_ON_DEVICE = 4096


@dataclass(slots=True)
class _Record:
    """The statistics of one layer call, as tensors until they have left the device."""

    step: int
    key: Key
    size: int = 0
    ended: int = -1  # a parent ends after the child whose values it passes on
    moments: Any = None
    histogram: Any = None
    grad_norm: Any = None
    squashes: str | None = None  # "tanh" or "sigmoid", if the values come from one


class _Delivery:
    """A copy of some records' numbers off the device, which no hook waits for."""

    def __init__(self, records: list[_Record]) -> None:
        self._fields: dict[object, list[tuple[_Record, str, Tensor]]] = defaultdict(list)
        for record in records:
            for field in ("moments", "histogram", "grad_norm"):
                if isinstance(value := getattr(record, field), Tensor):
                    self._fields[value.device, value.dtype].append((record, field, value))
        joined = {
            kind: torch.cat([tensor.view(-1) for _, _, tensor in fields])
            for kind, fields in self._fields.items()
        }
        self.numbers = InTransit(joined)

    def unpack(self) -> None:
        """Wait for the numbers, and put them in place of the records' tensors."""
        for kind, flat in self.numbers.arrived().items():
            numbers = iter(flat.tolist())
            for record, field, value in self._fields[kind]:
                arrived = list(islice(numbers, value.numel()))
                if getattr(record, field) is not value:  # a later backward pass has replaced it
                    continue
                if field == "moments":
                    arrived = finished(arrived, record.size)
                setattr(record, field, arrived if value.ndim else arrived[0])


def _together(one: _Record, other: _Record) -> _Record:
    """Merge the records of two parts of one batch."""
    norms = [record.grad_norm for record in (one, other) if record.grad_norm is not None]
    counts = list(map(operator.add, one.histogram, other.histogram)) if one.histogram else None
    return replace(
        one,
        size=one.size + other.size,
        moments=merged(one.moments, one.size, other.moments, other.size),
        histogram=counts,
        grad_norm=math.hypot(*norms) if norms else None,
    )


def _squashing(call: Call) -> str | None:
    """Return "tanh" or "sigmoid" if the call's value is the result of that function."""
    site = call.key.site
    if site.is_inside:
        return site.part if site.part in ("tanh", "sigmoid") else None
    if call.on_input or site.part == FEATURES:
        return None
    last = call.module
    while type(last).forward is nn.Sequential.forward and len(block := cast(nn.Sequential, last)):
        last = block[-1]
    kinds = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
    return next((name for name, kind in kinds.items() if isinstance(last, kind)), None)


def _values(tensor: Tensor) -> Tensor:
    """Return a tensor's values without padding, and complex ones as their magnitudes."""
    values = dense(tensor)
    values = values[~is_padding(values)] if tensor.is_nested else values
    return values.abs() if values.is_complex() else values


class Statistics(Watcher):
    """The hook that `hook_stats` returns. It keeps numbers, never activations.

    Read it with `rows` and `summary`. Like any hook, it has `pause`, `resume`, `reset` and
    `remove`, and is removed at the end of a `with` block.

    Attributes:
        layers: The addresses of the layers that it watches.
        steps: The number of steps so far, recorded or not.
        every: The number of steps from one record to the next.
        grad: Whether the gradients' norms are recorded.
        hist_edges: The edges of the histograms' bins, or None if no histograms are kept.
        paused: Whether it is paused.
        removed: Whether it has been removed.
    """

    _kind = "statistics"
    _only_stores = True

    def __init__(
        self,
        model: Model,
        layers: Layers,
        every: int,
        hist: bool,
        grad: bool,
        near_zero: str,
        threshold: float,
        training_only: bool,
        linear_bins: bool = False,
    ) -> None:
        super().__init__()
        selected = select_layers(model, layers)
        self.every = check_count(every, "every")
        if not isinstance(threshold, int | float) or not threshold >= 0:
            raise ArgumentError(f"`threshold` must be a number of at least 0, not {threshold!r}.")
        signed = check_choice(near_zero, "near_zero", ("abs", "fastai")) == "fastai"
        self._near_zero = NearZero(threshold, signed)
        self._linear_bins = linear_bins
        self.hist_edges = histogram_edges(linear_bins) if hist else None
        self.grad = self._grad_of_output = grad
        self._training_only = training_only
        self._model = as_module(model) if is_model(model) else None
        self._causes = silence.structural_causes(model, selected)
        self.reset()
        self._attach(selected)

    def reset(self) -> None:
        """Forget what was recorded, and count the steps from 0 again."""
        self.steps = 0
        self._sampled = False
        self._ended = 0
        self._records: list[_Record] = []
        self._sent = 0
        self._deliveries: deque[_Delivery] = deque()

    def _start(self, call: Call) -> None:
        if self._is_new_step(call):
            model = call.module if self._model is None else self._model
            is_step = model.training or not self._training_only
            self._sampled = is_step and self.steps % self.every == 0
            if is_step:
                self.steps += 1
            if len(self._records) - self._sent > _MOST_LEFT_ON_DEVICE:
                self._send()
            while self._deliveries and self._deliveries[0].numbers.has_arrived():
                self._deliveries.popleft().unpack()
        call.wanted = self._sampled
        if call.wanted:
            call.note = _Record(self.steps - 1, call.key, squashes=_squashing(call))
            self._records.append(call.note)

    def _value(self, call: Call, value: Nested) -> None:
        tensor = first_tensor(value)
        if tensor is None or not tensor.numel():
            return
        values = _values(tensor)
        record = call.note
        record.size = values.numel()
        self._ended = record.ended = self._ended + 1
        with torch.autocast(values.device.type, enabled=False):
            record.moments = moments(values, self._near_zero)
            if self.hist_edges:
                record.histogram = histogram(values, self._linear_bins)

    def _gradients(self, call: Call, inputs: Nested, output: Nested) -> None:
        gradient = first_tensor(inputs if call.on_input else output)
        if gradient is not None and call.note is not None:
            call.note.grad_norm = torch.linalg.vector_norm(widened(_values(gradient)))

    def _send(self) -> None:
        self._deliveries.append(_Delivery(self._records[self._sent :]))
        self._sent = len(self._records)

    def rows(self) -> Table[StatsRow]:
        """Return a `StatsRow` for each recorded step and layer call."""
        return self._rows_and_records()[0]

    def _rows_and_records(self) -> tuple[Table[StatsRow], list[_Record]]:
        self._send()
        while self._deliveries:
            self._deliveries.popleft().unpack()
        passes = defaultdict(list)
        for record in self._records:
            if record.moments is not None:
                passes[record.step, record.key].append(record)
        records = [reduce(_together, parts) for parts in passes.values()]
        names = self._names(dict.fromkeys(record.key for record in records))
        silence.report_silent(self._unheard(names, silence.NOT_TRAINING), fatal=False)
        rows = [
            StatsRow(
                record.step,
                names[record.key],
                mean=record.moments[0],
                sd=record.moments[1],
                near_zero=record.moments[2],
                nonfinite=record.moments[3],
                grad_norm=None if record.grad_norm is None else float(record.grad_norm),
                hist=record.histogram,
                ended=record.ended,
            )
            for record in records
        ]
        return Table(rows, StatsRow), records

    def summary(self) -> Table[Finding]:
        """Return the first non-finite value, and layers that look unhealthy.

        Those are dead, saturated, exploding or vanishing.
        """
        rows, records = self._rows_and_records()
        if not rows:
            warn("no_data", "No step has been recorded, so nothing is known of the layers' health.")
        slopes = {
            (row.step, row.layer): relative_slope(record.squashes, row, record.size)
            for row, record in zip(rows, records, strict=True)
            if record.squashes
        }
        return Table(diagnose(rows, self._near_zero.signed, slopes), Finding)


def hook_stats(
    model: Model,
    layers: Layers = None,
    every: int = 1,
    hist: bool = False,
    grad: bool = False,
    near_zero: str = "abs",
    threshold: float = 0.05,
    training_only: bool = True,
) -> Statistics:
    """Record each layer's mean, sd, share near zero and non-finite count at every training step.

    A step is a forward pass in training mode. Of a nested output, the first tensor is measured. No
    activations are kept.

    Args:
        model: A module or a fastai Learner, or a list or mapping of modules.
        layers: The addresses or patterns of the layers to watch. By default, they are the model's
            children.
        every: Record every so many steps, starting with the first.
        hist: Whether to keep a histogram too, with a bin for each factor of two from 2^-14 to 2^14
            on each side of zero. For large outputs it is estimated from a sample.
        grad: Whether to record the norm of the gradient at the output too. Under a gradient scaler,
            it is the scaled one.
        near_zero: "abs" counts values with `abs(x) <= threshold`. "fastai" counts those with `x <=
            threshold`, which includes every negative value.
        threshold: The limit for `near_zero`.
        training_only: If false, passes in eval mode count as steps too.

    Returns:
        A live hook, which is removed by `remove()` or at the end of a `with` block. Its `rows()`
        gives a `StatsRow` for each recorded step and layer call, and its `summary()` a `Finding`
        for each problem.

    >>> with hook_stats(model) as stats:
    ...     _ = model(x)
    >>> [row.layer for row in stats.rows()], stats.summary()
    (['0', '1', '2'], [])
    """
    return Statistics(model, layers, every, hist, grad, near_zero, threshold, training_only)
