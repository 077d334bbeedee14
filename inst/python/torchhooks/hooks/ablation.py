"""`hook_ablate`: setting units to a constant, or to their mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.call_stack import StopPass
from ..modules.layers import Layers
from ..utils.errors import check_choice
from ..utils.means import Mean
from ..utils.rows import corner
from ..values.address import Key
from ..values.value import LayerTensor
from .conform import as_result
from .edits import Edit
from .region import DEFAULT_DIM, Region


class MeanAblation(Edit):
    """Each unit's mean over the real positions of the user's batch.

    Where that batch runs in parts, the loop rehearses them. Each rehearsal stops at the first
    call whose mean is not known yet, and `settle` then makes it known.
    """

    def __init__(self, model: Any, layers: Layers, region: Region, element: Any) -> None:
        self._region, self._settings = region, (region.settings, "mean")
        self._means: dict[Key, Tensor] | None = None
        self._totals: dict[Key, Mean] = {}
        self._rehearsing = False
        super().__init__(model, layers, "ablate", self._with_means, "output", element)

    def _with_means(self, raw: LayerTensor) -> Tensor:
        value = infer_axes(raw)
        view, axis = self._region.axis(value)
        if view.tensor.ndim == 1:
            return self._region.replace(value, value.tensor)
        of_batch = self._means is not None and view.axes[axis] != "row" and value.serves_rows
        means = self._means.get(value.key) if self._means and of_batch else None
        if means is None:
            others = [place for place in range(view.tensor.ndim) if place != axis]
            if of_batch and self._rehearsing:
                self._totals.setdefault(value.key, Mean()).add(view.tensor, others, view.real())
                raise StopPass
            means = Mean().add(view.tensor, others, view.real()).value
        new = means[corner(view.tensor.shape)]
        return self._region.replace(value, new if view is value else value.spread(new))

    def _begin_parts(self) -> None:
        self._means = {}

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def settle(self) -> bool:
        """Whether the latest rehearsal found another mean."""
        assert self._means is not None
        found, self._totals = self._totals, {}
        self._means |= {key: mean.value for key, mean in found.items()}
        return bool(found)

    def _end_parts(self, complete: bool) -> None:
        self._means, self._totals = None, {}


def hook_ablate(
    model: Any,
    layers: Layers,
    units: Any = None,
    dim: int | str = DEFAULT_DIM,
    value: Any = 0,
    element: Any = None,
    positions: Any = None,
) -> Edit:
    """Set whole layers, or `units` along `dim`, to a constant, one per unit, or "mean".

    >>> with hook_ablate(model, "2", units=[0, 1]):
    ...     run_model(model, x)[0, :2]
    tensor([0., 0.])

    `dim` is a number or an axis's name, and `positions` picks tokens. "mean" is each unit's mean
    over the real positions of all rows in the batch.
    """
    if isinstance(value, str):
        check_choice(value, "value", ("mean",))
        return MeanAblation(model, layers, Region(units, dim, positions, by_unit=True), element)
    constants = as_result(value).detach().clone()
    region = Region(units, dim, positions, by_unit=constants.numel() > 1)

    def change(raw: LayerTensor) -> Tensor:
        if constants.numel() == 1:
            return region.replace(raw, constants.reshape(()))
        value = infer_axes(raw)
        return region.replace(value, region.along(value, constants))

    edit = Edit(model, layers, "ablate", change, "output", element)
    edit._settings = region.settings, constants
    edit._minds_batches = region.positions is not None and region.positions.per_row
    return edit
