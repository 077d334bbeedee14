"""Finding a model's layers by dotted path or glob."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from .errors import ArgumentError, LayerError, ModelError, listing
from .models import as_module, check_hookable, entry_point, is_model, unwrap

ROOT = "(model)"
MAX_MODULE_DEPTH = 200

Layers = str | Iterable[str] | None

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def child_layers(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    prefix = "" if name == ROOT else f"{name}."
    for key, child in unwrap(module)._modules.items():
        if child is not None:
            yield prefix + key, entry_point(child)


def is_leaf(module: nn.Module) -> bool:
    """Parametrizations compute a weight; they do not make their layer a parent."""
    members = unwrap(module)._modules.items()
    return all(child is None or key == "parametrizations" for key, child in members)


def is_parametrization(name: str) -> bool:
    return "parametrizations" in name.split(".")


def is_container(module: nn.Module) -> bool:
    return isinstance(module, _CONTAINERS) and type(module).forward is nn.Module.forward


def walk(module: nn.Module, name: str = ROOT) -> Iterator[tuple[str, nn.Module]]:
    """Every path, parents first. A shared module appears under each of its paths."""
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
    """Each module once, under its first name."""
    first: dict[int, tuple[str, nn.Module]] = {}
    for name, module in layers:
        first.setdefault(id(module), (name, module))
    return dict(first.values())


def layer_names(model: nn.Module) -> dict[int, str]:
    """Each layer's first path, by the id of the module inside any wrapper."""
    return {id(unwrap(module)): name for name, module in reversed(list(walk(model)))}


def named_tensors(model: nn.Module, kind: str = "_parameters") -> dict[str, Any]:
    """Parameters or buffers by dotted path, each once, without wrapper prefixes."""
    first: dict[int, tuple[str, Any]] = {}
    for name, module in walk(model):
        for key, tensor in getattr(unwrap(module), kind).items():
            if tensor is not None:
                first.setdefault(id(tensor), (key if name == ROOT else f"{name}.{key}", tensor))
    return dict(first.values())


def match(names: Iterable[str], patterns: str | Iterable[str], what: str = "layer") -> list[str]:
    """The names that any pattern matches, in their own order."""
    known = dict.fromkeys(names)
    listed = list(patterns) if isinstance(patterns, Iterable) else []
    listed = [patterns] if isinstance(patterns, str) else listed
    if not listed or not all(isinstance(pattern, str) for pattern in listed):
        raise ArgumentError(f"Select {what}s with one or more paths or globs, given as strings.")
    found: set[str] = set()
    for pattern in listed:
        hits = [pattern] if pattern in known else _glob(known, pattern)
        if not hits:
            near = difflib.get_close_matches(pattern, known, n=3, cutoff=0.5)
            near = near or [name for name in known if name.endswith(f".{pattern}")]
            hint = f"Did you mean {listing(near)}?" if near else f"There are {listing(known)}."
            raise LayerError(f"No {what} matches '{pattern}'. {hint}", pattern)
        found.update(hits)
    return [name for name in known if name in found]


def _glob(names: Iterable[str], pattern: str) -> list[str]:
    wild = {"**.": r"(?:.*\.)?", "**": ".*", "*": "[^.]*"}
    parts = re.split(r"((?<![^.])\*\*\.|\*\*|\*)", re.sub(r"\*{3,}", "**", pattern))
    regex = re.compile("".join(wild.get(part) or re.escape(part) for part in parts))
    return [name for name in names if name != ROOT and regex.fullmatch(name)]


def _callable_layers(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module]]:
    for name, module in layers:
        if is_container(module):
            yield from _callable_layers(child_layers(name, module))
        elif not is_parametrization(name):
            yield name, module


def _listed_modules(modules: Any) -> list[tuple[str, nn.Module]]:
    if isinstance(modules, str) or not isinstance(modules, Iterable):
        raise ModelError(f"Expected a model or a list of modules, not {type(modules).__name__}.")
    pairs = modules.items() if isinstance(modules, Mapping) else enumerate(modules)
    return [(str(name), as_module(module)) for name, module in pairs]


def select_layers(model: Any, layers: Layers = None) -> dict[str, nn.Module]:
    """The layers to hook, in a model or in a list or mapping of modules."""
    tops = [(ROOT, as_module(model))] if is_model(model) else _listed_modules(model)
    for top in tops:
        check_hookable(*top)
    if layers is not None:
        paths = {path: layer for name, top in tops for path, layer in walk(top, name)}
        chosen = distinct(_callable_layers((name, paths[name]) for name in match(paths, layers)))
    elif is_model(model):
        chosen = distinct(_callable_layers(child_layers(*tops[0]))) or dict(tops)
    else:
        chosen = dict(_callable_layers(tops))
    if layers is not None and not chosen:
        raise LayerError("The selected layers only hold parameters and are never called.")
    for layer in chosen.items():
        check_hookable(*layer)
    return chosen


def by_call(values: Mapping[tuple[str, int], Any]) -> dict[str, Any]:
    """From keys of (layer, call number) to `layer`, or `layer#k` for one called more than once."""
    reused = {layer for layer, number in values if number}
    return {f"{n}#{k + 1}" if n in reused else n: value for (n, k), value in values.items()}


def per_layer(option: Any, layers: Iterable[str]) -> dict[str, Any]:
    """An option for each layer: one for all, or a mapping by path or glob."""
    if not isinstance(option, Mapping):
        return dict.fromkeys(layers, option)
    chosen: dict[str, Any] = dict.fromkeys(layers)
    exact = {name: value for name, value in option.items() if name in chosen}
    for pattern in option:
        if pattern not in exact:
            chosen.update(dict.fromkeys(match(chosen, pattern), option[pattern]))
    return chosen | exact


def find_layers(
    model: Any,
    pattern: Layers = None,
    type: Any = None,
    leaves: bool = False,
    trainable: bool | None = None,
) -> list[str]:
    """Paths of the layers that pass every filter, in the order they are defined.

    `type` takes classes or class names, and subclasses count. `trainable` keeps the layers with
    some parameter that trains (True), or with parameters of which none does (False).
    """
    root = as_module(model)
    paths = dict(walk(root))
    names = match(paths, pattern) if pattern is not None else [n for n in paths if n != ROOT]
    types = set(type) if isinstance(type, list | tuple | set) else {type}

    def passes(module: nn.Module) -> bool:
        classes = unwrap(module).__class__.__mro__
        if type is not None and not any(c in types or c.__name__ in types for c in classes):
            return False
        if leaves and (not is_leaf(module) or is_container(module)):
            return False
        if trainable is None:
            return True
        flags = [parameter.requires_grad for parameter in module.parameters()]
        return bool(flags) and any(flags) == trainable

    found = distinct((name, paths[name]) for name in names or [ROOT])
    return [n for n, m in found.items() if not is_parametrization(n) and passes(m)]


class ByLayer(list[Any]):
    """A list that can also be indexed by layer name."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values.values())
        self.names = list(values)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            key = self._places[key if key in self._places else match(self.names, key)[0]]
        return super().__getitem__(key)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, self, strict=True))
