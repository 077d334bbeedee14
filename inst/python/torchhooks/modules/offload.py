"""Models that accelerate's `device_map` has spread over devices, or offloaded.

Each layer then has a hook that moves its input, and that fetches its weights for the length of a
call. Between calls those are meta tensors.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_HOOK = "_hf_hook"
_ADDED = (_HOOK, "_old_forward", "forward", "to", "cuda", "hf_device_map")


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get(_HOOK)
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def added_attributes(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the attributes that accelerate may have put on a module."""
    return _ADDED if _HOOK in vars(module) else ()


def weight_stores(module: nn.Module) -> list[Any]:
    """Return the mappings from which a module's hooks fetch its offloaded weights."""
    return [hook.weights_map for hook in _hooks(module) if getattr(hook, "offload", False)]


def execution_device(model: nn.Module) -> torch.device | None:
    """Return the device on which the first layer with an accelerate hook computes."""
    hooks = (hook for module in model.modules() for hook in _hooks(module))
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return next((torch.device(device) for device in devices if device is not None), None)


def fetched(model: nn.Module, tensors: dict[str, Tensor]) -> Iterator[Tensor]:
    """Yield the model's named `tensors` one at a time, with the values of offloaded ones."""
    for name, tensor in tensors.items():
        steps = name.split(".")
        for depth in reversed(range(len(steps) if tensor.is_meta else 0)):
            if stores := weight_stores(model.get_submodule(".".join(steps[:depth]))):
                tensor = stores[0][".".join(steps[depth:])]
                break
        yield tensor
