"""Reading what hooks and recorders hold."""

from typing import Any

from ..core.errors import ArgumentError
from . import silence
from .hook import Hook, Hooks
from .watcher import Watcher


def _members(hooks: Hook | Hooks) -> list[Hook]:
    return [hooks] if isinstance(hooks, Hook) else hooks.hooks


def latest_calls(hooks: Hook | Hooks) -> dict[str, Any]:
    """Every call of the latest pass by name, in call order."""
    results = [item for hook in _members(hooks) for item in hook._named_results().items()]
    return {name: result.value for name, result in sorted(results, key=lambda i: i[1].order)}


def _captured(hooks: Hook | Hooks) -> Any:
    values = latest_calls(hooks)
    silent = {h.name: h._why_silent() for h in _members(hooks) if h._skipped or not h._results}
    silence.report_silent(silent, fatal=not values)
    return values[hooks.name] if isinstance(hooks, Hook) and hooks.name in values else values


def activations(x: Any) -> Any:
    """What hooks or a recorder hold, by layer name in call order; a `Hook`'s value by itself.

    A layer called several times in a pass appears as `name#1`, `name#2` and so on. Layers that
    gave nothing are left out, with a warning that says why.
    """
    if isinstance(x, Hook | Hooks):
        return _captured(x)
    if isinstance(x, Watcher) and hasattr(type(x), "data"):
        return x.data  # type: ignore[attr-defined]
    raise ArgumentError(f"Expected hooks or a Recorder, not {type(x).__name__}.")
