"""What counts as a model, and the module inside a Learner or a wrapper."""

import sys
from typing import Any

import torch
from torch import nn

from .errors import ModelError

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def is_learner(value: Any) -> bool:
    fastai = sys.modules.get("fastai.learner")
    return fastai is not None and isinstance(value, fastai.Learner)


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) or is_learner(value)


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What a compile or data-parallel wrapper wraps."""
    if isinstance(module, _PARALLEL):
        return module.module
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def entry_point(module: nn.Module) -> nn.Module:
    """The module to hook and to call.

    A compile wrapper is kept, as its own hooks always fire. A parallel wrapper is not, as calling
    it would wait for the other processes.
    """
    inner = unwrap(module)
    compiled = not isinstance(module, _PARALLEL) and wrapped_module(module) is inner
    return module if compiled else inner


def given_module(model: Any) -> nn.Module:
    """The module, or the Learner's, with any wrappers still on."""
    module = model.model if is_learner(model) else model
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"Expected a torch module or a fastai Learner, not {type(model).__name__}."
        )
    return module


def as_module(model: Any) -> nn.Module:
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


def hookable_module(model: Any) -> nn.Module:
    module = as_module(model)
    check_hookable(type_name(module), module)
    return module
