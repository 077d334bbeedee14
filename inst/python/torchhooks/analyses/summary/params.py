"""Counts of a model's parameters."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...hub.torchvision_models import weights_of
from ...modules.layers import distinct, named_tensors, walk
from ...modules.models import Placement, accepts_model_keyword, as_module, type_name, unwrap
from ...utils.errors import counted, listing, warn
from ...utils.nested import tensor_paths
from ...utils.types import Model


class TotalParams(NamedTuple):
    """The result of `total_params`.

    Attributes:
        params: The number of parameters.
        trainable: Whether any of them requires a gradient.
    """

    params: int
    trainable: bool


def elements(tensor: Tensor) -> int:
    """Return a tensor's number of elements, which is 0 while it is lazy."""
    return 0 if is_lazy(tensor) else tensor.numel()


def packed_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a quantised layer's weights, which torch keeps outside its parameters."""
    layer = unwrap(module)
    if not any(kind.__module__.startswith("torch.ao.nn.") for kind in type(layer).__mro__):
        return {}
    weights: dict[str, Tensor] = {}
    for name in ("weight", "bias"):
        getter = getattr(layer, f"get_{name}", None) or getattr(layer, name, None)
        value = getter() if inspect.ismethod(getter) else None
        weights |= {f"{name}{''.join(path)}": tensor for path, tensor in tensor_paths(value)}
    return weights


def all_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters by name, with the packed weights of quantised layers."""
    packed = {
        f"{path}.{name}": weight
        for path, layer in distinct(walk(model)).items()
        for name, weight in packed_weights(layer).items()
    }
    return named_tensors(model) | packed


def warn_lazy(parameters: Mapping[str, Tensor]) -> None:
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        warn(
            "lazy",
            f"Not counted, as a lazy layer has no size until it has run: {listing(lazy)}. "
            "layer_info() counts those that its input reaches.",
        )


@accepts_model_keyword
def has_params(m: Model) -> bool:
    """Return whether a model has any parameter.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.

    >>> has_params(model[0]), has_params(model[1])
    (True, False)
    """
    return bool(all_parameters(as_module(m)))


@accepts_model_keyword
def count_params(m: Model, trainable_only: bool = False) -> int:
    """Count a model's parameters.

    One that is shared or tied counts once. The weights of quantised layers count too.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        trainable_only: Whether to leave out frozen parameters.

    >>> count_params(model)
    67
    """
    parameters = all_parameters(as_module(m))
    warn_lazy(parameters)
    return sum(elements(p) for p in parameters.values() if p.requires_grad or not trainable_only)


@accepts_model_keyword
def total_params(m: Model) -> TotalParams:
    """Return the number of a model's parameters, and whether any of them trains.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.

    >>> tuple(total_params(model))
    (67, True)
    """
    return TotalParams(count_params(m), any(p.requires_grad for p in as_module(m).parameters()))


def heading(model: Model) -> str:
    """Describe a model's type, size, precision and device, and any preprocessing we chose."""
    module = as_module(model)
    parameters = all_parameters(module).values()
    types = dict.fromkeys(str(p.dtype).removeprefix("torch.") for p in parameters)
    count = counted(sum(map(elements, parameters)), "parameter")
    device = Placement(module).device
    line = f"<{type_name(module)}> {count} in {' and '.join(types) or 'no type'}, on {device}"
    if weights := weights_of(module):
        line += f"\nInput is prepared as for torchvision's {weights}."
    return line
