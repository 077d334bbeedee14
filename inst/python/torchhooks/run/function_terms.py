"""The term of a score that the user's own function computes from the model's output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.conform import as_result
from ..hooks.unpadded import by_length, has_our_padding, padded_among
from ..inputs.batch import Batch
from ..inspection.infer_axes import infer_axes, is_squeezed
from ..utils.errors import ArgumentError, counted
from ..utils.nested import map_tensors, set_at
from ..utils.types import Model, Nested
from .output import outputs_of
from .terms import Term


def _detached_but_for(rows: list[int], size: int, tensor: Tensor) -> Tensor:
    """Detach all but some rows of a tensor, if it has `size` rows."""
    has_rows = tensor.shape[:1] == (size,) and tensor.requires_grad
    index = torch.tensor(rows, device=tensor.device)
    return tensor.detach().index_copy(0, index, tensor[index]) if has_rows else tensor


class FunctionTerm(Term):
    """What a function gives for the output, in which it sees none of our padding."""

    def __init__(self, model: Model, fn: Callable[..., Any]) -> None:
        super().__init__(model)
        self._fn = fn

    def _of_function(self, output: Nested, batch: Batch) -> Any:
        """Call the target's function on an output.

        If it gives a number for each row, or their sum, each row counts as it would without
        padding.
        """
        fn, layout, size = self._fn, batch.layout, len(batch.rows)
        if not layout.is_whole_input:
            for member in outputs_of(output, batch):
                if is_squeezed(member):
                    output = set_at(output, member.path, member.tensor[None])
        result = fn(output)
        if not has_our_padding(layout) or not isinstance(result, Tensor | np.ndarray):
            return result

        first = as_result(result)
        is_sum = first.ndim == 0 and "Sum" in type(first.grad_fn).__name__
        if not (is_sum or first.numel() == size):
            return result

        def of_rows(cut: Nested, rows: list[int]) -> Tensor:
            if is_sum:  # of which only the gradient counts
                return fn(map_tensors(partial(_detached_but_for, rows, size), cut))
            return as_result(fn(cut)).reshape(size)

        def merge(scores: Tensor, part: Tensor, rows: list[int]) -> Tensor:
            if is_sum:
                return (part if scores is first else scores + part).sum()
            return scores.index_put((torch.tensor(rows),), part[rows])

        padded = padded_among(
            {member.path: infer_axes(member) for member in outputs_of(output, batch)}
        )
        first = first if is_sum else first.reshape(size)
        return by_length("`target`", output, padded, of_rows, merge, first)

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        return self.of_copies(output, batch, 1)[0]

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        size = len(batch.rows)

        def part(number: int, tensor: Tensor) -> Tensor:
            return tensor.chunk(times)[number] if tensor.shape[:1] == (times * size,) else tensor

        outputs = [output]
        if times != 1:
            outputs = [map_tensors(partial(part, n), output) for n in range(times)]
        values = [as_result(self._of_function(of_copy, batch)) for of_copy in outputs]
        if any(value.numel() != size for value in values):
            raise ArgumentError("`target` must give one number for each row.")
        return torch.stack([value.reshape(size) for value in values])

    def total(self, output: Nested, batch: Batch) -> Tensor:
        values = self._of_function(output, batch)
        if not isinstance(values, Tensor) or not values.requires_grad:
            raise ArgumentError("`target` must compute a tensor from the output it is given.")
        if any(
            s.is_padded and values.shape[:2] == s.real.shape
            for s in batch.layout.sequences.values()
        ):
            self._warn_once(
                "padding",
                "`target` gave numbers for each token, and their sum includes the padding. "
                "Return one number per row, or give a class as `target` with `positions`.",
            )
        elif values.numel() < len(batch.rows) and "Sum" not in type(values.grad_fn).__name__:
            self._warn_once(
                "target",
                f"`target` gave {counted(values.numel(), 'number')} for {len(batch.rows)} "
                "rows. Unless that is a sum over them, a row's gradient depends on its batch. "
                "Return one number per row.",
            )
        return values.sum()
