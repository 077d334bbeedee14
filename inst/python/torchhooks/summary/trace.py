"""One pass through a copy of the model, with as little real computation as it allows."""

import inspect
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..core.guard import looking, without
from ..core.layers import distinct, is_container, is_leaf, is_parametrization, walk
from ..core.models import type_name
from ..core.nested import first_tensor, tensors
from ..core.replica import Replica, stand_in
from ..core.tensors import shape_of
from ..hooks.call import Call
from ..hooks.watcher import Watcher
from ..run.batch import Batch, Placement
from ..run.loop import forward
from .costs import Cost, CostCounter, MetaCostCounter
from .table import LayerRow, Shape

log = logging.getLogger("torchhooks")


def _shape(value: Any) -> Shape:
    tensor = first_tensor(value)
    return None if tensor is None else shape_of(tensor)


class Trace(Watcher):
    """A row for each module call, and the operators that could not be counted."""

    def __init__(self, model: nn.Module, batch: Batch, counter: CostCounter) -> None:
        super().__init__()
        self.model = model
        self.rows: list[LayerRow] = []
        self.uncounted: dict[str, str] = {}  # operator: the first layer that used it
        self._counter = counter
        self._open: list[tuple[LayerRow, Cost]] = []
        self.modules = {
            name: module
            for name, module in distinct(walk(model)).items()
            if not is_parametrization(name)
        }
        self._attach({n: module for n, module in self.modules.items() if not is_container(module)})
        with self, looking(model), _unfused(), counter:
            forward(model, batch)

    def _start(self, call: Call) -> None:
        module = call.module
        row = LayerRow(
            call.layer, call.number + 1, type_name(module), len(self._open), is_leaf(module)
        )
        row.input_shape = _shape(call.inputs)
        self.rows.append(row)
        call.note = len(self._open)
        self._open.append((row, Cost()))
        self._counter.current = self._open[-1][1]

    def _finish(self, call: Call, output: Any) -> None:
        row, cost = self._open[call.note]
        del self._open[call.note :]
        self._counter.current = Cost()  # an override's own arithmetic is not the model's
        row.output_shape = _shape(output)
        distinct_outputs = {id(tensor): tensor for tensor in tensors(output)}.values()
        row.output_bytes = sum(math.prod(shape_of(t)) * t.itemsize for t in distinct_outputs)
        for count in ("macs", "activations"):
            method = getattr(call.module, count, None)
            if inspect.ismethod(method):
                setattr(cost, count, int(method(output, *call.inputs.values())))
                cost.uncounted = set() if count == "macs" else cost.uncounted
        row.macs, row.activations = cost.macs, cost.activations
        self.uncounted = dict.fromkeys(sorted(cost.uncounted), row.layer) | self.uncounted
        if self._open:
            self._counter.current = self._open[-1][1]


@contextmanager
def _unfused() -> Iterator[None]:
    """Fused attention and recurrent kernels hide their matrix products, and their submodules."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with without(torch.backends.mkldnn), without(torch.backends.cudnn):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _on_meta(model: nn.Module, batch: Batch) -> Trace | None:
    replica = Replica(model, _meta, foreign_hooks=True)
    if replica.has_foreign_hooks and Placement(model).device.type != "meta":
        return None  # they may change the computation, and they expect real values
    return Trace(replica.model, batch.mapped(_meta), MetaCostCounter())


def _on_fakes(model: nn.Module, batch: Batch) -> Trace:
    """Slower than meta tensors, but libraries know to skip their checks of the data for these."""
    from torch._subclasses import fake_tensor

    errors = logging.getLogger(fake_tensor.__name__)
    was_disabled, errors.disabled = errors.disabled, True
    mode = fake_tensor.FakeTensorMode()

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    try:
        replica, inputs = Replica(model, fake, foreign_hooks=True), batch.mapped(fake)
        with mode:
            return Trace(replica.model, inputs, CostCounter())
    finally:
        errors.disabled = was_disabled


def trace(model: nn.Module, batch: Batch) -> Trace:
    try:
        traced = _on_meta(model, batch)
    except Exception as error:
        log.debug("Meta tensors do not suit the model: %s", error)
        if Placement(model).device.type == "meta":
            return _on_fakes(model, batch)
        traced = None
        with suppress(Exception):  # if the input is at fault, the real run says so best
            traced = _on_fakes(model, batch)
    return traced or Trace(stand_in(model).model, batch, CostCounter())
