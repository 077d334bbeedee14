"""Functions that read what hooks and recorders hold."""

from typing import Any

from ..inspection.patch_grid import grid_label
from ..utils.errors import ArgumentError
from ..values.results import Activations, labelled, plain_activations
from . import silence
from .hook import Hook, Hooks, Result
from .watcher import Watcher


def _members(hooks: Hook | Hooks) -> list[Hook]:
    return [hooks] if isinstance(hooks, Hook) else hooks.hooks


def latest_calls(hooks: Hook | Hooks) -> dict[str, Result]:
    """Return every call of the latest pass by name, in call order."""
    results = [item for hook in _members(hooks) for item in hook._named_results().items()]
    return dict(sorted(results, key=lambda item: item[1].order))


def captured(hooks: Hook | Hooks) -> Activations:
    """Return the values of the latest pass as a labelled result, and report silent layers."""
    results = latest_calls(hooks)
    silent = {h.name: h._why_silent() for h in _members(hooks) if h._skipped or not h._results}
    silence.report_silent(silent, fatal=not results)
    values = plain_activations({name: result.value for name, result in results.items()})
    values.axis_names = lambda: {name: result.axes() for name, result in results.items()}
    layouts = {result.origin.layout for result in results.values()}
    spans = {(layout.labels, tuple(layout.batch)) for layout in layouts if layout is not None}
    if len(spans) != 1:  # hooks on several models, or paused at different times
        return values
    labelled(values, list(spans))
    if values.token_columns is not None:
        values.label_tokens()
        by_row = {name: result.by_row() for name, result in results.items()}
        values.own_tokens = [
            name for name, value in by_row.items() if value and value.has_own_tokens
        ]
    return values


def patch_grids(hooks: Hooks) -> dict[str, list[int]]:
    """Return each layer's grid of picture patches.

    This is not part of `captured`, as it may take a dry run.
    """
    by_row = {name: result.by_row() for name, result in latest_calls(hooks).items()}
    grids = {name: grid_label(value) for name, value in by_row.items() if value}
    return {name: grid for name, grid in grids.items() if grid}


def activations(x: Hooks | Watcher) -> Any:
    """Return what hooks or a recorder hold, by layer name in call order.

    A layer called several times in a pass appears as `name#1`, `name#2` and so on. Layers that gave
    nothing are left out, with a warning that says why. If none gave anything, it is an error.

    Args:
        x: A `Hook`, `Hooks` or a `Recorder`.

    Returns:
        `Activations`, or for a `Hook` whose layer ran once, its value by itself.

    >>> with hook_outputs(model) as hooks:
    ...     _ = model(x)
    >>> list(activations(hooks))
    ['0', '1', '2']
    """
    if isinstance(x, Hook | Hooks):
        values = captured(x)
        return values[x.name] if isinstance(x, Hook) and x.name in values else values
    if isinstance(x, Watcher) and hasattr(type(x), "data"):
        return x.data  # type: ignore[attr-defined]
    raise ArgumentError(f"Expected hooks or a Recorder, not {type(x).__name__}.")


def result_of(x: object) -> Any:
    """Return what hooks or a recorder hold, and anything else as it is."""
    if isinstance(x, Hook | Hooks):
        return captured(x)
    return activations(x) if isinstance(x, Watcher) else x
