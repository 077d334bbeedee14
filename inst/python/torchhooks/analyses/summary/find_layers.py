"""`find_layers`: a model's layers by path, type or state."""

from contextlib import suppress

from torch import nn

from ...inputs.made_up import first_pass
from ...modules.layers import (
    ROOT,
    Layers,
    as_patterns,
    is_container,
    is_leaf,
    is_parametrization,
    walk,
)
from ...modules.models import as_module, unwrap
from ...utils.errors import TorchhooksError
from ...utils.switches import quietly
from ...utils.types import Model
from ...values.address import Address
from ...values.selection import BLOCKS, addresses_in, each_once

_Kind = type | str  # a class, or its name


def _in_call_order(model: Model, addresses: list[Address]) -> list[Address]:
    """Sort addresses by a pass on a made-up row, or keep their order if that does not reach all."""
    with suppress(TorchhooksError), quietly():
        called = dict.fromkeys(call.key.site.path for call in first_pass(model, None, 1).calls)
        places = {path: place for place, path in enumerate(called)}
        if all(address.path in places for address in addresses):
            return sorted(addresses, key=lambda address: places[address.path])
    return addresses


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
            "(blocks)" stands for the model's repeated blocks, which come in call order.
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
    if pattern is not None and all(each.startswith(BLOCKS) for each in as_patterns(pattern)):
        addresses = _in_call_order(model, addresses)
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

    selection = each_once((address, paths[address.path]) for address in addresses)
    return [str(a) for a, m in selection.items() if not is_parametrization(a.path) and passes(m)]
