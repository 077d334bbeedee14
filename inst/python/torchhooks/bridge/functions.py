"""R functions as Python callables that are safe to use as hooks.

R runs each inside its `guard()`. Errors and interrupts become Python exceptions, any other jump
becomes an error, and warnings and messages wait for the R frame that entered Python to exit. That
also holds when R calls `model(x)` directly.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ..hooks.call import current_layer
from ..utils.errors import TorchhooksError
from ..utils.private import set_backward_threads
from . import signals
from .encode import Parcel, RValue


class RError(TorchhooksError):
    """An error that carries an R condition through Python's frames, so they unwind in order."""

    kind = "callback"
    condition: Any = None


class ThreadError(TorchhooksError):
    """The error of calling an R function from a thread other than R's."""

    kind = "thread"


def on_r_thread() -> bool:
    return threading.get_ident() == signals.r_thread


class _WhileFunctionsLive:
    """The settings that hold while any `RFunction` exists.

    Autograd keeps to R's thread, which on a GPU it would not, and Ctrl-C is watched for.
    """

    _in_force: "weakref.ref[_WhileFunctionsLive] | None" = None

    def __init__(self) -> None:
        weakref.finalize(self, set_backward_threads, set_backward_threads(False))
        signals.watch_while_alive(self)

    @classmethod
    def share(cls) -> "_WhileFunctionsLive":
        """Return the one instance, whose settings last while somebody holds it."""
        existing = None if cls._in_force is None else cls._in_force()
        current = existing or cls()
        cls._in_force = weakref.ref(current)
        return current


class RFunction:
    """An R function that Python can call.

    `guarded` is the R side's wrapper, which reports how the call ended instead of jumping.
    """

    pickles = False
    vectorises = False  # R would keep vmap's temporary tensors, and report its refusals as errors

    def __init__(self, guarded: Callable[..., Any], parameters: list[str]) -> None:
        self._guarded = guarded
        self._shared = _WhileFunctionsLive.share()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [name if name == "layer" else f"arg{i}" for i, name in enumerate(parameters)]
        self.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = current_layer.get()
        if not on_r_thread():
            where = f" on layer '{layer}'" if layer else ""
            raise ThreadError(
                f"An R function{where} was called from another thread, where R cannot run. Use "
                "hook_outputs(), a Recorder or a Python function, which work on any thread.",
                layer,
            )
        parcel = Parcel(live=True).pack([args, kwargs])
        status, value, *details = signals.into_r(lambda: self._guarded(parcel, layer))
        signals.check()
        if status == "interrupt":
            raise KeyboardInterrupt
        if status == "error":
            message, fields = details[:2]
            error = RError(message, layer)
            vars(error).update(fields or {}, condition=value, layer=layer)
            raise error
        return RValue(value) if status == "boxed" else value

    def __deepcopy__(self, memo: object) -> "RFunction":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("An R function cannot be saved with a model. Remove its hook first.")
