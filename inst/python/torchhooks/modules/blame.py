"""Telling whose fault an error is, and at which layer a forward pass failed.

An error is the model's only if this package's innermost frame is one that hands a call on, so a
fault in a tracer is raised as it is.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import ShapeError, SizeError, TorchhooksError, shape_text
from ..utils.interrupts import waiting_code
from ..utils.nested import first_tensor, tensors
from ..utils.private import BatchNorm
from ..utils.tensors import shape_of
from .call_stack import MODULE_CALL, frame_call
from .layers import layer_names
from .models import type_name

_OUT_OF_MEMORY = "DefaultCPUAllocator"  # on the CPU, torch has no type for this error
_EXPECTS = {
    "in_features": (-1, "{} features in its last dimension"),
    "in_channels": (1, "{} channels"),
    "input_size": (-1, "{} features in its last dimension"),
    "num_features": (1, "{} channels"),
    "num_embeddings": (None, "whole-number ids below {}"),
}


def _expectation(module: nn.Module, first_input: Tensor | None) -> str:
    """Say what size the layer takes, unless the input has it and the fault lies elsewhere."""
    for attribute, (axis, text) in _EXPECTS.items():
        size = getattr(module, attribute, None)
        shape = () if first_input is None else shape_of(first_input)
        if isinstance(size, int) and (axis is None or len(shape) < 2 or shape[axis] != size):
            return f"takes {text.format(size)}, and "
    return ""


def _hint(module: nn.Module, first_input: Tensor | None) -> str:
    if first_input is None or first_input.is_nested:
        return ""
    if isinstance(module, nn.Linear) and first_input.ndim == 1:
        return ". A vector is not a table: give a matrix with one row per sample."
    if isinstance(module, BatchNorm) and first_input.shape[:1] == (1,) and module.training:
        return ". If the last batch has a single row, choose another `batch_size`."
    return ""


def hand_on(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None
) -> Any:
    """Make a call on the model's behalf, so that an error in it counts as the model's."""
    return function(*args, **kwargs or {})


def is_models_fault(error: BaseException) -> bool:
    """Return whether an error is the model's fault.

    A fault in this package's own code is not, even if the model had called that code.
    """
    if isinstance(error, TorchhooksError):
        return error.__cause__ is None or is_models_fault(error.__cause__)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    our_frames = [f for f in frames if f.f_globals.get("__name__", "").startswith("torchhooks.")]
    return our_frames[-1].f_code in (hand_on.__code__, *waiting_code)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY in str(error)


@contextmanager
def naming_the_layer(model: nn.Module) -> Iterator[None]:
    """Turn a failure inside the model into an error that says where, and on what input."""
    try:
        yield
    except (TorchhooksError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        if _OUT_OF_MEMORY in str(error):
            raise SizeError(
                f"The pass ran out of memory. Use a smaller `batch_size`. ({error})"
            ) from error
        names = layer_names(model)
        frames = traceback.walk_tb(error.__traceback__)
        calls = [frame_call(frame) for frame, _ in frames if frame.f_code is MODULE_CALL]
        calls = [call for call in calls if id(call.module) in names]
        if not calls or not is_models_fault(error):
            raise
        module, inputs = calls[-1].module, calls[-1].inputs
        name, first = names[id(module)], first_tensor(inputs)
        shapes = " and ".join(shape_text(shape_of(t)) for t in tensors(inputs)[:4])
        got = f"an input of shape {shapes}" if shapes else "no tensor"
        raise ShapeError(
            f"Layer '{name}' ({type_name(module)}) {_expectation(module, first)}got {got}, "
            f"on which it failed: {error}{_hint(module, first)}",
            name,
        ) from error
