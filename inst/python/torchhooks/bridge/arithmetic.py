"""R's summaries and mathematical functions of tensors, and R's arrays as their operands."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import ArgumentError, ShapeError, shape_text, warn
from ..utils.tensors import shape_of, to_tensor


def _floats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ceiling": torch.ceil,
    "mean": lambda tensor: _floats(tensor).mean(),
    "range": lambda tensor: torch.stack([tensor.min(), tensor.max()]),
    **{
        name: getattr(torch, name)
        for name in """abs sign sqrt floor trunc round exp expm1 log log2 log10 log1p cos sin tan
            acos asin atan cosh sinh tanh acosh asinh atanh lgamma digamma
            sum prod max min all any""".split()  # noqa: SIM905
    },
}


def tensor_function(name: str, x: Tensor) -> Tensor:
    """Apply the R function called `name` to a tensor."""
    if name not in _FUNCTIONS:
        raise ArgumentError(
            f"{name}() does not work on a tensor. Use one of its methods, or to_array() where no "
            "gradient is needed."
        )
    return _FUNCTIONS[name](x)


def operand(array: np.ndarray, like: Tensor, is_matrix_product: bool) -> Tensor:
    """Convert an R array into a tensor that can be combined with `like`.

    R would recycle along the first dimension and torch along the last, so neither is done.
    """
    same_rank = array.ndim == like.ndim
    sides = zip(array.shape, like.shape, strict=False)
    broadcasts = same_rank and all(1 in pair or pair[0] == pair[1] for pair in sides)
    if not (is_matrix_product or broadcasts):
        raise ShapeError(
            f"An R array of shape {shape_text(array.shape)} does not match a tensor of shape "
            f"{shape_text(like.shape)}, and is not recycled. Give it as many dimensions, with 1 "
            "where it is to be repeated: `matrix(v, nrow = 1)` has a number for each column."
        )
    dtype = like.dtype if like.is_floating_point() and array.dtype.kind in "iuf" else None
    return to_tensor(array, dtype).to(like.device)


def check_operands(one: Tensor, other: Tensor) -> None:
    """Warn of the usual slip in a loss: predictions in a column, and targets in a vector."""
    if one.is_nested or other.is_nested:
        return
    vector, column = sorted((tuple(one.shape), tuple(other.shape)), key=len)
    if len(vector) == 1 and vector[0] > 1 and column == (*vector, 1):
        warn(
            "broadcast",
            f"Tensors of shapes {shape_text(column)} and {shape_text(vector)} make "
            f"{shape_text(vector * 2)} numbers. To pair their rows, `$flatten()` the column.",
        )


def shape(x: Tensor) -> torch.Size | None:
    return torch.Size(shape_of(x)) if x.ndim else None
