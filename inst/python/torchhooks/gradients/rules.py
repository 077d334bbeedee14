"""Per-sample gradients of one layer from its input and output gradient, by layer type."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import grad

from ..core.errors import ArgumentError, check_function
from ..core.tensors import allocate

Rule = Callable[[Any, Tensor, Tensor], Mapping[str, Tensor]]

_WINDOW_ELEMENTS = 1 << 19  # unfolded at a time, to stay in the cache


def as_steps(tensor: Tensor) -> Tensor:
    """[row, step, feature]."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def _linear(layer: nn.Linear, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    given, gradient = as_steps(given), as_steps(gradient)
    shape = (len(given), *layer.weight.shape)
    weight = allocate(shape, gradient.dtype) if gradient.is_cpu else gradient.new_empty(shape)
    (torch.mul if given.shape[1] == 1 else torch.matmul)(gradient.mT, given, out=weight)
    return {"weight": weight, "bias": gradient.sum(1)}


def linear_weight_norms(given: Tensor, gradient: Tensor) -> Tensor:
    """Without the gradients: the squared norm of G'X is the inner product of GG' and XX'."""
    if given.shape[1] == 1:
        return given.norm(dim=(1, 2)) * gradient.norm(dim=(1, 2))
    products = (given @ given.mT) * (gradient @ gradient.mT)
    return products.sum((1, 2)).clamp(min=0).sqrt()


def _by_groups(layer: Any, padded: Tensor, gradient: Tensor) -> Tensor:
    """The rows as groups of one convolution, whose weight gradient then keeps them apart."""
    rows, (outputs, *rest) = len(padded), layer.weight.shape
    weight_gradient = getattr(grad, f"conv{len(layer.kernel_size)}d_weight")
    padded, gradient = padded.flatten(0, 1)[None], gradient.flatten(0, 1)[None]
    options = (layer.stride, 0, layer.dilation, rows * layer.groups)
    return weight_gradient(padded, (rows * outputs, *rest), gradient, *options)


def _by_windows(layer: Any, padded: Tensor, gradient: Tensor) -> Tensor:
    """Each row's windows against its output gradient. With one input channel this is faster."""
    rank = len(layer.kernel_size)
    for axis in range(rank):
        size, gap = layer.kernel_size[axis], layer.dilation[axis]
        padded = padded.unfold(2 + axis, gap * (size - 1) + 1, layer.stride[axis])[..., ::gap]
    windows = padded.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    step = max(1, _WINDOW_ELEMENTS // windows[0].numel())
    parts = zip(gradient.flatten(2).split(step), windows.split(step), strict=True)
    return torch.cat([part @ seen.reshape(len(seen), -1, part.shape[2]).mT for part, seen in parts])


def _convolution(layer: Any, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    if any(layer._reversed_padding_repeated_twice):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        given = F.pad(given, layer._reversed_padding_repeated_twice, mode)
    weight = (_by_windows if layer.in_channels == 1 else _by_groups)(layer, given, gradient)
    return {"weight": weight.reshape(-1, *layer.weight.shape), "bias": gradient.flatten(2).sum(2)}


RULES: dict[type, Rule] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Conv3d: _convolution,
}


def is_plain_linear(layer: nn.Module) -> bool:
    return RULES.get(type(layer)) is _linear


def register_per_sample_rule(layer_type: type, rule: Rule) -> None:
    """Teach the fast path a layer type. It does not apply to subclasses.

    `rule(layer, input, grad_output)` returns, for each of the layer's own parameters by name,
    the gradients as [row, ...].
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError("`layer_type` must be a class of torch modules.")
    check_function(rule, "rule")
    RULES[layer_type] = rule
