"""Counting parameters."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...modules.layers import distinct, named_tensors, walk
from ...modules.models import Placement, accepts_model_keyword, as_module, type_name, unwrap
from ...utils.errors import counted, listing, warn
from ...utils.nested import tensor_paths


class TotalParams(NamedTuple):
    params: int
    trainable: bool


def elements(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else tensor.numel()


def packed_weights(module: nn.Module) -> dict[str, Tensor]:
    """Those of a quantised layer, which torch keeps outside its parameters."""
    layer: Any = unwrap(module)
    if not any(kind.__module__.startswith("torch.ao.nn.") for kind in type(layer).__mro__):
        return {}
    found: dict[str, Tensor] = {}
    for name in ("weight", "bias"):
        getter = getattr(layer, f"get_{name}", None) or getattr(layer, name, None)
        value = getter() if inspect.ismethod(getter) else None
        found |= {f"{name}{''.join(path)}": tensor for path, tensor in tensor_paths(value)}
    return found


def all_parameters(model: nn.Module) -> dict[str, Tensor]:
    layers = distinct(walk(model)).items()
    packed = {f"{n}.{own}": t for n, layer in layers for own, t in packed_weights(layer).items()}
    return named_tensors(model) | packed


def warn_lazy(parameters: Mapping[str, Tensor]) -> None:
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        warn(
            "lazy",
            f"Not counted, as a lazy layer has no size until it has run: {listing(lazy)}. "
            "layer_info() counts those that its input reaches.",
        )


@accepts_model_keyword
def has_params(m: Any) -> bool:
    """Whether it has any parameter.

    >>> has_params(model[0]), has_params(model[1])
    (True, False)
    """
    return bool(all_parameters(as_module(m)))


@accepts_model_keyword
def count_params(m: Any, trainable_only: bool = False) -> int:
    """The number of parameters. One that is shared or tied counts once.

    >>> count_params(model)
    67
    """
    parameters = all_parameters(as_module(m))
    warn_lazy(parameters)
    return sum(elements(p) for p in parameters.values() if p.requires_grad or not trainable_only)


@accepts_model_keyword
def total_params(m: Any) -> TotalParams:
    """The number of parameters, and whether any of them trains.

    >>> tuple(total_params(model))
    (67, True)
    """
    return TotalParams(count_params(m), any(p.requires_grad for p in as_module(m).parameters()))


def heading(model: Any) -> str:
    """Its size, precision and place, in a line."""
    module = as_module(model)
    parameters = all_parameters(module).values()
    types = dict.fromkeys(str(p.dtype).removeprefix("torch.") for p in parameters)
    count, device = counted(sum(map(elements, parameters)), "parameter"), Placement(module).device
    return f"<{type_name(module)}> {count} in {' and '.join(types) or 'no type'}, on {device}"
