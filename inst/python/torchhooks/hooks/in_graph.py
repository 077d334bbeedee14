"""Copies of a layer's output that stay in the autograd graph, safe from the layers that follow."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..utils import private
from ..utils.nested import map_tensors, tensors
from ..utils.types import Nested
from .call import Call
from .gradient_hooks import with_attributes


def _memory_of(tensor: Tensor) -> int | None:
    ordinary = tensor.layout == torch.strided and not tensor.is_nested
    if not ordinary or private.is_transformed(tensor):
        return None
    return private.storage_id(tensor)


def branch(call: Call, output: Nested, writable: bool, cpu: bool) -> tuple[Nested, Nested]:
    """Return a value to keep, which later losses depend on, and a clone for the model to write to.

    An output that shares an input's memory must go on itself, as the model may rely on that.
    """
    shared = {_memory_of(tensor) for tensor in tensors((call.args, call.kwargs))} | {None}
    onward: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None or _memory_of(tensor) in shared:
            return copy_in_graph(tensor, cpu)
        kept = tensor.clone() if writable else tensor  # backward may still need the original
        onward[id(tensor)] = with_attributes(kept.clone(), tensor)
        return kept.cpu() if cpu else kept

    return map_tensors(keep, output), map_tensors(lambda t: onward.get(id(t), t), output)


def copy_in_graph(tensor: Tensor, cpu: bool) -> Tensor:
    return tensor.to("cpu" if cpu else tensor.device, copy=True)


def outside_checkpoints() -> AbstractContextManager[object]:
    """Return a context whose saved tensors an enclosing checkpoint does not see.

    A checkpoint counts the tensors saved inside it, and its recomputation skips the hook.
    """
    if private.in_transform():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
