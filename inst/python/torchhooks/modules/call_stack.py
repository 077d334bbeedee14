"""The forward pass in progress, as read from the Python call stack.

Reading the stack finds the pass around any layer without a hook on the model or a global hook, so a
hook on a bare module still tells a second call from a second pass.
"""

import inspect
import itertools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from ..utils.switches import setting
from .models import unwrap

MODULE_CALL = nn.Module.__call__.__code__
_MODULE_GLOBALS = nn.Module.__call__.__globals__
_MARK = "__torchhooks_pass__"
next_step = itertools.count().__next__

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional, and by keyword


class StopPass(BaseException):
    """A signal by which a hook ends a forward pass. A model's error handlers cannot swallow it."""


class Pass:
    """One outermost call of a module. It lives in that call's frame and ends with it.

    The passes over the parts of one batch share a `step`.
    """

    __slots__ = ("__weakref__", "counts", "layout", "open_calls", "root", "step")

    def __init__(self, root: object, layout: Any = None, step: int | None = None) -> None:
        self.step = next_step() if step is None else step
        self.root = id(root)
        self.layout = layout  # None until somebody asks, unless the loop made the pass
        self.counts: dict[object, int] = {}
        self.open_calls: dict[object, list[Any]] = {}


_announced: ContextVar[Pass | None] = ContextVar("announced", default=None)


def announcing(run: Pass | None) -> AbstractContextManager[None]:
    """Assign the layers that are called in the block to `run`, whatever else is on the stack."""
    return setting(_announced, run)


def _is_forward_method(frame: FrameType) -> bool:
    """Return whether a frame named `forward...` belongs to a module's method.

    `model.forward(x)` and `model.forward_features(x)` are passes too.
    """
    return isinstance(frame.f_locals.get("self"), nn.Module)


def _module_frames() -> list[FrameType]:
    """Return the frames that may be module calls, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is MODULE_CALL or code.co_name.startswith("forward"):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _outermost_call() -> FrameType | None:
    """Return the frame of the outermost module call or `forward` method, if there is one.

    This is quicker than going through `_module_frames`, which matters since every hook asks. Each
    reading of `f_code` calls the process's audit hooks, of which filelock installs one.
    """
    in_torch = []
    frame = above = sys._getframe(1).f_back
    while frame is not None:
        if frame.f_globals is _MODULE_GLOBALS:
            in_torch.append(frame)
        frame = frame.f_back
    outermost = None
    while in_torch and outermost is None:
        if (frame := in_torch.pop()).f_code is MODULE_CALL:
            outermost, above = frame, frame.f_back
    while above is not None:
        if above.f_code.co_name.startswith("forward") and _is_forward_method(above):
            outermost = above
        above = above.f_back
    return outermost


def current_pass(begun: Pass | None = None) -> Pass | None:
    """Return the pass in progress on this thread, or None outside any module's call.

    `begun` is the pass that a call in progress on this thread began in, if that is known.
    """
    if (known_pass := _announced.get() or begun) is not None:
        return known_pass
    if (frame := _outermost_call()) is None:
        return None
    scope = frame.f_locals
    if _MARK not in scope:
        scope[_MARK] = Pass(scope["self"])
    run: Pass = scope[_MARK]
    return run


@lru_cache(maxsize=1024)
def _parameter_names(forward: Callable[..., Any]) -> tuple[tuple[str, ...], int]:
    """Return the parameters' names after `self`, and how many can be given by position."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), 0
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return tuple(p.name for p in named), sum(p.kind != p.KEYWORD_ONLY for p in named)


def forward_parameters(module: nn.Module) -> tuple[str, ...]:
    return _parameter_names(type(module).forward)[0]


def accepts(module: nn.Module, keyword: str) -> bool:
    """Return whether the module's `forward` takes this keyword argument."""
    parameters = inspect.signature(type(module).forward).parameters
    return keyword in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def named_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Any, Any]:
    """Return a call's arguments in the order of `forward`'s signature, by name if they have one."""
    names, positional = _parameter_names(type(module).forward)
    inputs: dict[Any, Any] = {names[i] if i < positional else i: a for i, a in enumerate(args)}
    inputs.update({name: kwargs[name] for name in names if name in kwargs})
    return inputs | kwargs


class CallArguments(NamedTuple):
    """A module call's arguments."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> dict[Any, Any]:
        return named_inputs(unwrap(self.module), self.args, self.kwargs)

    def with_inputs(self, inputs: dict[Any, Any]) -> "CallArguments":
        args = tuple(inputs.values())[: len(self.args)]
        return CallArguments(self.module, args, {name: inputs[name] for name in self.kwargs})


def frame_call(frame: FrameType) -> CallArguments:
    """Read the module and its arguments from the frame of a module call or `forward` method."""
    scope = frame.f_locals
    if frame.f_code is MODULE_CALL:
        return CallArguments(scope["self"], scope["args"], scope["kwargs"])
    names = frame.f_code.co_varnames[1 : frame.f_code.co_argcount]
    return CallArguments(scope["self"], (), {name: scope.get(name) for name in names})


def enclosing_calls() -> list[CallArguments]:
    """Return each module call in progress, innermost first."""
    frames = _module_frames()
    last_call = max((i for i, f in enumerate(frames) if f.f_code is MODULE_CALL), default=-1)
    return [
        frame_call(frame)
        for index, frame in enumerate(frames)
        if frame.f_code is MODULE_CALL or (index > last_call and _is_forward_method(frame))
    ]
