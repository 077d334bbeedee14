"""One pass through a copy of the model, which counts its work operator by operator.

It does as little real computation as the model allows: it tries meta tensors, then fake ones, then
shared real weights.
"""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from ...hooks.call import Call
from ...inputs.batch import Batch
from ...inspection.dry_run import attempt, dry_run
from ...modules.blame import hand_on
from ...modules.copies import Itself, ModelCopy, OnFakes, on_meta, stand_in
from ...modules.layers import distinct, is_container, is_leaf, is_parametrization, walk
from ...modules.models import Placement, type_name
from ...run.loop import JobWatcher
from ...utils.errors import ModelError
from ...utils.nested import first_tensor, tensors
from ...utils.private import OperatorMode, schema_of
from ...utils.switches import switched
from ...utils.tensors import shape_of
from ...utils.types import Nested
from ...values.selection import as_selection
from .table import LayerRow

# An operator with such a name does work that belongs in the count.
_SHOULD_COUNT = re.compile(
    r"conv(?!ert)|matmul|mm(?![a-z])|linear(?<!bilinear)(?!\dd)|attention|attn|rnn|lstm|gru|"
    r"transformer|cdist|euclidean"
)


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _bilinear(left: Tensor, weight: Tensor, right: Tensor, *rest: object) -> int:
    outputs, _, right_features = weight.shape
    return len(left) * (weight.numel() + outputs * right_features)


# The MACs of operators that torch's counter lacks, as functions of their arguments.
_MORE_MACS: dict[str, Callable[..., int]] = {
    "aten.mv": lambda matrix, *rest: matrix.numel(),
    "aten.addmv": lambda bias, matrix, *rest: matrix.numel(),
    "aten.dot": lambda vector, *rest: vector.numel(),
    "aten.vdot": lambda vector, *rest: vector.numel(),
    "aten.addbmm": lambda bias, left, right: left.numel() * right.shape[-1],
    "aten.addmm_": lambda bias, left, right: left.numel() * right.shape[-1],
    "aten.baddbmm_": lambda bias, left, right: left.numel() * right.shape[-1],
    "aten._trilinear": _bilinear,
    "aten._scaled_dot_product_flash_attention_for_cpu": _attention,
}
_NO_MACS = ("aten._thnn_fused_lstm_cell", "aten._thnn_fused_gru_cell")  # gates only


@dataclass
class Cost:
    """The work of one module call, and the names of the operators that could not be counted."""

    macs: int = 0
    activations: int = 0
    uncounted: set[str] = field(default_factory=set)


class CostCounter(OperatorMode):
    """A mode that charges each operator to `current`, the cost of the innermost module call."""

    def __init__(self) -> None:
        super().__init__()
        self.current = Cost()

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Nested:
        return hand_on(operator, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = self._run(func, args, kwargs)
        packet = func.overloadpacket
        name = str(packet)
        if name in _MORE_MACS:
            self.current.macs += _MORE_MACS[name](*args)
        elif packet in flop_registry and not _has_sparse(args):
            self.current.macs += flop_registry[packet](*args, **kwargs, out_val=output) // 2
            if "conv" in name:
                self.current.activations += output.numel()
        elif _SHOULD_COUNT.search(name) and name not in _NO_MACS:
            self.current.uncounted.add(name)
        return output


def _has_sparse(args: Sequence[object]) -> bool:
    return any(isinstance(a, Tensor) and (a.is_nested or a.layout != torch.strided) for a in args)


class MetaCostCounter(CostCounter):
    """A cost counter for the meta device, which caches the shapes of operators' results.

    Shape rules on that device are slow Python, and repeated blocks need them only once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cache: dict[Any, Any] = {}

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Nested:
        key = (operator, _signature(args), _signature(tuple(kwargs.items())))
        schema = schema_of(operator)
        if schema.is_mutable or any(result.alias_info for result in schema.returns):
            if key in self._cache:
                return args[0]
            output = hand_on(operator, args, kwargs)
            if output is args[0] and torch.Tag.pointwise in operator.tags:
                self._cache[key] = None
            return output
        if key in self._cache:
            return _empty_like(self._cache[key])
        output = hand_on(operator, args, kwargs)
        outputs = output if isinstance(output, tuple) else (output,)
        if all(isinstance(item, Tensor) and item.is_meta for item in outputs):
            self._cache[key] = _empty_like(output)
        return output


def _signature(value: Nested) -> object:
    """Return a cache key for an operator's argument, which for a tensor is its layout and type.

    Lazy tensors and those with real values get a fresh `object()`, so that they match nothing.
    """
    if torch.nn.parameter.is_lazy(value):
        return object()
    if isinstance(value, torch.nn.Parameter) and not value.is_meta:
        raise ModelError("The model reaches a parameter by a way that its copy does not have.")
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, "meta" if value.is_meta else object()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _empty_like(value: Nested) -> Nested:
    if isinstance(value, tuple):
        return tuple(map(_empty_like, value))
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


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
        if (tensor := first_tensor(call.inputs)) is not None:
            row.input_shape = shape_of(tensor)
        self.rows.append(row)
        call.note = len(self._open)
        self._open.append((row, Cost()))
        self._counter.current = self._open[-1][1]

    def _finish(self, call: Call, output: Nested) -> None:
        row, cost = self._open[call.note]
        del self._open[call.note :]
        self._counter.current = Cost()  # an override's own arithmetic is not the model's
        shapes = [shape_of(tensor) for tensor in tensors(output)]
        row.output_shape = shapes[0] if shapes else None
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
