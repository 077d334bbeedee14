"""`HeadWriter`: what each head adds to the residual stream.

It is the derivative of the model's own steps from the heads to the attention's result, so no weight
has to be found by its name.
"""

from functools import cached_property

import torch
from torch import Tensor

from ...inspection.infer_axes import infer_axes
from ...values.value import LayerTensor
from .block import one_head, pulled_back


class HeadWriter:
    """The linear function of one attention, which it learns in a pass that has no other graph.

    `begin` must replace the heads in that pass, and `end` the attention's result.
    """

    def begin(self, old: LayerTensor) -> Tensor:
        value = infer_axes(old)
        torch.set_grad_enabled(True)
        self._heads = value.by_row.tensor.detach().requires_grad_()
        return value.from_rows(self._heads.clone())

    def end(self, old: LayerTensor) -> Tensor:
        self._attention = infer_axes(old).by_row.tensor
        torch.set_grad_enabled(False)
        return old.tensor.detach().clone()

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        """Return a gradient at the heads, and that at the result of which it is a function."""
        with torch.enable_grad():
            probe = torch.ones_like(self._attention, requires_grad=True)
            return pulled_back(self._attention, [self._heads], probe, create_graph=True)[0], probe

    def __call__(self, change: Tensor, head: int | None = None) -> Tensor:
        """Return the change of the stream for a `change` of the heads, or of one `head` alone."""
        transposed, probe = self._transposed
        return pulled_back(transposed, [probe], change if head is None else one_head(change, head))[
            0
        ]
