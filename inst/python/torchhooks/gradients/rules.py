"""Per-sample gradients of one layer from its input and output gradient, by layer type."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import ArgumentError, check_function
from ..core.tensors import allocate

Rule = Callable[[Any, Tensor, Tensor], Mapping[str, Tensor]]

_WINDOW_ELEMENTS = 1 << 19  # unfolded at a time, to stay in the cache


def as_steps(tensor: Tensor) -> Tensor:
    """[row, step, feature]."""
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def _empty(like: Tensor, *shape: int) -> Tensor:
    return allocate(shape, like.dtype) if like.is_cpu else like.new_empty(shape)


def _linear(layer: nn.Linear, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    given, gradient = as_steps(given), as_steps(gradient)
    weight = _empty(gradient, len(given), *layer.weight.shape)
    (torch.mul if given.shape[1] == 1 else torch.matmul)(gradient.mT, given, out=weight)
    return {"weight": weight, "bias": gradient.sum(1)}


def linear_weight_norms(given: Tensor, gradient: Tensor) -> Tensor:
    """Without the gradients: the squared norm of G'X is the inner product of GG' and XX'."""
    if given.shape[1] == 1:
        return given.norm(dim=(1, 2)) * gradient.norm(dim=(1, 2))
    products = (given @ given.mT) * (gradient @ gradient.mT)
    return products.sum((1, 2)).clamp(min=0).sqrt()


def _convolution(layer: Any, given: Tensor, gradient: Tensor) -> dict[str, Tensor]:
    """Each row's windows against its output gradient, as one batched product."""
    rows, rank = len(given), len(layer.kernel_size)
    if any(layer._reversed_padding_repeated_twice):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        given = F.pad(given, layer._reversed_padding_repeated_twice, mode)
    for axis, (size, gap, stride) in enumerate(
        zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
    ):
        given = given.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
    windows = given.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    places = math.prod(gradient.shape[2:])
    weight = _empty(
        gradient, rows, layer.groups, len(layer.weight) // layer.groups, layer.weight[0].numel()
    )
    step = max(1, _WINDOW_ELEMENTS // windows[0].numel())
    for out, part, part_gradient in zip(
        *(t.split(step) for t in (weight, windows, gradient)), strict=True
    ):
        grouped = (len(part), layer.groups, -1, places)
        torch.matmul(part_gradient.reshape(grouped), part.reshape(grouped).mT, out=out)
    return {"weight": weight.view(rows, *layer.weight.shape), "bias": gradient.flatten(2).sum(2)}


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
