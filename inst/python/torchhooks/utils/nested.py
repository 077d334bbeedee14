"""The one walker for nested values: tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from .errors import CaptureError, listing, position
from .types import Element, Nested

MAX_DEPTH = 32
_ATOMS = {type(None), bool, int, float, str}

Path = tuple[Any, ...]


def children(value: Nested) -> dict[Any, Any] | None:
    """Return a container's members by key, or None for a leaf."""
    if type(value) is tuple or type(value) is list:  # the commonest case, so tested first
        return dict(enumerate(value))
    if type(value) is dict:
        return value.copy()
    if type(value) in _ATOMS or isinstance(value, Tensor | Module):
        return None
    if isinstance(value, PackedSequence):
        return {"data": value.data}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list) or type(value).__module__ == "fastcore.foundation":
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def rebuild(container: Nested, members: dict[Any, Any]) -> Any:
    """Return a container of the same type with other members."""
    if isinstance(container, PackedSequence):
        return tuple.__new__(type(container), (members["data"], *container[1:]))
    if isinstance(container, tuple) and hasattr(container, "_make"):
        return container._make(members.values())
    if isinstance(container, Mapping) and not hasattr(container, "__setitem__"):
        return members
    if isinstance(container, Mapping | list):
        rebuilt: Any = copy.copy(container)
        for key, member in members.items():
            rebuilt[key] = member
        return rebuilt
    if isinstance(container, tuple | MutableSequence) or not dataclasses.is_dataclass(container):
        return type(container)(list(members.values()))  # type: ignore[call-arg]
    rebuilt = copy.copy(container)
    for key, member in members.items():
        object.__setattr__(rebuilt, key, member)  # also works when frozen
    return rebuilt


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise CaptureError(f"A value is nested more than {MAX_DEPTH} levels deep, or holds itself.")


def map_leaves(fn: Callable[[Any], Any], value: Nested, depth: int = 0) -> Any:
    """Apply `fn` to each leaf. A container in which nothing changes is returned itself."""
    members = children(value)
    if members is None:
        return fn(value)
    check_depth(depth)
    mapped = {key: map_leaves(fn, member, depth + 1) for key, member in members.items()}
    if all(mapped[key] is member for key, member in members.items()):
        return value
    return rebuild(value, mapped)


def map_tensors(fn: Callable[[Tensor], Any], value: Nested) -> Any:
    """Apply `fn` once to each tensor, so one that appears twice stays one tensor."""
    if isinstance(value, Tensor):
        return fn(value)
    done: dict[int, Any] = {}

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = fn(leaf)
        return done[id(leaf)]

    return map_leaves(visit, value)


def tensor_paths(value: Nested, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yield each tensor in a nested value, with the keys that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
        return
    check_depth(len(path))
    for key, member in (children(value) or {}).items():
        if isinstance(member, Tensor):  # the commonest members need no further call
            yield (*path, key), member
        elif type(member) not in _ATOMS:
            yield from tensor_paths(member, (*path, key))


def tensors(value: Nested) -> list[Tensor]:
    return [tensor for _, tensor in tensor_paths(value)]


def first_tensor(value: Nested) -> Tensor | None:
    return next((tensor for _, tensor in tensor_paths(value)), None)


def get_at(value: Nested, path: Path) -> Any:
    for key in path:
        value = (children(value) or {})[key]
    return value


def set_at(value: Nested, path: Path, replacement: object) -> Any:
    """Return a copy of `value` with the member at `path` replaced."""
    if not path:
        return replacement
    members = children(value) or {}
    members[path[0]] = set_at(members[path[0]], path[1:], replacement)
    return rebuild(value, members)


def element_path(value: Nested, element: Element, layer: str) -> Path:
    """Return the path of the first tensor in `value`, in or under `element` if that is given.

    `element` is a name, a position, or a sequence of those. A bare tensor has no elements to choose
    from, so it is taken as it is.
    """
    steps = () if element is None or isinstance(value, Tensor) else element
    path: Path = ()
    for step in steps if isinstance(steps, tuple | list) else (steps,):
        members = children(value) or {}
        keys = list(members)
        if step not in members and isinstance(step, int) and -len(keys) <= step < len(keys):
            step = keys[step]
        if step not in members:
            shown = [position(key) if isinstance(key, int) else key for key in (step, *keys)]
            raise CaptureError(
                f"Layer '{layer}' has no element {shown[0]!r}; it has {listing(shown[1:])}.", layer
            )
        path, value = (*path, step), members[step]
    for tensor_path, _ in tensor_paths(value, path):
        return tensor_path
    raise CaptureError(
        f"Layer '{layer}' gave {type(value).__name__}, which holds no tensor.", layer
    )
