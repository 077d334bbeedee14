"""Choosing parameters by name or kind."""

from torch import nn

from ..modules.layers import ByLayer, named_tensors
from ..modules.models import accepts_model_keyword, as_module, unwrap
from ..utils.errors import ArgumentError
from ..utils.types import Model


def kind_of(name: str) -> str | None:
    """Return "weight", "bias" or None, by the parameter's own name and not its parents'."""
    parts = name.split(".")
    is_parametrized = parts[-3:-2] == ["parametrizations"]  # "parametrizations.weight.original"
    local_name = parts[-2] if is_parametrized else parts[-1]
    if "bias" in local_name:
        return "bias"
    return "weight" if "weight" in local_name else None


def _parameters(module: Model, prefix: str, recurse: bool) -> dict[str, nn.Parameter]:
    root = unwrap(as_module(module))
    by_name = named_tensors(root) if recurse else dict(root.named_parameters(recurse=False))
    return {f"{prefix}.{name}" if prefix else name: value for name, value in by_name.items()}


@accepts_model_keyword
def named_parameters(
    module: Model, name: str, prefix: str = "", recurse: bool = True
) -> list[tuple[str, nn.Parameter]]:
    """Return the parameters whose dotted name contains `name`.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        name: The text to look for. It is not looked for in `prefix`.
        prefix: Text to put in front of each name in the result, with a dot.
        recurse: Whether to include the parameters of the layers inside `module`.

    Returns:
        Pairs of a name and the live parameter.

    >>> list(dict(named_parameters(model, "bias")))
    ['0.bias', '2.bias']
    """
    if not isinstance(name, str):
        raise ArgumentError(f"`name` must be a string, not {type(name).__name__}.")
    start = len(prefix) + (1 if prefix else 0)  # after the prefix and its dot
    by_name = _parameters(module, prefix, recurse)
    return [(path, parameter) for path, parameter in by_name.items() if name in path[start:]]


def _of_kind(kind: str, module: Model, prefix: str, recurse: bool) -> ByLayer:
    by_name = _parameters(module, prefix, recurse)
    return ByLayer({name: value for name, value in by_name.items() if kind_of(name) == kind})


@accepts_model_keyword
def weight_parameters(module: Model, prefix: str = "", recurse: bool = True) -> ByLayer:
    """Return a list of the weights, which can also be indexed by name.

    A weight is a parameter with "weight" in its own name, whatever its parents are called.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        prefix: Text to put in front of each name in the result, with a dot.
        recurse: Whether to include the parameters of the layers inside `module`.

    >>> weight_parameters(model)["2.weight"].shape
    torch.Size([3, 8])
    """
    return _of_kind("weight", module, prefix, recurse)


@accepts_model_keyword
def bias_parameters(module: Model, prefix: str = "", recurse: bool = True) -> ByLayer:
    """Return a list of the biases, which can also be indexed by name.

    A bias is a parameter with "bias" in its own name, whatever its parents are called.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        prefix: Text to put in front of each name in the result, with a dot.
        recurse: Whether to include the parameters of the layers inside `module`.

    >>> [len(bias) for bias in bias_parameters(model)]
    [8, 3]
    """
    return _of_kind("bias", module, prefix, recurse)
