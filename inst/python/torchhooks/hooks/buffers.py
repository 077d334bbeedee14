"""Copies of activations, made into memory that earlier copies no longer need.

Fresh memory costs a page fault for every 4 kB, which is most of the price of a clone.

A buffer is reused only when its storage has no other user, so a value that someone holds never
changes.
"""

import sys

import torch
from torch import Tensor

from ..utils import private
from ..utils.memory import MemoryCounter, allocate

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
    if not private.COUNTS_STORAGE_USERS:
        return False
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    special = tensor.is_nested or tensor.is_quantized
    return not (special or private.is_transformed(tensor))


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
