"""The addresses that a user's `layers` stands for, in a model or among the names of a result."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from ..modules.layers import (
    ROOT,
    Layers,
    as_patterns,
    child_layers,
    distinct,
    is_container,
    is_leaf,
    is_parametrization,
    matching,
    no_match,
    walk,
)
from ..modules.models import as_module, check_hookable, is_model, unwrap
from ..utils.errors import LayerError, ModelError
from ..utils.types import Model
from .address import Address, check_address, parse

Selection = dict[Address, nn.Module]
Modules = Iterable[nn.Module] | Mapping[Any, nn.Module]
_Kind = type | str  # a class, or its name


def _expand(paths: Collection[str], pattern: str, what: str) -> list[Address]:
    """Return an address for each of `paths` that the path in `pattern` matches."""
    address = parse(pattern, lambda path: matching(paths, path))
    matches = matching(paths, address.path)
    if not matches:
        swapped = parse(address.path)._replace(part=address.part)
        if address.part and swapped.call is not None and matching(paths, swapped.path):
            raise LayerError(
                f"The call comes last: write '{swapped}' for '{pattern}'.", swapped.path
            )
        raise no_match(paths, address.path, what)
    check_address(address)
    return [address._replace(path=path) for path in matches]


def addresses_in(
    paths: Collection[str], patterns: str | Iterable[str], what: str = "layer"
) -> list[Address]:
    """Return the addresses that the patterns match, in the order of `paths`, with inputs first."""
    places = {path: place for place, path in enumerate(paths)}
    addresses = {
        a for pattern in as_patterns(patterns, what) for a in _expand(places, pattern, what)
    }
    return sorted(addresses, key=lambda a: (places[a.path], a.part != "input", a.part, a.call or 0))


def whole_layers(
    paths: Collection[str], patterns: str | Iterable[str], what: str = "layer"
) -> list[str]:
    """Return the paths that the patterns match, and refuse any that names a part or a call.

    This is for what belongs to all of a layer's calls, such as its parameters.
    """
    addresses = addresses_in(paths, patterns, what)
    for address in addresses:
        if address != Address(address.path):
            raise LayerError(
                f"A layer's calls share its parameters, so give '{address.path}' rather than "
                f"'{address}'.",
                address.path,
            )
    return [address.path for address in addresses]


def as_selection(layers: Mapping[str, nn.Module]) -> Selection:
    return {Address(path): module for path, module in layers.items()}


def _callable_layers(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers, with a container's members in its place and no parametrizations."""
    for name, module in layers:
        if is_container(module):
            yield from _callable_layers(child_layers(name, module))
        elif not is_parametrization(name):
            yield name, module


def _listed_modules(modules: object) -> list[tuple[str, nn.Module]]:
    if isinstance(modules, str) or not isinstance(modules, Iterable):
        raise ModelError(f"Expected a model or a list of modules, not {type(modules).__name__}.")
    pairs = modules.items() if isinstance(modules, Mapping) else enumerate(modules)
    return [(str(name), as_module(module)) for name, module in pairs]


def _each_once(layers: Iterable[tuple[Address, nn.Module]]) -> Selection:
    """Keep each module under its first name, and drop one call where all calls are selected."""
    first_path: dict[int, str] = {}
    chosen = {
        address._replace(path=first_path.setdefault(id(module), address.path)): module
        for address, module in layers
    }
    return {a: m for a, m in chosen.items() if a.call is None or Address(*a.site) not in chosen}


def select_layers(model: Model | Modules, layers: Layers = None) -> Selection:
    """Return the modules to hook by address, in a model or in a list or mapping of modules."""
    if isinstance(model, Mapping) and model and all(isinstance(key, Address) for key in model):
        return dict(model)  # already selected
    tops = [(ROOT, as_module(model))] if is_model(model) else _listed_modules(model)
    for top in tops:
        check_hookable(*top)
    if layers is not None:
        paths = {path: layer for name, top in tops for path, layer in walk(top, name)}
        chosen = _each_once(
            (address._replace(path=path), module)
            for address in addresses_in(paths, layers)
            for path, module in _callable_layers([(address.path, paths[address.path])])
        )
        if not chosen:
            raise LayerError("The selected layers only hold parameters and are never called.")
    elif is_model(model):
        chosen = as_selection(distinct(_callable_layers(child_layers(*tops[0]))) or dict(tops))
    else:
        chosen = as_selection(dict(_callable_layers(tops)))
    for address, module in chosen.items():
        check_hookable(address.path, module)
    return chosen


def _covers(wanted: Address, held: Address) -> bool:
    """Return whether `wanted` stands for `held`. A layer that ran once is also its first call."""
    same_part = wanted.part == held.part or {wanted.part, held.part} == {"", "output"}
    return same_part and wanted.call in (None, held.call or 0)


def pick(held: Mapping[str, Address], patterns: str | Iterable[str]) -> list[str]:
    """Return the names, among those held, that any pattern stands for."""
    by_path = defaultdict(list)
    for name, address in held.items():
        by_path[address.path].append(name)
    chosen: set[str] = set()
    for pattern in as_patterns(patterns):
        wanted = parse(pattern, lambda path: matching(by_path, path))
        candidates = (name for path in matching(by_path, wanted.path) for name in by_path[path])
        matches = {name for name in candidates if _covers(wanted, held[name])}
        matches.update(matching(held, pattern))
        if not matches:
            raise no_match(held, pattern)
        chosen |= matches
    return [name for name in held if name in chosen]


def per_layer(option: object, addresses: Iterable[Address]) -> dict[str, Any]:
    """Return an option's value for each address, from one for all or a mapping by address or glob.

    The mapping may also name one call of a layer of which all are selected.
    """
    held = {str(address): address for address in addresses}
    if not isinstance(option, Mapping):
        return dict.fromkeys(held, option)
    chosen: dict[str, Any] = dict.fromkeys(held)
    exact = {name: value for name, value in option.items() if name in held}
    for pattern in [pattern for pattern in option if pattern not in exact]:
        wanted = parse(str(pattern), lambda path: matching(held, path))
        whole = [] if wanted.call is None else matching(held, str(wanted.site))
        calls = [str(held[name]._replace(call=wanted.call)) for name in whole]
        chosen.update(dict.fromkeys(calls or pick(held, [pattern]), option[pattern]))
    return chosen | exact


def find_layers(
    model: Model,
    pattern: Layers = None,
    type: _Kind | list[_Kind] | tuple[_Kind, ...] | set[_Kind] | None = None,
    leaves: bool = False,
    trainable: bool | None = None,
) -> list[str]:
    """Return the paths of the layers that pass every filter, in the order they are defined.

    Args:
        model: A module or a fastai Learner.
        pattern: Paths or globs, in which `*` stays within a segment and `**` crosses segments. By
            default, all layers at any depth. A part or a call, as in "**:input", is kept.
        type: A class or a class name, or several. Subclasses count.
        leaves: Whether to keep only the layers without children.
        trainable: True keeps the layers with some parameter that trains, and False those with
            parameters of which none does.

    >>> find_layers(model, type="Linear")
    ['0', '2']
    """
    paths = dict(walk(as_module(model)))
    inner = [Address(path) for path in paths if path != ROOT] or [Address(ROOT)]
    addresses = inner if pattern is None else addresses_in(paths, pattern)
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

    selection = _each_once((address, paths[address.path]) for address in addresses)
    return [str(a) for a, m in selection.items() if not is_parametrization(a.path) and passes(m)]
