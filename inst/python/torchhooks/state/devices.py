"""Where a model's tensors are, and moving them for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..modules.models import accepts_model_keyword, given_module
from ..utils.errors import StateError
from ..utils.private import can_swap_data, own_buffers, own_parameters


def _slots(obj: Any) -> dict[Any, Tensor]:
    """Each tensor by the place that holds it, as a forward pass may put a new buffer there."""
    if isinstance(obj, Tensor):
        return {None: obj}
    return {
        (module, name): tensor
        for module in given_module(obj).modules()
        for name, tensor in (own_parameters(module) | own_buffers(module)).items()
        if tensor is not None
    }


@accepts_model_keyword
def device(obj: Any) -> torch.device | None:
    """The device of a tensor or model; None if it is spread over several or has no tensors.

    >>> device(model)
    device(type='cpu')
    """
    devices = {tensor.device for tensor in _slots(obj).values()}
    return devices.pop() if len(devices) == 1 else None


def _available(target: Any) -> torch.device:
    try:
        return torch.empty(0, device=target).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise StateError(f"The device '{target}' is not available: {reason}") from error


def _check_movable(tensor: Tensor, target: torch.device) -> None:
    if tensor.device == target:
        return
    if tensor.is_meta or target.type == "meta":
        raise StateError(
            "The meta device holds no values, so a move to or from it would lose them."
        )
    if tensor.grad_fn is not None:
        raise StateError("A tensor inside a graph cannot be moved in place. Use its to() method.")
    there = torch.empty(0, dtype=tensor.dtype, layout=tensor.layout, device=target)
    if not can_swap_data(tensor, there):
        raise StateError(f"This tensor cannot be moved to '{target}' and back in place.")


def _followers(tensor: Tensor, optimizer: Any) -> list[Tensor]:
    """What must be on the same device. Optimizers keep a step count on the CPU on purpose."""
    state = {} if optimizer is None else optimizer.state.get(tensor, {})
    members = [tensor.grad if tensor.is_leaf else None, *(state[k] for k in state if k != "step")]
    return [member for member in members if isinstance(member, Tensor)]


def _memory(tensor: Tensor) -> object:
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _move(obj: Any, destinations: dict[Any, torch.device], optimizer: Any) -> None:
    """Swaps each tensor's data, so that ties and optimizers still refer to the same objects."""
    moved: dict[Any, tuple[Tensor, Tensor]] = {}  # the old data too, so its address stays unique
    slots = _slots(obj)
    for slot, tensor in slots.items():
        target = destinations.get(slot) or next(iter(destinations.values()), tensor.device)
        for each in (tensor, *_followers(tensor, optimizer)):
            if each.device != target:
                key = _memory(each), target
                if key not in moved:
                    moved[key] = each.data, each.data.to(target)
                each.data = moved[key][1]
    for module in {slot[0] for slot in slots if slot is not None} if moved else ():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


@contextmanager
@accepts_model_keyword
def switch_device(obj: Any, target: Any, optimizer: Any = None) -> Iterator[Any]:
    """Move a model or tensor for a block or a decorated function, then put each tensor back.

    >>> with switch_device(model, "cpu"):  # or "cuda"
    ...     device(model).type
    'cpu'

    Give the `optimizer` if it is to step both inside and outside, so that its state moves too.
    """
    slots, destination = _slots(obj), _available(target)
    for tensor in slots.values():
        _check_movable(tensor, destination)
    homes = {slot: tensor.device for slot, tensor in slots.items()}
    try:
        _move(obj, dict.fromkeys(slots, destination), optimizer)
        yield obj
    finally:
        _move(obj, homes, optimizer)
