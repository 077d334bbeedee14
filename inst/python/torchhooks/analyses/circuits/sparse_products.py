"""Projections whose gradients skip the columns of zeros at either end.

One head's gradient is zero outside that head's columns. So all heads' gradients, one at a time,
cost no more than the whole layer's, whatever the model does between a projection and its heads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...modules.blame import hand_on
from ...operations.names import name_of


class _Product(torch.autograd.Function):
    """The product of some rows with a constant matrix."""

    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        is_set = rows.reshape(-1, len(matrix)).bool().view(torch.uint8)  # as any() is slower
        used = is_set.amax(0).nonzero()[:, 0].tolist() or [0]
        run = slice(used[0], used[-1] + 1)
        return rows[..., run] @ matrix[run]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(gradients[0], context.matrix.T), None


class SparseProducts(TorchFunctionMode):
    """A mode in which plain linear layers are such products, and their weights get no gradient."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        if name in ("linear", "addmm") and len(args) == 3 and not kwargs:
            rows, weight, bias = args if name == "linear" else (*args[1:], args[0])
            is_plain = type(weight) is nn.Parameter and weight.ndim == 2 and rows.numel() > 0
            is_cast = rows.dtype != weight.dtype or torch.is_autocast_enabled(rows.device.type)
            if is_plain and rows.requires_grad and not is_cast:
                matrix = weight.detach().T if name == "linear" else weight.detach()
                product = _Product.apply(rows, matrix)
                return product if bias is None else product + bias.detach()
        return hand_on(func, args, kwargs)
