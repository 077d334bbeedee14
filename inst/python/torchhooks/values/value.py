"""A layer's tensor with its key, the layout of its batch, and the names of its axes."""

from functools import cached_property

from torch import Tensor

from ..operations.names import ATTENTION_PARTS
from ..utils.errors import CaptureError, position, shape_text
from ..utils.nested import Path
from ..utils.tensors import laid_out_like
from .axes import Axis, Form, row_axis
from .by_row import RowValue
from .origin import Origin


class LayerTensor:
    """A tensor that is at `path` in what a layer gave or took, with nothing known of its axes."""

    def __init__(self, origin: Origin, path: Path, tensor: Tensor) -> None:
        self.origin, self.path, self.tensor = origin, path, tensor
        self.key, self.layout = origin.key, origin.layout
        self.layer = str(origin.key.site)

    def with_tensor(self, tensor: Tensor) -> "LayerTensor":
        return LayerTensor(self.origin, self.path, tensor)

    @property
    def usual_row_axis(self) -> int:
        """Return the axis on which a module of this type has its rows."""
        origin = self.origin
        if self.key.site.is_inside:
            return 0
        return row_axis(origin.module, self.path, self.tensor.ndim, origin.sequence_first)

    @property
    def has_batch_first(self) -> bool:
        rows = self.layout.size if self.layout else None
        return self.tensor.is_nested or rows is None or self.tensor.shape[:1] == (rows,)


class Value(LayerTensor):
    """A layer's tensor with the form of its axes, which `infer_axes` finds."""

    def __init__(
        self, origin: Origin, path: Path, tensor: Tensor, form: Form, expected_row_axis: int
    ) -> None:
        super().__init__(origin, path, tensor)
        self.form, self.axes = form, form.names
        self._expected_row_axis = expected_row_axis

    @property
    def is_in_doubt(self) -> bool:
        """Return whether a dry run found its rows in an unusual place, and may be mistaken.

        The dry run follows the input's first axis, and here nothing confirms that this held the
        rows.
        """
        layout, form = self.layout, self.form
        if layout is None or layout.is_announced or layout.sequences or not form.traced:
            return False
        return form.fold is not None or form.row_axis not in (None, self._expected_row_axis)

    @property
    def is_shared(self) -> bool:
        """Return whether it is one row that serves all, as the embeddings of positions are."""
        form = self.form
        return form.shared and form.row_axis is None and self.tensor.shape[:1] == (1,)

    @property
    def has_rows(self) -> bool:
        return self.form.row_axis is not None

    @property
    def serves_rows(self) -> bool:
        """Return whether it has rows or one row for all, so that `by_row` works."""
        return self.has_rows or self.is_shared

    @property
    def pairs_rows(self) -> bool:
        """Return whether it compares each row with each other, as CLIP's similarities do."""
        return [axis.name for axis in self.form.axes].count("row") > 1

    def check_has_all_rows(self) -> None:
        """Refuse a value that pairs rows, unless its pass holds the whole input."""
        if self.pairs_rows and self.layout and not self.layout.is_whole_input:
            raise CaptureError(
                f"Layer '{self.layer}' compares the rows of a batch with each other, so batches "
                "cannot be joined. Run all rows as one batch, or take another layer or `element`.",
                self.layer,
            )

    def no_rows(self, rows: int | None = None) -> CaptureError:
        """Return the error to raise when no axis is found to hold the rows."""
        rows = rows or (self.layout.size if self.layout else None)
        advice = "Say which dimension is with `batch_dim`, or leave the layer out."
        if self.key.site.part in ATTENTION_PARTS:
            advice = (
                "Attention within windows, such as Swin's, has no rows; hook_outputs() gives it."
            )
        return CaptureError(
            f"Layer '{self.layer}' gave shape {shape_text(self.tensor.shape)}, whose dimension "
            f"{position(self._expected_row_axis)} is not the batch"
            f"{f' of {rows} rows' if rows else ''}. {advice}",
            self.layer,
        )

    def arrange(self, tensor: Tensor, rows: int) -> Tensor:
        """Unfold a tensor that is laid out as this one, and put its `rows` first."""
        form, axis = self.form, self.form.row_axis
        if axis is None:
            raise self.no_rows()
        if form.squeezed and tensor.ndim == form.rank:
            return tensor[None]
        if form.fold is not None:
            tensor = tensor.unflatten(form.fold, (rows, -1) if axis == form.fold else (-1, rows))
        return tensor.movedim(axis, 0) if axis else tensor

    def restore(self, tensor: Tensor) -> Tensor:
        """Undo `arrange`."""
        form = self.form
        tensor = tensor.squeeze(0) if form.squeezed else tensor
        tensor = tensor.movedim(0, form.row_axis) if form.row_axis else tensor
        return tensor if form.fold is None else tensor.flatten(form.fold, form.fold + 1)

    def from_rows(self, by_row: Tensor) -> Tensor:
        """Turn a tensor that is laid out as `by_row` into a replacement for this one."""
        new = self.restore(by_row).to(self.tensor.dtype)
        fits = new.shape == self.tensor.shape  # or else all rows shared it
        return laid_out_like(self.tensor, new) if fits else new

    @cached_property
    def by_row(self) -> RowValue:
        """Return the same numbers unfolded and with the rows first, as a view if it can be."""
        form = self.form
        rows = (self.layout.size if self.layout else None) or 1
        if self.is_shared:
            tensor = self.tensor.expand(rows, *self.tensor.shape[1:])
            axes = form.axes[1:]
        else:
            tensor = self.arrange(self.tensor, rows)
            axes = tuple(axis for at, axis in enumerate(form.axes) if at != form.row_axis)
        return RowValue(self.origin, tensor, (Axis("row"), *axes), form.traced)

    def real(self) -> Tensor | None:
        """Return a mask that broadcasts and is false at the padding, or None if there is none."""
        if not (self.origin.has_sequences and self.serves_rows):
            return None
        real = self.by_row.real()
        return None if real is None else self.spread(real)

    def spread(self, by_row: Tensor) -> Tensor:
        """Turn a tensor that broadcasts against `by_row` into one that does against this one."""
        folded = self.form.fold is not None
        return self.restore(by_row.expand(self.by_row.tensor.shape) if folded else by_row)
