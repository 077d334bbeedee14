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
    is_parametrization,
    matching,
    no_match,
    walk,
)
from ..modules.models import as_module, check_hookable, is_model, type_name
from ..modules.repeated_blocks import repeated_blocks
from ..utils.errors import LayerError, ModelError
from ..utils.types import Model
from .address import Address, check_address, parse

Selection = dict[Address, nn.Module]
Modules = Iterable[nn.Module] | Mapping[Any, nn.Module]

BLOCKS = "(blocks)"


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


def _expand_blocks(paths: Collection[str], pattern: str, what: str) -> list[Address]:
    """Expand a pattern that starts with `BLOCKS`. What follows that need not fit every block."""
    model = paths.get(ROOT) if isinstance(paths, Mapping) else None
    if not isinstance(model, nn.Module):
        raise LayerError(f"'{BLOCKS}' cannot be used here. find_layers() gives their paths.")
    patterns = [block + pattern.removeprefix(BLOCKS) for block in repeated_blocks(model)]
    if not patterns:
        raise LayerError(
            f"{type_name(model)} repeats no module that is made of other layers, so it has no "
            f"'{BLOCKS}'. Choose layers by path, or by type with find_layers().",
            BLOCKS,
        )
    fitting = [p for p in patterns if matching(paths, parse(p, paths.__contains__).path)]
    return [address for each in fitting or patterns for address in _expand(paths, each, what)]


def addresses_in(
    paths: Collection[str], patterns: str | Iterable[str], what: str = "layer"
) -> list[Address]:
    """Return the addresses that the patterns match, in the order of `paths`, with inputs first."""
    places = {path: place for place, path in enumerate(paths)}
    addresses = {
        address
        for pattern in as_patterns(patterns, what)
        for address in (
            _expand_blocks(paths, pattern, what)
            if pattern.startswith(BLOCKS)
            else _expand(places, pattern, what)
        )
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


def each_once(layers: Iterable[tuple[Address, nn.Module]]) -> Selection:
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
        chosen = each_once(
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
