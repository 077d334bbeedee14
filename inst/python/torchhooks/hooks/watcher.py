"""`Watcher`: the base of everything that watches or edits a layer."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from ..core.errors import CaptureError, listing
from .call import Call
from .registry import Tables
from .tap import Tap, taps_in

W = TypeVar("W", bound="Watcher")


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

    def _detach(self, layers: set[str]) -> None:
        for tap in self._taps:
            if tap.layer in layers:
                tap.remove()
        self._taps = [tap for tap in self._taps if tap.layer not in layers]
        self._layers = {name: layer for name, layer in self._layers.items() if name not in layers}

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


def watchers_on(module: nn.Module) -> list[Watcher]:
    """Those that tap the module, then those that sit in one of its hook tables themselves."""
    tapping = [tap.watcher() for _, tap in taps_in(module._forward_hooks)]
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks")]
    listed = [hook for table in tables if isinstance(table, dict) for hook in table.values()]
    return [found for found in (*tapping, *listed) if isinstance(found, Watcher)]
