"""Counting parameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..core.errors import listing, warn
from ..core.layers import named_tensors
from ..core.models import as_module


class TotalParams(NamedTuple):
    params: int
    trainable: bool


def elements(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else tensor.numel()


def warn_lazy(parameters: Mapping[str, Tensor]) -> None:
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        warn(
            "lazy",
            f"Not counted, as a lazy layer has no size until it has run: {listing(lazy)}. "
            "layer_info() counts those that its input reaches.",
        )


def has_params(m: Any) -> bool:
    return next(as_module(m).parameters(), None) is not None


def count_params(m: Any, trainable_only: bool = False) -> int:
    """The number of parameters. One that is shared or tied counts once."""
    parameters = named_tensors(as_module(m))
    warn_lazy(parameters)
    return sum(elements(p) for p in parameters.values() if p.requires_grad or not trainable_only)


def total_params(m: Any) -> TotalParams:
    """The number of parameters, and whether any of them trains."""
    return TotalParams(count_params(m), any(p.requires_grad for p in as_module(m).parameters()))
