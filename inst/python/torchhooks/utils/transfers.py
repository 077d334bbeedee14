"""Copies to and from a GPU that the processor does not wait for.

They go through pinned memory. An extraction collects a batch's values only once it has queued the
next, and statistics leave the device in bulk, so no hook waits for it.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .errors import StateError

K = TypeVar("K")

_MOST_PINNED = 512_000_000  # bytes in one tensor; torch never gives pinned memory back


def available_device(target: torch.device | str | int) -> torch.device:
    """Return the device that `target` stands for, or raise if it cannot hold a tensor."""
    try:
        return torch.empty(0, device=target).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise StateError(f"The device '{target}' is not available: {reason}") from error


def _can_pin(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return plain and not special and tensor.nbytes <= _MOST_PINNED


def sent(tensor: Tensor, device: torch.device, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """Send a tensor to a device, through pinned memory where that is possible.

    A plain copy to a GPU would first wait for all the work that is queued there.
    """
    if device.type == "cuda" and tensor.is_cpu and _can_pin(tensor):
        pinned = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    if tensor.dtype == torch.float64 != dtype:  # MPS cannot convert float64 on the way
        return tensor.to(dtype).to(device)
    return tensor.to(device, dtype, copy=copy)


def _goes_by_itself(tensor: Tensor) -> bool:
    """Return whether a tensor can be copied to the CPU without blocking."""
    return tensor.is_cuda and _can_pin(tensor)


def _event_after_queued_work(device: torch.device) -> Any:
    return torch.cuda.current_stream(device).record_event()


class InTransit(Generic[K]):
    """Tensors on their way to the CPU. Those that are there already are not copied."""

    def __init__(self, tensors: Mapping[K, Tensor]) -> None:
        self._tensors = {
            key: tensor.to("cpu", non_blocking=_goes_by_itself(tensor))
            for key, tensor in tensors.items()
        }
        devices = {tensor.device for tensor in tensors.values() if _goes_by_itself(tensor)}
        self._events = [_event_after_queued_work(device) for device in devices]
        # Reading can wait only if none shares memory with its original, which may change.
        self.can_wait = bool(tensors) and all(map(_goes_by_itself, tensors.values()))

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def arrived(self) -> dict[K, Tensor]:
        """Wait for the copies to end, and return the tensors on the CPU."""
        for event in self._events:
            event.synchronize()
        return self._tensors
