"""Multiply-accumulates and convolution outputs, counted operator by operator."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ...modules.blame import hand_on
from ...utils.errors import ModelError
from ...utils.private import OperatorMode, schema_of
from ...utils.types import Nested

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
