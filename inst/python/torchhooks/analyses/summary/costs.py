"""Multiply-accumulates and convolution outputs, counted operator by operator."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ...modules.blame import hand_on
from ...utils.errors import ModelError
from ...utils.private import OperatorMode, schema_of

# An operator with such a name does work that belongs in the count.
_SHOULD_COUNT = re.compile(
    r"conv(?!ert)|matmul|mm(?![a-z])|linear(?<!bilinear)(?!\dd)|attention|attn|rnn|lstm|gru|"
    r"transformer|cdist|euclidean"
)


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _bilinear(left: Tensor, weight: Tensor, right: Tensor, *rest: Any) -> int:
    outputs, _, right_features = weight.shape
    return len(left) * (weight.numel() + outputs * right_features)


# What torch's counter lacks, as functions of the operator's arguments.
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
    macs: int = 0
    activations: int = 0
    uncounted: set[str] = field(default_factory=set)


class CostCounter(OperatorMode):
    """Charges each operator to `current`, the cost of the innermost module call."""

    def __init__(self) -> None:
        super().__init__()
        self.current = Cost()

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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


def _has_sparse(args: Any) -> bool:
    return any(isinstance(a, Tensor) and (a.is_nested or a.layout != torch.strided) for a in args)


class MetaCostCounter(CostCounter):
    """On the meta device. Shape rules there are slow Python, so repeated blocks reuse results."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = (operator, _signature(args), _signature(tuple(kwargs.items())))
        schema = schema_of(operator)
        if schema.is_mutable or any(result.alias_info for result in schema.returns):
            if key in self._results:
                return args[0]
            output = hand_on(operator, args, kwargs)
            if output is args[0] and torch.Tag.pointwise in operator.tags:
                self._results[key] = None
            return output
        if key in self._results:
            return _empty_like(self._results[key])
        output = hand_on(operator, args, kwargs)
        outputs = output if isinstance(output, tuple) else (output,)
        if all(isinstance(each, Tensor) and each.is_meta for each in outputs):
            self._results[key] = _empty_like(output)
        return output


def _signature(value: Any) -> Any:
    if torch.nn.parameter.is_lazy(value):
        return object()
    if isinstance(value, torch.nn.Parameter) and not value.is_meta:
        raise ModelError("The model reaches a parameter by a way that its copy does not have.")
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta or object()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _empty_like(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_empty_like, value))
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
