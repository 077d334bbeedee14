"""`as_rows`: an array whose rows lie along another axis than the first.

Batches hold such an array with its rows first, as they do any other. It is turned back only as the
model is called, so the analyses need not know of it.
"""

import numpy as np
from torch import Tensor

from ..utils.errors import ArgumentError, InputError, check_count, position, shape_text
from ..utils.types import ArrayLike


class RowArray:
    """An array with its rows along a stated axis, which `as_rows` makes. `len()` counts the rows.

    Attributes:
        rows: The same numbers, with the rows first.
        dim: The axis along which the model gets the rows.
        names: The name of each row, or None.
    """

    def __init__(self, rows: np.ndarray | Tensor, dim: int, names: list[str] | None = None) -> None:
        self.rows, self.dim, self.names = rows, dim, names

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<rows: {len(self)} along axis {self.dim}, each {shape_text(self.rows.shape[1:])}>"


def as_rows(x: ArrayLike, dim: int = 1) -> RowArray:
    """Describe an array whose rows lie along another axis than the first, as in [time, row, unit].

    The model gets the array as it is, cut into batches along `dim`. Results by row, such as
    extracted activations, gradients and attributions, have the rows first. `run_model`, hooks and
    your own target and loss functions see the model's order.

    Args:
        x: An array or a tensor.
        dim: The axis that holds the rows, from 0.

    Returns:
        An input that can be the `x` of any function, or one member of a list or mapping that is. It
        can also be the `y`, `source` or `baseline` that goes with one.

    >>> trials = as_rows(torch.randn(64, 5, 4))  # 64 steps of 5 rows
    >>> extract_activations(nn.LSTM(4, 8), trials)["(model)"].shape
    torch.Size([5, 64, 8])
    """
    dim = check_count(dim, "dim", 0)
    try:
        array = x if isinstance(x, Tensor) else np.asarray(x)
    except ValueError as error:
        raise InputError("Rows of unequal length must be padded first.") from error
    if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
        raise InputError(f"`x` must be an array of numbers, not {type(x).__name__}.")
    if dim >= array.ndim:
        raise ArgumentError(
            f"`x` has the shape {shape_text(array.shape)}, and so no dimension {position(dim)}."
        )
    rows = array.movedim(dim, 0) if isinstance(array, Tensor) else np.moveaxis(array, dim, 0)
    return RowArray(rows, dim)
