"""Recognising a model, and finding the module inside a Learner or a wrapper."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..utils.errors import ArgumentError, ModelError
from ..utils.private import COMPILED_CHILD, HOOK_TABLES, own_modules
from ..utils.transfers import sent
from ..utils.types import Model
from .offload import execution_device

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_MODULE_DEPTH = 200
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def accepts_model_keyword(function: Function) -> Function:
    """Let `model=` stand for a first argument that has another name, such as fastai's `m`."""
    parameters = list(inspect.signature(function).parameters.values())
    place = 1 if function.__name__ == "__init__" else 0
    first = parameters[place]
    passes_keywords_on = first.kind == first.POSITIONAL_ONLY  # one of them may be called `model`

    @functools.wraps(function)
    def with_alias(*args: Any, **kwargs: Any) -> Any:
        if "model" in kwargs and len(args) == place and first.name not in kwargs:
            args = (*args, kwargs.pop("model"))
        elif "model" in kwargs and not passes_keywords_on:
            raise ArgumentError(f"`model` is another name for `{first.name}`, so give only one.")
        return function(*args, **kwargs)

    return cast(Function, with_alias)


def is_learner(value: object) -> bool:
    fastai = sys.modules.get("fastai.learner")
    return fastai is not None and isinstance(value, fastai.Learner)


def is_model(value: object) -> bool:
    return isinstance(value, nn.Module) or is_learner(value)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a compile or data-parallel wrapper, or None for any other."""
    if isinstance(module, _PARALLEL):
        return module.module
    members = own_modules(module)  # a TorchScript module's are no dictionary
    return members[COMPILED_CHILD] if COMPILED_CHILD in members else None  # noqa: SIM401


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside all compile and data-parallel wrappers."""
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def entry_point(module: nn.Module) -> nn.Module:
    """Return the module to hook and to call.

    A compile wrapper is kept, as its own hooks always fire. A parallel wrapper is not, as calling
    it would wait for the other processes.
    """
    inner = unwrap(module)
    compiled = not isinstance(module, _PARALLEL) and wrapped_module(module) is inner
    return module if compiled else inner


def _check_depth(model: nn.Module) -> None:
    """Refuse modules that are nested too deeply.

    The check goes level by level, since torch's own walks recurse.
    """
    level, seen = {id(model): model}, set[int]()
    for _ in range(MAX_MODULE_DEPTH + 1):
        seen.update(level)
        below = (child for module in level.values() for child in own_modules(module).values())
        level = {id(child): child for child in below if child is not None and id(child) not in seen}
        if not level:
            return
    raise ModelError(f"Modules are nested more than {MAX_MODULE_DEPTH} levels deep.")


def given_module(model: Model) -> nn.Module:
    """Return the module, or the Learner's module, with any wrappers still on."""
    module = model.model if is_learner(model) else model
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"Expected a torch module or a fastai Learner, not {type(model).__name__}."
        )
    _check_depth(module)
    return module


def as_module(model: Model) -> nn.Module:
    """Return the module to hook and to call for a module or a Learner."""
    return entry_point(given_module(model))


def check_hookable(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError(
            f"'{name}' is a TorchScript module (scripted or traced), whose layers do not run "
            "hooks. Use the Python model that it was made from.",
            name,
        )


def type_name(module: nn.Module) -> str:
    return type(unwrap(module)).__name__


def hookable_module(model: Model) -> nn.Module:
    module = as_module(model)
    check_hookable(type_name(module), module)
    return module


def held_objects(model: nn.Module) -> set[int]:
    """Return the ids of what the model's layers hold as attributes, alone or in a collection."""
    held: set[int] = set()
    for module in model.modules():
        for value in (value for name, value in vars(module).items() if name not in HOOK_TABLES):
            if isinstance(value, dict):
                held.update(map(id, value.values()))
            elif isinstance(value, list | tuple) or hasattr(type(value), "_is_group"):
                held.update(map(id, value))
            else:
                held.add(id(value))
    return held


class Placement:
    """The device and floating type in which a model takes its input."""

    def __init__(self, model: nn.Module) -> None:
        tensors = itertools.chain(model.parameters(), model.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device = torch.device("cpu") if first is None else first.device
        self.dtype = None if first is None else first.dtype
        if self.device.type == "meta":
            self.device = execution_device(model) or self.device

    def move(self, tensor: Tensor, copy: bool = True) -> Tensor:
        """Move a tensor to the model's device and floating type.

        The default is to copy, since an in-place first layer would overwrite the user's tensor.
        """
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        device = tensor.device if self.dtype is None else self.device
        return sent(tensor, device, dtype, copy)
