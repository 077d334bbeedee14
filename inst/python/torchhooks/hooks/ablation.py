"""The ways to ablate: by the mean of the batch, by constants, or within some directions."""

import torch
from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.call_stack import StopPass
from ..modules.layers import Layers
from ..utils.errors import ArgumentError, ShapeError, counted, shape_text
from ..utils.means import Mean
from ..utils.rows import corner
from ..utils.tensors import widened
from ..utils.types import ArrayLike, Element, Model
from ..values.address import Key
from ..values.answers import without_answer
from ..values.axes import TOKEN_AXES
from ..values.value import LayerTensor, Value
from .conform import as_result
from .edits import Edit
from .region import Region

_DEPENDENT = 1e-5  # a direction this near to the span of the others adds only their rounding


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


def _feature_axis(value: Value, argument: str) -> int:
    """Return the axis of the value by row that holds its features or channels."""
    axes = value.by_row.axes
    place = next((axes.index(name) for name in ("channel", "feature") if name in axes), -1)
    if axes[place] in (*TOKEN_AXES, "row", "height", "width"):
        raise ShapeError(f"Layer '{value.layer}' has no features for `{argument}`.", value.layer)
    return place % len(axes)


def constants_for(value: Value, region: Region, constants: Tensor) -> Tensor:
    """Shape a number for each unit, or a vector for each head, to broadcast against the value."""
    view, axis = region.axis(value)
    size = view.tensor.shape[axis]
    units = list(range(size)) if region.units is None else region.units
    has_vectors = view.axes[axis] == "head" and view.axes[-1] == "feature"
    if not has_vectors or constants.numel() == len(units):
        return region.along(value, constants)
    region.along(value, torch.tensor(True))  # which refuses units that are out of range
    width = view.tensor.shape[-1]
    if torch.atleast_2d(constants).shape != (len(units), width):
        raise ShapeError(
            f"`value` has shape {shape_text(constants.shape)}, but {counted(len(units), 'head')} "
            f"of '{value.layer}' need a number each, or {len(units)}x{width} as [head, feature].",
            value.layer,
        )
    vectors = constants.new_zeros(size, width)
    vectors[units] = constants
    return value.spread(vectors[None, :, None].to(value.tensor.dtype).to(value.tensor.device))


class Subspace:
    """The space that some directions span, among a layer's features or channels."""

    def __init__(self, directions: ArrayLike, region: Region) -> None:
        matrix = as_result(directions).detach().cpu().double()
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if (
            matrix.ndim != 2
            or not matrix.numel()
            or not (matrix.isfinite().all() and matrix.any(0).all())
        ):
            raise ArgumentError(
                "`direction` must be a vector, or a matrix with one in each column. None may be "
                "zero or have missing values."
            )
        basis, sizes, _ = torch.linalg.svd(matrix / matrix.norm(dim=0), full_matrices=False)
        self.basis, self._region = basis[:, sizes > _DEPENDENT * sizes[0]], region

    def replaced(self, value: Value, mean: Tensor | None) -> Tensor:
        """Return the value with its part in the subspace set to zero, or to that of `mean`."""
        axis, by_row = _feature_axis(value, "direction"), value.by_row
        if by_row.tensor.shape[axis] != len(self.basis):
            raise ShapeError(
                f"`direction` has {len(self.basis)} numbers in a column, but layer '{value.layer}' "
                f"has {by_row.tensor.shape[axis]} features. Put several directions in columns.",
                value.layer,
            )
        if self._region.units is not None:
            view, place = self._region.axis(value)
            if view.axes[place] == by_row.axes[axis] or self._region.takes_tokens_unasked(value):
                raise ArgumentError("Give `units` or a `direction` among the features, not both.")
        centred = value.tensor if mean is None else value.tensor - mean
        rows = (
            centred.expand_as(by_row.tensor)
            if value.is_shared
            else value.arrange(centred, len(by_row.tensor))
        )
        rows = widened(rows).movedim(axis, -1)
        basis = self.basis.to(rows.dtype).to(rows.device)
        return value.from_rows(by_row.tensor - (rows @ basis @ basis.T).movedim(-1, axis))
