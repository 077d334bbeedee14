"""`register_hook`, for any object that has a `register_<event>_hook` method."""

import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..inspection.dry_run import skips_dry_run
from ..modules.models import accepts_model_keyword, as_module, is_learner, type_name
from ..utils.errors import ArgumentError, check_function, listing
from .call import current_layer
from .conform import conform
from .hook_tables import Entry
from .plain_hooks import call_hook
from .watcher import Watcher


class EventHook(Watcher):
    """The handle that `register_hook` returns, which calls the function at each event.

    Like any hook, it has `pause`, `resume` and `remove`, and is removed at the end of a `with`
    block.

    Attributes:
        event: The event's name, such as "forward".
        paused: Whether it is paused.
        removed: Whether it has been removed.
    """

    _kind = "event"

    def __init__(self, x: object, event: str, fn: Callable[..., Any], modify: bool) -> None:
        super().__init__()
        self.event = event
        self._fn: Callable[..., Any] | None = fn
        self._edits = modify
        self._grad_of_output = "backward" in event
        self._layer = type_name(x) if isinstance(x, nn.Module) else None
        self._handles: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.paused or skips_dry_run(self):
            return None
        token = current_layer.set(self._layer)
        try:
            if self._edits and self._layer and self.event in ("forward", "forward_pre"):
                return call_hook(self._call, self._layer, self.event == "forward_pre", *args)
            return self._call(*args, **kwargs)
        finally:
            current_layer.reset(token)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        result = None if self._fn is None else self._fn(*args, **kwargs)
        if not self._edits or result is None:
            return None
        return conform(result, self._replaced(args))

    def _replaced(self, args: tuple[Any, ...]) -> Any:
        """Return the part of its arguments that a hook's result stands in for."""
        if self.event in ("full_backward", "backward"):
            return args[1]
        if self.event in ("step_pre", "forward_pre") and len(args) == 3:
            return args[1:]
        return args[-1] if args else None

    def remove(self) -> None:
        """Take the function off the object for good."""
        super().remove()
        self._fn = None
        while self._handles:
            self._handles.pop().remove()

    def __repr__(self) -> str:
        return f"<EventHook for '{self.event}'>"


@accepts_model_keyword
def register_hook(
    x: object, event: str, fn: Callable[..., Any], modify: bool = False, **options: Any
) -> EventHook:
    """Attach a function to an event of any object, by its method `register_<event>_hook`.

    Args:
        x: A module, an optimizer, a `Runner`, or anything else that has such a method. A fastai
            Learner stands for its model. It may also be passed as `model`.
        event: The event's name, such as "forward_pre", "step_post" or "batch_end".
        fn: A function of the arguments that the event passes, which are not copied.
        modify: Whether a result other than None is passed back. Lists and arrays in it become the
            tuples and tensors that they replace.
        **options: Options for the registering method, such as `with_kwargs=True`.

    Returns:
        A handle that pauses or removes the function.

    >>> handle = register_hook(model, "forward", lambda module, args, output: print(len(output)))
    >>> _ = model(x)
    20
    >>> handle.remove()
    """
    check_function(fn, "fn")
    x = as_module(x) if is_learner(x) else x
    register = getattr(x, f"register_{event}_hook", None)
    if not callable(register):
        events = [m[1] for name in dir(x) if (m := re.fullmatch(r"register_(\w+)_hook", name))]
        hint = f"It has {listing(events, 30)}." if events else "It has none."
        raise ArgumentError(f"{type(x).__name__} has no event '{event}'. {hint}")
    hook = EventHook(x, event, fn, modify)
    handle = register(hook, **options)
    if isinstance(handle, RemovableHandle):
        tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
        hook._handles.append(Entry(handle.id, *(t for t in tables if isinstance(t, OrderedDict))))
    if hasattr(handle, "remove"):
        hook._handles.append(handle)
    return hook
