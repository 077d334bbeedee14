"""The one tap: everything that watches or edits a layer is a `Watcher` fed by `Tap`s."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import CaptureError, listing
from ..core.nested import children, map_tensors, tensors
from ..core.stack import Pass, current_pass, named_inputs
from .probe import Probe
from .registry import Entry, Tables

# The layer on whose behalf a user's function is running.
current_layer: ContextVar[str | None] = ContextVar("current_layer", default=None)

_call_order = itertools.count()
_MAX_CHECKPOINTED_CALLS = 4096

W = TypeVar("W", bound="Watcher")


class Call:
    """One call of a layer. `args` and `kwargs` are there only while it runs."""

    def __init__(self, layer: str, module: nn.Module, number: int, run: Pass) -> None:
        self.layer = layer
        self.module = module
        self.number = number  # of this layer's calls in the pass, from 0
        self.order = next(_call_order)
        self.serial = run.serial
        self.root = run.root
        self.replayed = torch._C._current_graph_task_id() != -1  # by checkpointing, in backward
        self.wanted = True
        self.note: Any = None  # the watcher's own
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}

    @property
    def inputs(self) -> dict[Any, Any]:
        return named_inputs(self.module, self.args, self.kwargs)


class Watcher:
    """Base of hooks, recorders and edits: owns taps, and can be paused, reset and removed."""

    _kind = "internal"  # as list_hooks() shows it
    _edits = False  # runs before observers, and again when a checkpoint recomputes
    _only_stores = False  # of no use once nobody can read it, so the model does not keep it alive
    _grad_of_output = False
    _grad_of_input = False

    def __init__(self) -> None:
        self.paused = False
        self.removed = False
        self._layers: dict[str, nn.Module] = {}
        self._taps: list[Tap] = []

    @property
    def layers(self) -> list[str]:
        return list(self._layers)

    def _attach(self, layers: Mapping[str, nn.Module]) -> None:
        try:
            for name, module in layers.items():
                self._taps.append(Tap(self, name, Tables.of(module)))
                self._layers[name] = module
        except BaseException:
            self.remove()
            raise

    def _start(self, call: Call) -> None:
        """The layer is about to run. An edit may assign `call.args` and `call.kwargs`."""

    def _finish(self, call: Call, output: Any) -> Any:
        """The layer has run. Anything but None replaces its output."""

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Any) -> None:
        """The gradients of a call, shaped like its inputs and its output."""

    def remove(self) -> None:
        """Take the hooks off the model. What was captured stays readable."""
        self.removed = True
        while self._taps:
            self._taps.pop().remove()

    def _detach(self, layer: str) -> None:
        for tap in [tap for tap in self._taps if tap.layer == layer]:
            tap.remove()
            self._taps.remove(tap)
        del self._layers[layer]

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False

    def reset(self) -> None:
        """Free what was captured."""

    def __enter__(self: W) -> W:
        check_attached(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __del__(self) -> None:
        for tap in vars(self).get("_taps", ()):
            tap.remove()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {listing(self._layers)}, {state_of(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        # Only a watcher that the copied object holds gets here; it taps the copy's own tables.
        blank = object.__new__(type(self))
        vars(blank).update(vars(self), _taps=[])
        blank.reset()
        taps = [(tap.layer, Tables.of(self._layers[tap.layer])) for tap in self._taps]
        return {**vars(blank), "_taps": [(layer, tuple(tables)) for layer, tables in taps]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _taps=[])
        self._taps += [Tap(self, layer, Tables(*tables)) for layer, tables in state["_taps"]]


def check_attached(hook: Any) -> None:
    if getattr(hook, "removed", False):
        raise CaptureError(
            "This hook has been removed, so it would do nothing and keep its old values. Make a "
            "new one. To switch one hook on and off, use pause_hooks() and resume_hooks()."
        )


def state_of(hook: Any) -> str:
    return "removed" if hook.removed else "paused" if hook.paused else "active"


@torch._disable_dynamo
def _uncompiled(method: Callable[..., Any], *args: Any) -> Any:
    return method(*args)


def _inside_reentrant_checkpoint() -> bool:
    """An autograd Function's forward runs with both kinds of differentiation off."""
    off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return off and not torch.is_inference_mode_enabled()


