"""One pass through a copy of the model, with as little real computation as it allows.

It tries meta tensors, then fake ones, then shared real weights.
"""

import inspect
import math
from dataclasses import replace

import torch
from torch import nn

from ...hooks.call import Call
from ...inputs.batch import Batch
from ...inspection.dry_run import attempt, dry_run
from ...modules.copies import Itself, ModelCopy, OnFakes, on_meta, stand_in
from ...modules.layers import distinct, is_container, is_leaf, is_parametrization, walk
from ...modules.models import Placement, type_name
from ...run.loop import JobWatcher
from ...utils.nested import first_tensor, tensors
from ...utils.switches import switched
from ...utils.tensors import shape_of
from ...utils.types import Nested
from ...values.selection import as_selection
from .costs import Cost, CostCounter, MetaCostCounter
from .table import LayerRow, Shape


def _shape(value: Nested) -> Shape:
    tensor = first_tensor(value)
    return None if tensor is None else shape_of(tensor)


class Trace(JobWatcher):
    """The record of one pass: a row for each module call, and the operators left uncounted."""

    def __init__(self, copy: ModelCopy, batch: Batch, counter: CostCounter) -> None:
        super().__init__()
        self.model = model = copy.model
        self.rows: list[LayerRow] = []
        self.uncounted: dict[str, str] = {}  # operator: the first layer that used it
        self._counter = counter
        self._open: list[tuple[LayerRow, Cost]] = []
        self.modules = {
            name: module
            for name, module in distinct(walk(model)).items()
            if not is_parametrization(name)
        }
        called = {name: m for name, m in self.modules.items() if not is_container(m)}
        args, kwargs = copy.convert_inputs((batch.args, batch.kwargs))
        self._attach(as_selection(called))
        # Fused recurrent kernels hide their matrix products.
        no_mkldnn = switched(torch.backends.mkldnn, "enabled", False)
        no_cudnn = switched(torch.backends.cudnn, "enabled", False)
        with self, no_mkldnn, no_cudnn, counter:
            self.forward(model, replace(batch, model=model, args=args, kwargs=kwargs))

    def _start(self, call: Call) -> None:
        module = call.module
        row = LayerRow(
            call.layer, call.key.call + 1, type_name(module), len(self._open), is_leaf(module)
        )
        row.input_shape = _shape(call.inputs)
        self.rows.append(row)
        call.note = len(self._open)
        self._open.append((row, Cost()))
        self._counter.current = self._open[-1][1]

    def _finish(self, call: Call, output: Nested) -> None:
        row, cost = self._open[call.note]
        del self._open[call.note :]
        self._counter.current = Cost()  # an override's own arithmetic is not the model's
        row.output_shape = _shape(output)
        shapes = [shape_of(tensor) for tensor in tensors(output)]
        row.other_shapes = tuple(shapes[1:])
        distinct_outputs = {id(tensor): tensor for tensor in tensors(output)}.values()
        row.output_bytes = sum(math.prod(shape_of(t)) * t.itemsize for t in distinct_outputs)
        for count in ("macs", "activations"):
            method = getattr(call.module, count, None)
            if inspect.ismethod(method):
                setattr(cost, count, int(method(output, *call.inputs.values())))
                if count == "macs":
                    cost.uncounted = set()
        row.macs, row.activations = cost.macs, cost.activations
        self.uncounted = dict.fromkeys(sorted(cost.uncounted), row.layer) | self.uncounted
        if self._open:
            self._counter.current = self._open[-1][1]


def trace(model: nn.Module, batch: Batch) -> Trace:
    """Trace a batch on meta tensors, or failing that on fake ones, or else on the weights."""
    has_weights = Placement(model).device.type != "meta"

    def without_values(copy: ModelCopy) -> Trace | None:
        if copy.has_foreign_hooks and has_weights:
            return None  # they may change the computation, and they expect real values
        is_meta = not isinstance(copy, Itself | OnFakes)
        return Trace(copy, batch, MetaCostCounter() if is_meta else CostCounter())

    traced = attempt(model, without_values, on_meta, tries=1)
    if traced is None and has_weights:
        traced = attempt(model, without_values, OnFakes, tries=1)
    # If the input is at fault, this last run says so.
    last = stand_in if has_weights else OnFakes
    return traced or dry_run(model, lambda copy: Trace(copy, batch, CostCounter()), last)
