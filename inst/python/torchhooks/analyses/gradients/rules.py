"""Per-sample gradients of one layer from its input and output gradient, by layer type."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import grad

from ...utils.errors import ArgumentError, check_function
from ...utils.memory import allocate
from ...utils.private import Convolution, padding_of

Rule = Callable[[Any, Tensor, Tensor], Mapping[str, Tensor]]

_WINDOW_ELEMENTS = 1 << 19  # unfolded at a time, to stay in the cache


def as_steps(tensor: Tensor) -> Tensor:
    """Reshape to [row, step, feature], with all the middle axes as steps."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def _linear(layer: nn.Linear, inputs: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    inputs, gradient = as_steps(inputs), as_steps(gradient)
    weight = allocate((len(inputs), *layer.weight.shape), gradient.dtype, gradient.device)
    multiply = torch.mul if inputs.shape[1] == 1 else torch.matmul
    multiply(gradient.mT, inputs, out=weight)
    return {"weight": weight, "bias": gradient.sum(1)}


def row_norms(gradients: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradients.reshape(len(gradients), -1), dim=1)


def linear_weight_norms(inputs: Tensor, gradient: Tensor) -> Tensor:
    """Return the norm of each row's gradient of a `Linear` weight, if possible without forming it.

    The inputs X and the output gradient G are each [row, step, feature]. The squared norm of G'X is
    the inner product of GG' and XX'.
    """
    steps = inputs.shape[1]
    if steps == 1:
        return row_norms(inputs) * row_norms(gradient)
    if steps * steps > inputs.shape[2] * gradient.shape[2]:  # then G'X itself is the smaller
        return row_norms(gradient.mT @ inputs)
    products = (inputs @ inputs.mT) * (gradient @ gradient.mT)
    return products.sum((1, 2)).clamp(min=0).sqrt()


def _by_groups(layer: Convolution, padded: Tensor, gradient: Tensor) -> Tensor:
    """Treat the rows as groups of one convolution, whose weight gradient then keeps them apart."""
    rows = len(padded)
    outputs, *rest = layer.weight.shape
    weight_gradient = getattr(grad, f"conv{len(layer.kernel_size)}d_weight")
    padded, gradient = padded.flatten(0, 1)[None], gradient.flatten(0, 1)[None]
    options = (layer.stride, 0, layer.dilation, rows * layer.groups)
    return weight_gradient(padded, (rows * outputs, *rest), gradient, *options)


def _by_windows(layer: Convolution, padded: Tensor, gradient: Tensor, step: int) -> Tensor:
    """Multiply each row's input windows by its output gradient, for `step` rows at a time."""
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


def _convolution(layer: Convolution, inputs: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    if any(padding_of(layer)):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        inputs = F.pad(inputs, padding_of(layer), mode)
    step = _WINDOW_ELEMENTS // (layer.weight[0].numel() * gradient[0, 0].numel())
    if step and inputs.is_cpu and layer.groups == 1:
        weight = _by_windows(layer, inputs, gradient, step)
    else:
        weight = _by_groups(layer, inputs, gradient)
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
    """Teach the fast path of `per_sample_grads` and `per_sample_norms` a type of layer.

    Args:
        layer_type: A class of torch modules. The rule does not apply to its subclasses, and
            replaces any earlier rule for the class.
        rule: A function `rule(layer, input, grad_output)` of the layer, its first input tensor and
            the gradient at its output. It returns a mapping from the name of each of the layer's
            own parameters to its gradients as [row, ...].

    >>> class Shift(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.by = nn.Parameter(torch.zeros(4))
    ...     def forward(self, x):
    ...         return x + self.by
    >>> _ = register_per_sample_rule(Shift, lambda layer, input, grad: {"by": grad})
    >>> per_sample_grads(Shift(), x, x + 1, "mse", method="layers")["by"][0]
    tensor([-0.5000, -0.5000, -0.5000, -0.5000])
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError("`layer_type` must be a class of torch modules.")
    check_function(rule, "rule")
    RULES[layer_type] = rule
