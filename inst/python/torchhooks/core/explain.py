"""Naming the layer at which a forward pass failed."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .errors import ShapeError, TorchhooksError, shape_text
from .layers import type_name, unwrap, walk
from .nested import tensors
from .stack import MODULE_CALL, frame_call
from .tensors import shape_of

_EXPECTS = {
    "in_features": "{} features in its last dimension",
    "in_channels": "{} channels",
    "input_size": "{} features in its last dimension",
    "num_features": "{} channels",
    "num_embeddings": "whole-number ids below {}",
}


def _expectation(module: nn.Module) -> str:
    for attribute, text in _EXPECTS.items():
        if isinstance(size := getattr(module, attribute, None), int):
            return f"takes {text.format(size)}, and "
    return ""


def _raised_in_hook(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "torchhooks.hooks.tap" for frame, _ in frames)


@contextmanager
def naming_the_layer(model: nn.Module) -> Iterator[None]:
    """Turn a failure inside the model into an error that says where, and on what input."""
    try:
        yield
    except (TorchhooksError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        names = {id(unwrap(module)): name for name, module in reversed(list(walk(model)))}
        frames = traceback.walk_tb(error.__traceback__)
        calls = [frame_call(frame) for frame, _ in frames if frame.f_code is MODULE_CALL]
        calls = [call for call in calls if id(call[0]) in names]
        if not calls or _raised_in_hook(error):
            raise
        module, inputs = calls[-1]
        name = names[id(module)]
        shapes = " and ".join(shape_text(shape_of(t)) for t in tensors(inputs)[:4])
        got = f"an input of shape {shapes}" if shapes else "no tensor"
        raise ShapeError(
            f"Layer '{name}' ({type_name(module)}) {_expectation(module)}got {got}, "
            f"on which it failed: {error}",
            name,
        ) from error
