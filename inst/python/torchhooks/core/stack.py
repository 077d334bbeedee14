"""What the Python call stack says about the forward pass in progress.

Reading the stack finds the pass around any layer without a hook on the model or a global hook,
so a hook on a bare module still tells a second call from a second pass.
"""

import inspect
import itertools
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

from torch import nn

MODULE_CALL = nn.Module.__call__.__code__
_MARK = "__torchhooks_pass__"
_serials = itertools.count()


class Pass:
    """One outermost call of a module. It lives in that call's frame and ends with it."""

    __slots__ = ("counts", "open_calls", "root", "serial")

    def __init__(self, root: object) -> None:
        self.serial = next(_serials)
        self.root = id(root)
        self.counts: dict[object, int] = {}
        self.open_calls: dict[object, list[Any]] = {}


def _is_forward_method(frame: FrameType) -> bool:
    """`model.forward(x)` and `model.forward_features(x)` are passes too."""
    return isinstance(frame.f_locals.get("self"), nn.Module)


def _module_frames() -> list[FrameType]:
    """Frames that may be module calls, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL or code.co_name.startswith("forward"):
            found.append(frame)
        frame = frame.f_back
    return found


def current_pass() -> Pass | None:
    for frame in reversed(_module_frames()):
        if frame.f_code is MODULE_CALL or _is_forward_method(frame):
            scope = frame.f_locals
            if _MARK not in scope:
                scope[_MARK] = Pass(scope["self"])
            return scope[_MARK]
    return None


@lru_cache(maxsize=1024)
def _parameter_names(forward: Any) -> tuple[tuple[str, ...], int]:
    """The names after `self`, and how many of them can be given by position."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), 0
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return tuple(p.name for p in named), sum(p.kind != p.KEYWORD_ONLY for p in named)


def forward_parameters(module: nn.Module) -> tuple[str, ...]:
    return _parameter_names(type(module).forward)[0]


def named_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Any, Any]:
    """A call's arguments in the order of `forward`'s signature, by name where they have one."""
    names, positional = _parameter_names(type(module).forward)
    inputs: dict[Any, Any] = {names[i] if i < positional else i: a for i, a in enumerate(args)}
    inputs.update({name: kwargs[name] for name in names if name in kwargs})
    return inputs | kwargs


def frame_call(frame: FrameType) -> tuple[nn.Module, dict[Any, Any]]:
    scope = frame.f_locals
    module = scope["self"]
    if frame.f_code is MODULE_CALL:
        return module, named_inputs(module, scope["args"], scope["kwargs"])
    names = frame.f_code.co_varnames[1 : frame.f_code.co_argcount]
    return module, {name: scope.get(name) for name in names}


def enclosing_calls() -> Iterator[tuple[nn.Module, dict[Any, Any]]]:
    """Each module call in progress and its inputs, innermost first."""
    frames = _module_frames()
    last_call = max((i for i, f in enumerate(frames) if f.f_code is MODULE_CALL), default=-1)
    for index, frame in enumerate(frames):
        if frame.f_code is MODULE_CALL or (index > last_call and _is_forward_method(frame)):
            yield frame_call(frame)
