"""The one tap on torch's forward hooks. It feeds a `Watcher` the calls of one layer."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..core.errors import CaptureError
from ..core.stack import Pass, current_pass
from .call import Call, current_layer
from .probe import CallProbe
from .registry import Entry, Tables

if TYPE_CHECKING:
    from .watcher import Watcher

_MAX_CHECKPOINTED_CALLS = 4096


@torch._disable_dynamo
def _uncompiled(method: Callable[..., Any], *args: Any) -> Any:
    return method(*args)


def _inside_reentrant_checkpoint() -> bool:
    """An autograd Function's forward runs with both kinds of differentiation off."""
    off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return off and not torch.is_inference_mode_enabled()


class Tap:
    """Connects one watcher to one layer."""

    # Few layers need these, and a large model has thousands of taps.
    _checkpointed: deque[Call] | None = None
    _inlined: Pass | None = None  # compiled code leaves no frames to find the pass in

    def __init__(self, watcher: "Watcher", layer: str, tables: Tables) -> None:
        self.layer = layer
        self.watcher = weakref.ref(watcher)
        self.edits = watcher._edits
        self._kept_alive = None if watcher._only_stores else watcher
        self._entries = [
            Entry.add(tables.before, tables.before_with_kwargs, self._before),
            Entry.add(tables.after, tables.after_with_kwargs, self._after),
        ]
        if self.edits:
            for table in (tables.before, tables.after):
                for key in reversed([key for key, tap in taps_in(table) if tap.edits]):
                    table.move_to_end(key, last=False)

    def remove(self) -> None:
        while self._entries:
            self._entries.pop().remove()
        self._kept_alive = None

    def _listener(self) -> "Watcher | None":
        watcher = self.watcher() if self._entries else None
        return None if watcher is None or watcher.paused else watcher

    def _tell(self, method: Callable[..., Any], *args: Any) -> Any:
        token = current_layer.set(self.layer)
        try:
            return method(*args)
        finally:
            current_layer.reset(token)

    # torch leaves out the keyword arguments when an earlier hook has just removed this one.
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(self._open, module, args, kwargs)
        return self._open(module, args, kwargs)

    def _after(self, module: nn.Module, *call_and_output: Any) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(self._close, call_and_output[-1])
        return self._close(call_and_output[-1])

    def _open(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher = self._listener()
        if watcher is None:
            return None
        if getattr(module, "_is_replica", False) and not self.edits:
            raise CaptureError(
                f"Layer '{self.layer}' runs under DataParallel, where a hook would see only a part "
                "of each batch. Run the wrapped model itself, or use DistributedDataParallel.",
                self.layer,
            )
        run = current_pass()
        if run is None:
            run = self._inlined = Pass(None)
        number = run.counts.get(self, 0)
        run.counts[self] = number + 1
        call = Call(self.layer, module, number, run)
        call.args, call.kwargs = args, kwargs
        if self.edits or not call.replayed:
            self._tell(watcher._start, call)
        probe = self._start_probe(watcher, call)
        run.open_calls.setdefault(self, []).append((call, probe))
        if call.args is args and call.kwargs is kwargs:
            return None
        return call.args, call.kwargs

    def _close(self, output: Any) -> Any:
        run = current_pass() or self._inlined
        open_calls = run.open_calls.get(self) if run else None
        if not open_calls:
            return None
        call, probe = open_calls.pop()
        watcher = self._listener()
        try:
            if watcher is not None and call.wanted and (self.edits or not call.replayed):
                replacement = self._tell(watcher._finish, call, output)
                output = output if replacement is None else replacement
            return output if probe is None else probe.finish(output)
        finally:
            call.args, call.kwargs = (), {}

    def _start_probe(self, watcher: "Watcher", call: Call) -> CallProbe | None:
        if not (watcher._grad_of_output or watcher._grad_of_input):
            return None
        if _inside_reentrant_checkpoint():
            self._checkpointed = self._checkpointed or deque(maxlen=_MAX_CHECKPOINTED_CALLS)
            self._checkpointed.append(call)
        if not (call.wanted and torch.is_grad_enabled()):
            return None
        return CallProbe(call, partial(self._deliver, call), watcher._grad_of_input)

    def _deliver(self, call: Call, inputs: Any, output: Any) -> None:
        if call.replayed and self._checkpointed:
            call = self._checkpointed.pop()  # gradients arrive in the reverse order of the calls
        watcher = self._listener()
        if watcher is not None and call.wanted:
            self._tell(watcher._gradients, call, inputs or {}, output)


def taps_in(table: Mapping[int, Any]) -> Iterator[tuple[int, Tap]]:
    for key, hook in list(table.items()):
        if isinstance(tap := getattr(hook, "__self__", None), Tap):
            yield key, tap
