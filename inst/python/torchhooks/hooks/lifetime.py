"""Functions that find, pause and remove hooks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.hooks import RemovableHandle

from ..modules.layers import layer_names
from ..modules.models import accepts_model_keyword, given_module, held_objects, is_model, unwrap
from ..utils.errors import ArgumentError
from ..utils.private import forward_hooks
from ..utils.types import Model
from ..values.address import Address
from ..values.results import Table
from .edits import Edit
from .hook import Hook
from .tap import taps_in
from .watcher import Watcher, check_attached, watchers_on


class HookInfo(NamedTuple):
    """One hook on one layer, as `list_hooks` gives it.

    Attributes:
        layer: The layer's address.
        kind: What the hook does: "output", "function", "recorder", "statistics", "edit", "ablate",
            "patch", "steer", "dictionary" or "event".
        direction: "backward" if it watches gradients, and otherwise "forward".
        paused: Whether it is paused.
    """

    layer: str
    kind: str
    direction: str
    paused: bool


def attached(model: Model) -> list[tuple[str, Watcher]]:
    """Return this package's watchers on a model, with the address that each is on."""
    root = given_module(model)
    watched = [
        (module, watcher, address or Address(""))
        for module in root.modules()
        for watcher, address in watchers_on(module)
        if watcher._kind != "internal"
    ]
    names = layer_names(root) if watched else {}
    return [
        (str(address._replace(path=names[id(unwrap(module))])), watcher)
        for module, watcher, address in watched
    ]


def observers(model: Model) -> list[tuple[str, Watcher]]:
    """Return the attached watchers, less those that the model holds in order to work."""
    watchers = attached(model)
    held = held_objects(given_module(model)) if watchers else set()
    return [(layer, watcher) for layer, watcher in watchers if id(watcher) not in held]


def active_watchers(model: Model) -> list[Watcher]:
    """Return the user's hooks and edits that a run of the model would meet, each once."""
    return list(dict.fromkeys(watcher for _, watcher in observers(model) if not watcher.paused))


def active_edits(model: Model) -> list[Edit]:
    """Return the edits that a run would meet, which are quicker to find than all watchers."""
    tables = map(forward_hooks, given_module(model).modules())
    editors = (tap.watcher() for table in tables if table for _, tap in taps_in(table) if tap.edits)
    return [edit for edit in dict.fromkeys(editors) if isinstance(edit, Edit) and not edit.paused]


def holds_last_batch_only(model: Model) -> list[str]:
    """Return the layers whose hooks keep just the latest pass, for the user to read."""
    return [
        layer
        for layer, hook in observers(model)
        if isinstance(hook, Hook) and hook._only_stores and not hook.paused
    ]


@contextmanager
def unobserved(model: Model, edits_too: bool = False) -> Iterator[None]:
    """Pause the hooks that only watch, for runs whose values would mean nothing to them."""
    active = [watcher for watcher in active_watchers(model) if edits_too or not watcher._edits]
    pause_hooks(active)
    try:
        yield
    finally:
        resume_hooks(active)


def list_hooks(model: Model) -> Table[HookInfo]:
    """Return this package's hooks on a model, with an entry for each hook and layer.

    Args:
        model: A module or a fastai Learner.

    >>> with hook_outputs(model):
    ...     [hook.layer for hook in list_hooks(model)]
    ['0', '1', '2']
    """
    hooks = [
        HookInfo(
            layer,
            watcher._kind,
            "backward" if watcher._grad_of_output or watcher._grad_of_input else "forward",
            watcher.paused,
        )
        for layer, watcher in attached(model)
    ]
    return Table(hooks, HookInfo)


def _members(x: object, method: str) -> list[Any]:
    """Return the single hooks that `x` stands for, each of which has `method`."""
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


def _apply(x: object, method: str) -> None:
    for member in _members(x, method):
        getattr(member, method)()


@accepts_model_keyword
def remove_hooks(x: object) -> None:
    """Take hooks off their model for good. What they captured stays readable.

    Hooks that a model holds in order to work, as a U-Net does, stay when the model is given.

    Args:
        x: A hook, recorder or edit, a list or mapping of those, or a model, which stands for all of
            this package's hooks on it. It may also be passed as `model`.

    >>> hooks = hook_outputs(model)
    >>> _ = remove_hooks(model)
    >>> hooks.removed
    True
    """
    _apply(x, "remove")


def remove_quietly(x: object) -> None:
    """Remove hooks after an error, when a warning of an edit that never fired would distract."""
    for member in _members(x, "remove"):
        if isinstance(member, Edit):
            member.remove(quietly=True)
        else:
            member.remove()


@accepts_model_keyword
def pause_hooks(x: object) -> None:
    """Switch hooks off until `resume_hooks`, so that passes go by unseen and unedited.

    Args:
        x: A hook, recorder or edit, a list or mapping of those, or a model, which stands for all of
            this package's hooks on it. It may also be passed as `model`.

    >>> hooks = hook_outputs(model)
    >>> _ = pause_hooks(hooks)
    >>> hooks
    <Hooks on 3 layers, paused>
    """
    _apply(x, "pause")


def check_usable(x: object) -> None:
    """Refuse hooks that have been removed, and anything that is no hook."""
    for member in _members(x, "remove"):
        check_attached(member)


@accepts_model_keyword
def resume_hooks(x: object) -> None:
    """Switch hooks on again after `pause_hooks`.

    Args:
        x: A hook, recorder or edit, a list or mapping of those, or a model, which stands for all of
            this package's hooks on it. It may also be passed as `model`.

    >>> hooks = hook_outputs(model)
    >>> _ = pause_hooks(hooks), resume_hooks(hooks)
    >>> hooks
    <Hooks on 3 layers, active>
    """
    _apply(x, "resume")


@accepts_model_keyword
def reset_hooks(x: object) -> None:
    """Free what the hooks have captured. They stay on.

    Args:
        x: A hook, recorder or edit, a list or mapping of those, or a model, which stands for all of
            this package's hooks on it. It may also be passed as `model`.

    >>> hook = hook_output(model)
    >>> _ = model(x), reset_hooks(hook)
    >>> hook.stored is None
    True
    """
    _apply(x, "reset")
