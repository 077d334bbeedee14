"""Numbers that change when a model does, so that what was found about it can be checked."""

from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..utils.private import CAPTURING_FLAG, own_buffers, own_parameters
from .guard import left_behind

_NOT_SETTINGS = {*vars(nn.Module()), CAPTURING_FLAG}
_DEEPEST = 4
_MOST_MEMBERS = 200
_MOST_TABLE_ROWS = 1024  # of an embedding table, of which a pass too reads only a few


def _described(value: object, depth: int, seen: set[int]) -> Any:
    """Return a hashable description that holds no reference to the value."""
    if value is None or isinstance(value, bool | int | str | torch.dtype | Enum):
        return value
    if isinstance(value, float):
        return repr(value)  # as NaN is not equal to itself
    if isinstance(value, Tensor):
        if is_lazy(value) or value.is_nested:
            return None
        return value.shape, value.dtype, value.device
    if callable(value) or id(value) in seen or not depth:
        return id(getattr(value, "__code__", type(value)))
    if isinstance(value, list | tuple | dict):
        members = value.items() if isinstance(value, dict) else value
        described = members if len(value) <= _MOST_MEMBERS else ()
        return len(value), *(_described(member, depth - 1, seen) for member in described)
    seen.add(id(value))
    return _described(getattr(value, "__dict__", None), depth + 1, seen) if depth > 1 else None


def _sum_of_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8).sum(dtype=torch.int32)


def _size(tensor: Tensor) -> Tensor:
    """Return the norm, or its square by a dot product, which Intel processors do twice as fast."""
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        return torch.dot(tensor.view(-1), tensor.view(-1))
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return norm


class Fingerprint:
    """Three hashes of a model. Each is computed when first asked for, and then stays as it is."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @cached_property
    def structure_and_numbers(self) -> tuple[int, int]:
        """Return two hashes, which one walk through the model gives.

        The first is of the model's layers, their options, and its configuration. The second is of
        tensor shapes and types, and of attributes that may count passes.
        """
        structure, numbers, seen = [], [], set[int]()
        for module in self._model.modules():
            structure += [id(module), id(type(module).forward)]
            for tensor in (*own_parameters(module).values(), *own_buffers(module).values()):
                numbers.append(_described(tensor, 0, seen))
            skipped = left_behind.get(module, ())
            for name, value in vars(module).items():
                is_ours = name in _NOT_SETTINGS or type(value).__module__.startswith("torchhooks")
                if not (is_ours or name in skipped):
                    varies = type(value) in (int, float, list, dict) or isinstance(value, Tensor)
                    part = numbers if varies else structure
                    part.append(_described(value, _DEEPEST, seen))
        return hash(tuple(structure)), hash(tuple(numbers))

    @cached_property
    def weights(self) -> int:
        """Return a hash of the weights' values, as a change through `.data` leaves no trace."""
        modules = list(self._model.modules())
        tables = {id(m.weight) for m in modules if isinstance(m, nn.Embedding)}
        norms = []
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not (tensor.is_meta or tensor.is_quantized):
                values = tensor.detach()
                if id(tensor) in tables:
                    values = values[:_MOST_TABLE_ROWS]
                has_norm = values.is_floating_point() and values.itemsize > 1
                summary = _size if has_norm else _sum_of_bytes
                norms.append(summary(values))
        return hash(repr([norm.item() for norm in norms]))