class Tap:
    """Connects one watcher to one layer."""

    def __init__(self, watcher: Watcher, layer: str, tables: Tables) -> None:
        self.layer = layer
        self.watcher = weakref.ref(watcher)
        self.edits = watcher._edits
        self._kept_alive = None if watcher._only_stores else watcher
        self._checkpointed: deque[Call] = deque(maxlen=_MAX_CHECKPOINTED_CALLS)
        self._inlined = Pass(None)  # compiled code leaves no frames to find the pass in
        self._entries = [
            Entry.add(tables.before, tables.before_with_kwargs, self._before),
            Entry.add(tables.after, tables.after_with_kwargs, self._after),
        ]
        if self.edits:
            for table in (tables.before, tables.after):
                for key in reversed([key for key, tap in _taps_in(table) if tap.edits]):
                    table.move_to_end(key, last=False)

    def remove(self) -> None:
        while self._entries:
            self._entries.pop().remove()
        self._kept_alive = None

    def _listener(self) -> Watcher | None:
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
        probing = self._start_probe(watcher, call)
        run.open_calls.setdefault(self, []).append((call, probing))
        if call.args is args and call.kwargs is kwargs:
            return None
        return call.args, call.kwargs

    def _close(self, output: Any) -> Any:
        open_calls = (current_pass() or self._inlined).open_calls.get(self)
        if not open_calls:
            return None
        call, probing = open_calls.pop()
        watcher = self._listener()
        try:
            if watcher is not None and call.wanted and (self.edits or not call.replayed):
                replacement = self._tell(watcher._finish, call, output)
                output = output if replacement is None else replacement
            return output if probing is None else probing.finish(output)
        finally:
            call.args, call.kwargs = (), {}

    def _start_probe(self, watcher: Watcher, call: Call) -> "_Probing | None":
        if not (watcher._grad_of_output or watcher._grad_of_input):
            return None
        if _inside_reentrant_checkpoint():
            self._checkpointed.append(call)
        if not (call.wanted and torch.is_grad_enabled()):
            return None
        return _Probing(call, Probe(partial(self._deliver, call)), watcher._grad_of_input)

    def _deliver(self, call: Call, inputs: Any, output: Any) -> None:
        if call.replayed and self._checkpointed:
            call = self._checkpointed.pop()  # gradients arrive in the reverse order of the calls
        watcher = self._listener()
        if watcher is not None and call.wanted:
            self._tell(watcher._gradients, call, inputs or {}, output)


class _Probing:
    """Puts a probe on one call's inputs and output."""

    def __init__(self, call: Call, probe: Probe, of_input: bool) -> None:
        self._probe = probe
        self._given = (*call.args, *call.kwargs.values())
        if of_input:
            call.args, call.kwargs = map_tensors(Probe.separate, (call.args, call.kwargs))
            probe.inputs = probe.watch(call.inputs)
        self._passed = (*call.args, *call.kwargs.values())
        self._versions = {id(t): _version(t) for t in tensors(self._passed)}
        self._originals = dict(
            zip(map(id, tensors(self._passed)), tensors(self._given), strict=True)
        )
        self._views = tensors(self._passed)  # keeps the ids above in use

    def finish(self, output: Any) -> Any:
        self._write_back()
        output = map_tensors(self._own_tensor, output)
        self._probe.output = self._probe.watch(output)
        return output

    def _own_tensor(self, tensor: Tensor) -> Tensor:
        passed_through = self._versions.get(id(tensor), -1) == _version(tensor)
        return Probe.separate(tensor) if passed_through or tensor.is_leaf else tensor

    def _write_back(self) -> None:
        """A layer that changed a list or dict it was given has changed only our copy of it."""
        for given, passed in zip(self._given, self._passed, strict=True):
            if given is not passed and type(given) in (list, dict):
                restored = map_tensors(lambda t: self._originals.get(id(t), t), passed)
                members = children(restored) or {}
                given.clear()
                given.update(members) if isinstance(given, dict) else given.extend(members.values())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _taps_in(table: Mapping[int, Any]) -> Iterator[tuple[int, Tap]]:
    for key, hook in list(table.items()):
        if isinstance(tap := getattr(hook, "__self__", None), Tap):
            yield key, tap


def watchers_on(module: nn.Module) -> list[Watcher]:
    """Those that tap the module, then those that sit in one of its hook tables themselves."""
    tapping = [tap.watcher() for _, tap in _taps_in(module._forward_hooks)]
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks")]
    listed = [hook for table in tables if isinstance(table, dict) for hook in table.values()]
    return [found for found in (*tapping, *listed) if isinstance(found, Watcher)]
