"""Choosing parameters by name or kind."""

from typing import Any

from torch import nn

from ..modules.layers import ByLayer, named_tensors
from ..modules.models import accepts_model_keyword, as_module, unwrap
from ..utils.errors import ArgumentError


def kind_of(name: str) -> str | None:
    """Whether it is a "weight" or a "bias", by the parameter's own name and not its parents'."""
    parts = name.split(".")
    own = parts[-2] if parts[-3:-2] == ["parametrizations"] else parts[-1]
    return "bias" if "bias" in own else "weight" if "weight" in own else None


def _parameters(module: Any, prefix: str, recurse: bool) -> dict[str, nn.Parameter]:
    root = unwrap(as_module(module))
    found = named_tensors(root) if recurse else dict(root.named_parameters(recurse=False))
    return {f"{prefix}.{name}" if prefix else name: value for name, value in found.items()}


@accepts_model_keyword
def named_parameters(
    module: Any, name: str, prefix: str = "", recurse: bool = True
) -> list[tuple[str, nn.Parameter]]:
    """The parameters whose dotted name, without `prefix`, contains `name`.

    >>> list(dict(named_parameters(model, "bias")))
    ['0.bias', '2.bias']
    """
    if not isinstance(name, str):
        raise ArgumentError(f"`name` must be a string, not {type(name).__name__}.")
    start = len(prefix) + bool(prefix)
    return [
        item for item in _parameters(module, prefix, recurse).items() if name in item[0][start:]
    ]


def _of_kind(kind: str, module: Any, prefix: str, recurse: bool) -> ByLayer:
    found = _parameters(module, prefix, recurse)
    return ByLayer({name: value for name, value in found.items() if kind_of(name) == kind})


@accepts_model_keyword
def weight_parameters(module: Any, prefix: str = "", recurse: bool = True) -> ByLayer:
    """A list of the weights, which can also be indexed by name.

    >>> weight_parameters(model)["2.weight"].shape
    torch.Size([3, 8])
    """
    return _of_kind("weight", module, prefix, recurse)


@accepts_model_keyword
def bias_parameters(module: Any, prefix: str = "", recurse: bool = True) -> ByLayer:
    """A list of the biases, which can also be indexed by name.

    >>> [len(bias) for bias in bias_parameters(model)]
    [8, 3]
    """
    return _of_kind("bias", module, prefix, recurse)
