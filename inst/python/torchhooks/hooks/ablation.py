"""`hook_ablate`, which sets units to a constant or to their mean."""

from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.call_stack import StopPass
from ..modules.layers import Layers
from ..utils.errors import ShapeError, check_choice
from ..utils.means import Mean
from ..utils.rows import corner
from ..utils.types import ArrayLike, Element, Model
from ..values.address import Key
from ..values.answers import without_answer
from ..values.axes import TOKEN_AXES
from ..values.value import LayerTensor
from .conform import as_result
from .edits import Edit
from .region import DEFAULT_DIM, Region


class MeanAblation(Edit):
    """An edit that sets each unit to its mean over the real positions of the user's batch.

    Where that batch runs in parts, the loop rehearses them. Each rehearsal stops at the first
    call whose mean is not known yet, and `settle` then makes it known.
    """

    def __init__(self, model: Model, layers: Layers, region: Region, element: Element) -> None:
        self._region = region
        self._settings = region.settings, "mean"
        self._means: dict[Key, Tensor] | None = None  # None unless a batch runs in parts
        self._totals: dict[Key, Mean] | None = None  # None unless the parts are being rehearsed
        super().__init__(model, layers, "ablate", self._with_means, "output", element)

    def _with_means(self, layer_tensor: LayerTensor) -> Tensor:
        value = infer_axes(layer_tensor)
        own = without_answer(value)
        view, axis = self._region.axis(own)
        is_by_token = view is not own or view.axes[axis] in TOKEN_AXES
        if own.tensor.shape != value.tensor.shape and is_by_token:
            raise ShapeError(
                f"The tokens of an answer have no mean of their own at layer '{value.layer}'. Set "
                '`dim` to "feature".',
                value.layer,
            )
        if view.tensor.ndim == 1:
            return self._region.replace(value, value.tensor)
        spans_parts = self._means is not None and view.axes[axis] != "row" and value.serves_rows
        means = self._means.get(value.key) if self._means and spans_parts else None
        if means is None:
            other_axes = [place for place in range(view.tensor.ndim) if place != axis]
            if spans_parts and self._totals is not None:
                self._totals.setdefault(value.key, Mean()).add(view.tensor, other_axes, view.real())
                raise StopPass
            means = Mean().add(view.tensor, other_axes, view.real()).value
        new = means[corner(view.tensor.shape)]
        return self._region.replace(value, new if view is own else value.spread(new))

    def _begin_parts(self) -> None:
        self._means = {}

    def rehearse(self) -> None:
        """Make the passes until `settle` add to the first unknown mean, and stop there."""
        self._totals = {}

    def settle(self) -> bool:
        """Keep the means that the rehearsal found, and return whether there were any."""
        assert self._means is not None and self._totals is not None
        totals, self._totals = self._totals, None
        self._means |= {key: mean.value for key, mean in totals.items()}
        return bool(totals)

    def _end_parts(self, complete: bool) -> None:
        self._means = self._totals = None


def hook_ablate(
    model: Model,
    layers: Layers,
    units: ArrayLike | None = None,
    dim: int | str = DEFAULT_DIM,
    value: ArrayLike | str = 0,
    element: Element = None,
    positions: ArrayLike | None = None,
) -> Edit:
    """Set whole layers, or some of their units, to constants or to their mean.

    Args:
        model: A module or a fastai Learner.
        layers: Addresses or globs of the layers to change, such as "layer1.0.relu#2" or "fc:input".
        units: The indices to change along `dim`, from 0. By default, all.
        dim: The axis that `units` counts along: a number, or a name such as "channel" or "feature".
            In a transformer the default, 1, holds the tokens.
        value: A number, one number for each unit, or "mean". That is each unit's mean over the real
            positions of all rows in the batch, whichever `positions` are changed.
        element: The name or position of the tensor to change in a nested value. By default, its
            first.
        positions: Where to edit: the tokens to change, counted among each row's real tokens from 0,
            or back from -1. One list serves all rows, and a list of lists has one for each row. By
            default, all tokens are changed.

    Returns:
        The edit, which lasts until it is removed or its `with` block ends.

    >>> with hook_ablate(model, "2", units=[0, 1]):
    ...     run_model(model, x)[0, :2]
    tensor([0., 0.])
    """
    if isinstance(value, str):
        check_choice(value, "value", ("mean",))
        return MeanAblation(model, layers, Region(units, dim, positions, by_unit=True), element)
    constants = as_result(value).detach().clone()
    region = Region(units, dim, positions, by_unit=constants.numel() > 1)

    def change(layer_tensor: LayerTensor) -> Tensor:
        if constants.numel() == 1:
            return region.replace(layer_tensor, constants.reshape(()))
        with_axes = infer_axes(layer_tensor)
        return region.replace(with_axes, region.along(with_axes, constants))

    edit = Edit(model, layers, "ablate", change, "output", element)
    edit._settings = region.settings, constants
    edit._minds_batches = region.positions is not None and region.positions.per_row
    return edit
