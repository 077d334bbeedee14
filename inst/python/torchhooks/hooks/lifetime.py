"""Finding, pausing and removing hooks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from ..modules.layers import layer_names
from ..modules.models import accepts_model_keyword, given_module, held_objects, is_model, unwrap
from ..utils.errors import ArgumentError
from ..utils.private import forward_hooks
from ..values.address import Address
from .edits import Edit
from .hook import Hook
from .tap import taps_in
from .watcher import Watcher, check_attached, watchers_on


class HookInfo(NamedTuple):
    layer: str
    kind: str
    direction: str
    paused: bool


def attached(model: Any) -> list[tuple[str, Watcher]]:
    """This package's watchers on a model, with the address that each is on."""
    root = given_module(model)
    found = [
        (module, watcher, address or Address(""))
        for module in root.modules()
        for watcher, address in watchers_on(module)
        if watcher._kind != "internal"
    ]
    names = layer_names(root) if found else {}
    return [(str(at._replace(path=names[id(unwrap(m))])), watcher) for m, watcher, at in found]


def observers(model: Any) -> list[tuple[str, Watcher]]:
    """The attached watchers, less those that the model holds as attributes in order to work."""
    found = attached(model)
    held = held_objects(given_module(model)) if found else set()
    return [(layer, watcher) for layer, watcher in found if id(watcher) not in held]


def active_watchers(model: Any) -> list[Watcher]:
    """The user's hooks and edits that a run of the model would meet, each once."""
    return list(dict.fromkeys(watcher for _, watcher in observers(model) if not watcher.paused))


def active_edits(model: Any) -> list[Edit]:
    """Quicker to find than all watchers."""
    tables = map(forward_hooks, given_module(model).modules())
    found = (tap.watcher() for table in tables if table for _, tap in taps_in(table) if tap.edits)
    return [edit for edit in dict.fromkeys(found) if isinstance(edit, Edit) and not edit.paused]


def holds_last_batch_only(model: Any) -> list[str]:
    """Layers whose hooks keep just the latest pass, for someone outside the model to read."""
    return [
        layer
        for layer, hook in observers(model)
        if isinstance(hook, Hook) and hook._only_stores and not hook.paused
    ]


@contextmanager
def unobserved(model: Any, edits_too: bool = False) -> Iterator[None]:
    """Pause the hooks that only watch, for runs whose values would mean nothing to them."""
    active = [watcher for watcher in active_watchers(model) if edits_too or not watcher._edits]
    pause_hooks(active)
    try:
        yield
    finally:
        resume_hooks(active)


def list_hooks(model: Any) -> list[HookInfo]:
    """This package's hooks on a model, one for each hooked layer.

    >>> with hook_outputs(model):
    ...     [hook.layer for hook in list_hooks(model)]
    ['0', '1', '2']
    """
    return [
        HookInfo(
            layer,
            watcher._kind,
            "backward" if watcher._grad_of_output or watcher._grad_of_input else "forward",
            watcher.paused,
        )
        for layer, watcher in attached(model)
    ]


def _members(x: Any, method: str) -> list[Any]:
    if is_model(x):
        return [watcher for _, watcher in observers(x)]
    if isinstance(x, Watcher) or (isinstance(x, RemovableHandle) and method == "remove"):
        return [x]
    if isinstance(x, Iterable) and not isinstance(x, str) and not hasattr(x, "shape"):
        listed = x.values() if isinstance(x, Mapping) else x
        return [member for item in listed for member in _members(item, method)]
    if hasattr(x, method):
        return [x]
    raise ArgumentError(f"Cannot {method} {type(x).__name__}: give hooks or a model.")


def _apply(x: Any, method: str) -> None:
    for member in _members(x, method):
        getattr(member, method)()


@accepts_model_keyword
def remove_hooks(x: Any) -> None:
    """Remove a hook, a list of hooks, or all of this package's hooks on a model.

    >>> hooks = hook_outputs(model)
    >>> _ = remove_hooks(model)
    >>> hooks.removed
    True

    Hooks that a model holds in order to work, as a U-Net does, stay when the model is given.
    """
    _apply(x, "remove")


def remove_quietly(x: Any) -> None:
    """After an error, when a warning of an edit that never fired would only distract."""
    for member in _members(x, "remove"):
        member.remove(quietly=True) if isinstance(member, Edit) else member.remove()


@accepts_model_keyword
def pause_hooks(x: Any) -> None:
    """Let passes go by unseen until `resume_hooks`.

    >>> hooks = hook_outputs(model)
    >>> _ = pause_hooks(hooks)
    >>> hooks
    <Hooks on 3 layers, paused>
    """
    _apply(x, "pause")


def check_usable(x: Any) -> None:
    """Refuse hooks that have been removed, and anything that is no hook."""
    for member in _members(x, "remove"):
        check_attached(member)


@accepts_model_keyword
def resume_hooks(x: Any) -> None:
    """Undo `pause_hooks`.

    >>> hooks = hook_outputs(model)
    >>> _ = pause_hooks(hooks), resume_hooks(hooks)
    >>> hooks
    <Hooks on 3 layers, active>
    """
    _apply(x, "resume")


@accepts_model_keyword
def reset_hooks(x: Any) -> None:
    """Free what the hooks have captured. They stay on.

    >>> hook = hook_output(model)
    >>> _ = model(x), reset_hooks(hook)
    >>> hook.stored is None
    True
    """
    _apply(x, "reset")
