"""The copies that a hook keeps of a layer's values, safe from the layers that follow.

Some stay in the autograd graph. The others are made into memory that earlier copies no longer need,
as fresh memory costs a page fault for every 4 kB, which is most of the price of a clone.

A buffer is reused only when its storage has no other user, so a value that someone holds never
changes.
"""

import sys
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..utils import private
from ..utils.memory import MemoryCounter, allocate
from ..utils.nested import map_tensors, tensors
from ..utils.tensors import is_followable
from ..utils.types import Nested
from .call import Call
from .gradient_hooks import with_attributes

_SMALL = 1 << 18  # bytes; the allocator recycles blocks of this size by itself


def _users(buffer: Tensor) -> tuple[int, int]:
    """Count the references to a buffer's memory.

    Views, NumPy arrays and autograd count on the storage, and Python code on its wrapper.
    """
    storage = buffer.untyped_storage()
    return private.storage_users(buffer), sys.getrefcount(storage)


class _Buffer:
    """Memory for copies of one layout, which can tell when nobody else refers to it."""

    def __init__(self, like: Tensor) -> None:
        self.tensor = (
            allocate(like.shape, like.dtype) if like.is_contiguous() else torch.empty_like(like)
        )
        self._layout = _layout(like)
        self._users_when_idle = _users(self.tensor)

    def can_hold(self, tensor: Tensor) -> bool:
        if self._layout != _layout(tensor) or self.tensor.is_shared():
            return False
        return _users(self.tensor) == self._users_when_idle


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, torch.is_inference_mode_enabled()


def _is_reusable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_quantized
    return private.COUNTS_STORAGE_USERS and is_plain and is_followable(tensor)


class Buffers:
    """The memory for one hook's copies.

    The n-th copy of a pass reuses the n-th buffer of the last, if nobody can still see it.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._used = 0

    def new_pass(self) -> None:
        if len(self._buffers) > self._used:
            self._buffers = {i: buffer for i, buffer in self._buffers.items() if i < self._used}
        self._used = 0

    def copy(self, tensor: Tensor, cpu: bool) -> Tensor:
        tensor = tensor.detach()
        if tensor.numel() * tensor.itemsize < _SMALL or not _is_reusable(tensor):
            MemoryCounter.add(tensor)
            return tensor.to("cpu", copy=True) if cpu and not tensor.is_meta else tensor.clone()
        buffer = self._buffers.get(self._used)
        if buffer is None or not buffer.can_hold(tensor):
            buffer = self._buffers[self._used] = _Buffer(tensor)
            MemoryCounter.add(tensor)
        self._used += 1
        return buffer.tensor.copy_(tensor).detach()


def _memory_of(tensor: Tensor) -> int | None:
    return private.storage_id(tensor) if is_followable(tensor) else None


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
