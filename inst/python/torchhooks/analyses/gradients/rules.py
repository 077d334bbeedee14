"""Per-sample gradients of one layer from its input and output gradient, by layer type."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import grad

from ...utils.errors import ArgumentError, check_function
from ...utils.memory import allocate
from ...utils.private import padding_of

Rule = Callable[[Any, Tensor, Tensor], Mapping[str, Tensor]]

_WINDOW_ELEMENTS = 1 << 19  # unfolded at a time, to stay in the cache


def as_steps(tensor: Tensor) -> Tensor:
    """[row, step, feature]."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def _linear(layer: nn.Linear, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    given, gradient = as_steps(given), as_steps(gradient)
    weight = allocate((len(given), *layer.weight.shape), gradient.dtype, gradient.device)
    (torch.mul if given.shape[1] == 1 else torch.matmul)(gradient.mT, given, out=weight)
    return {"weight": weight, "bias": gradient.sum(1)}


def row_norms(gradients: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradients.reshape(len(gradients), -1), dim=1)


def linear_weight_norms(given: Tensor, gradient: Tensor) -> Tensor:
    """Of [row, step, feature] each. The squared norm of G'X is the inner product of GG' and XX'."""
    steps = given.shape[1]
    if steps == 1:
        return row_norms(given) * row_norms(gradient)
    if steps * steps > given.shape[2] * gradient.shape[2]:  # then G'X itself is the smaller
        return row_norms(gradient.mT @ given)
    products = (given @ given.mT) * (gradient @ gradient.mT)
    return products.sum((1, 2)).clamp(min=0).sqrt()


def _by_groups(layer: Any, padded: Tensor, gradient: Tensor) -> Tensor:
    """The rows as groups of one convolution, whose weight gradient then keeps them apart."""
    rows, (outputs, *rest) = len(padded), layer.weight.shape
    weight_gradient = getattr(grad, f"conv{len(layer.kernel_size)}d_weight")
    padded, gradient = padded.flatten(0, 1)[None], gradient.flatten(0, 1)[None]
    options = (layer.stride, 0, layer.dilation, rows * layer.groups)
    return weight_gradient(padded, (rows * outputs, *rest), gradient, *options)


def _by_windows(layer: Any, padded: Tensor, gradient: Tensor, step: int) -> Tensor:
    """Each row's windows against its output gradient, for `step` rows at a time."""
    rank = len(layer.kernel_size)
    for axis in range(rank):
        size, gap = layer.kernel_size[axis], layer.dilation[axis]
        padded = padded.unfold(2 + axis, gap * (size - 1) + 1, layer.stride[axis])[..., ::gap]
    windows = padded.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    gradient = gradient.flatten(2)
    weight = allocate((len(windows), *layer.weight.flatten(1).shape), gradient.dtype)
    for part, seen, out in zip(*(t.split(step) for t in (gradient, windows, weight)), strict=True):
        torch.bmm(part, seen.reshape(len(seen), -1, part.shape[2]).mT, out=out)
    return weight


def _convolution(layer: Any, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    if any(padding_of(layer)):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        given = F.pad(given, padding_of(layer), mode)
    step = _WINDOW_ELEMENTS // (layer.weight[0].numel() * gradient[0, 0].numel())
    if step and given.is_cpu and layer.groups == 1:
        weight = _by_windows(layer, given, gradient, step)
    else:
        weight = _by_groups(layer, given, gradient)
    return {"weight": weight.reshape(-1, *layer.weight.shape), "bias": gradient.flatten(2).sum(2)}


RULES: dict[type, Rule] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Conv3d: _convolution,
}


def is_built_in(layer: nn.Module) -> bool:
    return RULES.get(type(layer)) in (_linear, _convolution)


def is_plain_linear(layer: nn.Module) -> bool:
    return RULES.get(type(layer)) is _linear


def register_per_sample_rule(layer_type: type, rule: Rule) -> None:
    """Teach the fast path a layer type. It does not apply to subclasses.

    >>> class Shift(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.by = nn.Parameter(torch.zeros(4))
    ...     def forward(self, x):
    ...         return x + self.by
    >>> _ = register_per_sample_rule(Shift, lambda layer, input, grad: {"by": grad})
    >>> per_sample_grads(Shift(), x, x + 1, "mse", method="layers")["by"][0]
    tensor([-0.5000, -0.5000, -0.5000, -0.5000])

    `rule(layer, input, grad_output)` returns, for each of the layer's own parameters by name,
    the gradients as [row, ...].
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError("`layer_type` must be a class of torch modules.")
    check_function(rule, "rule")
    RULES[layer_type] = rule
