"""Finding the device of a model's tensors, and moving them for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..modules.models import accepts_model_keyword, given_module
from ..utils.errors import StateError
from ..utils.private import can_swap_data, own_buffers, own_parameters
from ..utils.transfers import available_device
from ..utils.types import Model


def _slots(obj: Model | Tensor) -> dict[Any, Tensor]:
    """Return each tensor by the module and name that hold it, or a lone tensor by None.

    Tensors are tracked by place because a forward pass may put a new buffer there.
    """
    if isinstance(obj, Tensor):
        return {None: obj}
    return {
        (module, name): tensor
        for module in given_module(obj).modules()
        for name, tensor in (own_parameters(module) | own_buffers(module)).items()
        if tensor is not None
    }


@accepts_model_keyword
def device(obj: Model | Tensor) -> torch.device | None:
    """Return the device of a tensor or a model.

    Args:
        obj: A tensor, a module or a fastai Learner. It may also be passed as `model`.

    Returns:
        The device, or None if the model is spread over several or has no tensors.

    >>> device(model)
    device(type='cpu')
    """
    devices = {tensor.device for tensor in _slots(obj).values()}
    return devices.pop() if len(devices) == 1 else None


def _check_movable(tensor: Tensor, target: torch.device) -> None:
    if tensor.device == target:
        return
    if tensor.is_meta or target.type == "meta":
        raise StateError(
            "The meta device holds no values, so a move to or from it would lose them."
        )
    if tensor.grad_fn is not None:
        raise StateError("A tensor inside a graph cannot be moved in place. Use its to() method.")
    on_target = torch.empty(0, dtype=tensor.dtype, layout=tensor.layout, device=target)
    if not can_swap_data(tensor, on_target):
        raise StateError(f"This tensor cannot be moved to '{target}' and back in place.")


def _gradient_and_state(tensor: Tensor, optimizer: Optimizer | None) -> list[Tensor]:
    """Return the tensor's gradient and optimizer state, which must be on the same device as it.

    The step count is left out, as optimizers keep it on the CPU on purpose.
    """
    state = {} if optimizer is None else optimizer.state.get(tensor, {})
    members = [tensor.grad if tensor.is_leaf else None, *(state[k] for k in state if k != "step")]
    return [member for member in members if isinstance(member, Tensor)]


def _memory_key(tensor: Tensor) -> object:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _move(
    obj: Model | Tensor, destinations: dict[Any, torch.device], optimizer: Optimizer | None
) -> None:
    """Swap each tensor's data, so that ties and optimizers still refer to the same objects."""
    moved: dict[Any, tuple[Tensor, Tensor]] = {}  # the old data too, so its address stays unique
    slots = _slots(obj)
    for slot, tensor in slots.items():
        target = destinations.get(slot) or next(iter(destinations.values()), tensor.device)
        for member in (tensor, *_gradient_and_state(tensor, optimizer)):
            if member.device != target:
                key = _memory_key(member), target
                if key not in moved:
                    moved[key] = member.data, member.data.to(target)
                member.data = moved[key][1]
    if not moved:
        return
    for module in {slot[0] for slot in slots if slot is not None}:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


@contextmanager
@accepts_model_keyword
def switch_device(
    obj: Model | Tensor, target: torch.device | str | int, optimizer: Optimizer | None = None
) -> Iterator[Any]:
    """Move a model or tensor for a block or a decorated function, then put each tensor back.

    Tied weights stay tied and optimizers stay valid. A device that is not available, or a move that
    would lose values, is refused before anything moves.

    Args:
        obj: A tensor, a module or a fastai Learner. It may also be passed as `model`.
        target: The device to move to, such as "cuda".
        optimizer: An optimizer whose state is to move too. It is needed if the optimizer takes
            steps both inside and outside the block.

    Returns:
        A context manager that yields `obj`, and that also works as a decorator.

    >>> with switch_device(model, "cpu"):  # or "cuda"
    ...     device(model).type
    'cpu'
    """
    slots, destination = _slots(obj), available_device(target)
    for tensor in slots.values():
        _check_movable(tensor, destination)
    original_devices = {slot: tensor.device for slot, tensor in slots.items()}
    try:
        _move(obj, dict.fromkeys(slots, destination), optimizer)
        yield obj
    finally:
        _move(obj, original_devices, optimizer)
