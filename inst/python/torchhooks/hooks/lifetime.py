"""Finding, pausing and removing hooks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from ..core.errors import ArgumentError
from ..core.layers import layer_names
from ..core.models import given_module, is_model, unwrap
from .hook import Hook, Hooks
from .watcher import Watcher, check_attached, watchers_on


class HookInfo(NamedTuple):
    layer: str
    kind: str
    direction: str
    paused: bool


def attached(model: Any) -> Iterator[tuple[str, Watcher]]:
    """This package's watchers on a model, with the layer that each is on."""
    root = given_module(model)
    names = layer_names(root)
    for module in root.modules():
        for watcher in watchers_on(module):
            if watcher._kind != "internal":
                yield names[id(unwrap(module))], watcher


def _observers(model: Any) -> list[tuple[str, Watcher]]:
    """The attached watchers, less those that the model holds as attributes in order to work."""
    found = list(attached(model))
    held: set[int] = set()
    for module in given_module(model).modules() if found else ():
        for value in vars(module).values():
            members = list(value.values()) if isinstance(value, dict) else value
            held.update(
                map(id, members if isinstance(members, list | tuple | Hooks) else [members])
            )
    return [(layer, watcher) for layer, watcher in found if id(watcher) not in held]


def holds_last_batch_only(model: Any) -> list[str]:
    """Layers whose hooks keep just the latest pass, for someone outside the model to read."""
    return [
        layer
        for layer, hook in _observers(model)
        if isinstance(hook, Hook) and hook._only_stores and not hook.paused
    ]


@contextmanager
def unobserved(model: Any) -> Iterator[None]:
    """Pause the hooks that only watch, for runs whose values would mean nothing to them."""
    active = [hook for _, hook in _observers(model) if not (hook.paused or hook._edits)]
    pause_hooks(active)
    try:
        yield
    finally:
        resume_hooks(active)


def list_hooks(model: Any) -> list[HookInfo]:
    """This package's hooks on a model, one for each hooked layer."""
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
        return [watcher for _, watcher in _observers(x)]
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


def remove_hooks(x: Any) -> None:
    """Remove a hook, a list of hooks, or all of this package's hooks on a model.

    Hooks that a model holds in order to work, as a U-Net does, stay when the model is given.
    """
    _apply(x, "remove")


def pause_hooks(x: Any) -> None:
    """Let passes go by unseen until `resume_hooks`."""
    _apply(x, "pause")


def check_usable(x: Any) -> None:
    """Refuse hooks that have been removed, and anything that is no hook."""
    for member in _members(x, "remove"):
        check_attached(member)


def resume_hooks(x: Any) -> None:
    _apply(x, "resume")


def reset_hooks(x: Any) -> None:
    """Free what the hooks have captured. They stay on."""
    _apply(x, "reset")
