"""Finding a model's layers by dotted path or glob."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from ..utils.errors import ArgumentError, LayerError, ModelError, listing
from ..utils.private import own_buffers, own_modules, own_parameters
from .models import MAX_MODULE_DEPTH, entry_point, unwrap

ROOT = "(model)"

Layers = str | Iterable[str] | None

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def child_layers(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    prefix = "" if name == ROOT else f"{name}."
    for key, child in own_modules(unwrap(module)).items():
        if child is not None:
            yield prefix + key, entry_point(child)


def is_leaf(module: nn.Module) -> bool:
    """Return whether a module has no child layers.

    Parametrizations compute a weight; they do not make their layer a parent.
    """
    members = own_modules(unwrap(module)).items()
    return all(child is None or key == "parametrizations" for key, child in members)


def is_parametrization(name: str) -> bool:
    return "parametrizations" in name.split(".")


def is_container(module: nn.Module) -> bool:
    """Return whether a module only holds others, as a ModuleList does, and cannot be called."""
    return isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward


def walk(module: nn.Module, name: str = ROOT) -> Iterator[tuple[str, nn.Module]]:
    """Yield every path and its module, parents first. A shared module comes once for each path."""
    pending: list[tuple[str, nn.Module, tuple[int, ...]]] = [(name, module, ())]
    while pending:
        name, module, ancestors = pending.pop()
        if id(module) in ancestors:
            continue
        if len(ancestors) > MAX_MODULE_DEPTH:
            raise ModelError(f"Modules are nested more than {MAX_MODULE_DEPTH} levels deep.")
        yield name, module
        below = (*ancestors, id(module))
        pending += [(*child, below) for child in child_layers(name, module)][::-1]


def distinct(layers: Iterable[tuple[str, nn.Module]]) -> dict[str, nn.Module]:
    """Return each module once, under its first name."""
    first: dict[int, tuple[str, nn.Module]] = {}
    for name, module in layers:
        first.setdefault(id(module), (name, module))
    return dict(first.values())


def layer_names(model: nn.Module) -> dict[int, str]:
    """Return each layer's first path, by the id of the module inside any wrapper."""
    return {id(unwrap(module)): name for name, module in reversed(list(walk(model)))}


def named_tensors(model: nn.Module, buffers: bool = False) -> dict[str, Any]:
    """Return the parameters or the buffers by dotted path, each once, without wrapper prefixes."""
    first: dict[int, tuple[str, Any]] = {}
    tensors_of = own_buffers if buffers else own_parameters
    for name, module in walk(model):
        for key, tensor in tensors_of(unwrap(module)).items():
            if tensor is not None:
                first.setdefault(id(tensor), (key if name == ROOT else f"{name}.{key}", tensor))
    return dict(first.values())


def as_patterns(patterns: str | Iterable[str], what: str = "layer") -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) else []
    listed = [patterns] if isinstance(patterns, str) else listed
    if not listed or not all(isinstance(pattern, str) for pattern in listed):
        raise ArgumentError(f"Select {what}s with one or more paths or globs, given as strings.")
    return listed


def matching(names: Collection[str], pattern: str) -> list[str]:
    """Return the names that a path or glob matches. `*` stops at dots, and `**` crosses them."""
    if pattern in names:
        return [pattern]
    if "*" not in pattern:
        return []
    wildcards = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}
    parts = re.split(r"((?<![^.])\*\*\.|\*\*|\*)", re.sub(r"\*{3,}", "**", pattern))
    regex = re.compile("".join(wildcards.get(part) or re.escape(part) for part in parts))
    return [name for name in names if name != ROOT and regex.fullmatch(name)]


def no_match(names: Collection[str], pattern: str, what: str = "layer") -> LayerError:
    """Return the error for a pattern that matches nothing, with names that may have been meant."""
    near = difflib.get_close_matches(pattern, names, n=3, cutoff=0.5)
    near = near or [name for name in names if name.endswith(f".{pattern}")]
    hint = f"Did you mean {listing(near)}?" if near else f"There are {listing(names)}."
    return LayerError(f"No {what} matches '{pattern}'. {hint}", pattern)


class ByLayer(list[Any]):
    """A list with one item for each layer, which can also be indexed by layer name.

    A glob as an index gives the item of the first layer that it matches.

    Args:
        values: The items, by the names of their layers.

    Attributes:
        names: The layers' names, in the order of the items.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values.values())
        self.names = list(values)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if not (matches := matching(self._places, key)):
                raise no_match(self._places, key)
            key = self._places[matches[0]]
        return super().__getitem__(key)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def as_dict(self) -> dict[str, Any]:
        """Return the items in a dictionary, by layer name."""
        return dict(zip(self.names, self, strict=True))
