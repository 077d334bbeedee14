"""`Value`: a layer's tensor with its key, the names of its axes, and the layout of its batch."""

from torch import Tensor

from ..core.errors import CaptureError, position, shape_text
from ..core.models import unwrap
from ..core.nested import Path
from ..operations.names import ATTENTION_PARTS
from ..operations.parts import laid_out_like
from . import declared
from .anatomy import Spot, anatomy_of
from .by_row import RowValue
from .declared import Names
from .form import Axis, Form
from .layout import Layout
from .origin import Origin


class Value:
    """`tensor` is at `path` in what the layer gave or took. `row_axis` overrides the evidence."""

    def __init__(
        self, origin: Origin, path: Path, tensor: Tensor, row_axis: int | None = None
    ) -> None:
        self.origin, self.path, self.tensor = origin, path, tensor
        self.key, self.layout = origin.key, origin.layout
        self.layer = str(origin.key.site)
        self._told = row_axis
        # Not cached properties: before Python 3.12 those share a lock, and a dry run may wait.
        self._form: Form | None = None
        self._by_row: RowValue | None = None

    @property
    def axes(self) -> Names:
        return self.form.names

    @property
    def form(self) -> Form:
        if self._form is None:
            self._form = self._find_form()
        return self._form

    def _find_form(self) -> Form:
        """By the module's type if that settles it, else by a dry run, else by the usual order."""
        origin, rank = self.origin, self.tensor.ndim
        if self.key.site.part in ATTENTION_PARTS:
            return self._attention_form()
        axis, inside = self._expected_row_axis, self.key.site.is_inside
        by_type = (
            (None,) * rank if inside else declared.names_by_type(origin.module, self.path, rank)
        )
        row_fits = rank > axis and (self._told is not None or axis > 0 or self._has_batch_first)
        if row_fits and all(by_type) and by_type[axis] == "row" and not origin.has_sequences:
            return Form.named(by_type)
        if (traced := self._traced_form()) is not None and self._admits(traced):
            return traced
        names = [None if name == "row" else name for name in by_type]
        if row_fits:
            names[axis] = "row"
        return Form.named(tuple(names))

    def _attention_form(self) -> Form:
        """The names are certain. A dry run says whose tokens they are, and where the rows are."""
        last = ("query", "key") if self.key.site.part == "pattern" else ("token", "feature")
        traced, anatomy = (
            self._traced_form(),
            anatomy_of(self.layout, True) if self.layout else None,
        )
        if traced is not None and traced.fold is None and traced.axes[0] == Axis("row"):
            ends = map(self._attention_axis, traced.axes[2:], last, self.tensor.shape[2:])
            return traced._replace(axes=(Axis("row"), Axis("head"), *ends))
        is_refuted = anatomy is not None and anatomy.saw(self._spot)
        first = "row" if self._told == 0 or (self._has_batch_first and not is_refuted) else None
        return Form.named((first, "head", *last))

    def _attention_axis(self, axis: Axis, name: str, size: int) -> Axis:
        """Tokens whose way was lost, as through experts, belong to the sequence of their length."""
        if name == "feature":
            return Axis(name)
        is_lost = not (axis.aligned or axis.thinned) if axis.sequence else axis.name != "token"
        sequences = self.layout.sequences if self.layout and is_lost else {}
        fitting = (Axis(name, own) for own, each in sequences.items() if each.length == size)
        return next(fitting, axis._replace(name=name))

    @property
    def _spot(self) -> Spot:
        origin, site = self.origin, self.key.site
        part = site.part if site.is_inside else origin.on_input
        return id(unwrap(origin.module)), part, self.key.call, self.path

    def _admits(self, traced: Form) -> bool:
        """The user's word and the module's come before a dry run's."""
        axis = self._expected_row_axis
        if self._told is not None:
            return traced.row_axis == axis and traced.fold is None
        return not axis or traced.row_axis == axis

    @property
    def is_in_doubt(self) -> bool:
        """Its rows have moved, if the model's input had them first, which nothing confirms."""
        layout, form = self.layout, self.form
        if layout is None or layout.is_announced or layout.sequences or not form.traced:
            return False
        return form.fold is not None or form.row_axis not in (None, self._expected_row_axis)

    @property
    def _expected_row_axis(self) -> int:
        if self._told is not None:
            return self._told
        origin = self.origin
        if self.key.site.is_inside:
            return 0
        return declared.row_axis(origin.module, self.path, self.tensor.ndim, origin.sequence_first)

    @property
    def _has_batch_first(self) -> bool:
        rows = self.layout and self.layout.size
        return self.tensor.is_nested or rows is None or self.tensor.shape[:1] == (rows,)

    def _form_in(self, layout: Layout) -> Form | None:
        inside = self.key.site.is_inside
        anatomy = anatomy_of(layout, inside)
        form = anatomy.form(self._spot, layout) if anatomy else None
        has_grid = form is not None and any(axis.grid for axis in form.axes)
        if has_grid and anatomy and anatomy.input_sizes != layout.sizes:
            anatomy = anatomy_of(layout, inside, *layout.sizes)
            return anatomy.form(self._spot, layout) if anatomy else None
        return form

    def _traced_form(self) -> Form | None:
        layout = self.layout
        if layout is None or self.tensor.is_nested:
            return None
        form = self._form_in(layout)
        if layout.size == 1 and not self._has_batch_first and layout.can_be_cut:
            of_two = self._form_in(layout.sample([0, 0]))
            if of_two and of_two.row_axis == 0 and of_two.rank == self.tensor.ndim + 1:
                return of_two._replace(squeezed=of_two.fold is None)
        if form is None or form.rank != self.tensor.ndim:
            return None
        rows, axis = layout.size or 1, form.row_axis
        if axis is None:  # in a batch of one row, a first axis of size one is as good as the rows
            alone = rows == 1 and self._has_batch_first and not form.shared
            return form._replace(axes=(Axis("row"), *form.axes[1:])) if alone else form
        if form.fold is not None:
            return None if self.tensor.shape[form.fold] % rows else form
        return form if self.tensor.shape[axis] == rows else None

    @property
    def is_shared(self) -> bool:
        """One row that serves all, as the embeddings of positions are."""
        form = self.form
        return form.shared and form.row_axis is None and self.tensor.shape[:1] == (1,)

    @property
    def is_squeezed(self) -> bool:
        """Whether it is a single row that has lost its axis."""
        has_one_row = self.layout is not None and self.layout.size == 1
        return has_one_row and not self._has_batch_first and self.form.squeezed

    @property
    def has_rows(self) -> bool:
        return self.form.row_axis is not None

    @property
    def serves_rows(self) -> bool:
        """Whether it has a `by_row`."""
        return self.has_rows or self.is_shared

    @property
    def pairs_rows(self) -> bool:
        """It compares each row of the pass with each other, as CLIP's similarities do."""
        return [axis.name for axis in self.form.axes].count("row") > 1

    def check_has_all_rows(self) -> None:
        if self.pairs_rows and self.layout and not self.layout.is_whole_input:
            raise CaptureError(
                f"Layer '{self.layer}' compares the rows of a batch with each other, so batches "
                "cannot be joined. Run all rows as one batch, or take another layer or `element`.",
                self.layer,
            )

    def no_rows(self, rows: int | None = None) -> CaptureError:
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
        """A tensor that is laid out as this one, unfolded and with its `rows` first."""
        form, axis = self.form, self.form.row_axis
        if axis is None:
            raise self.no_rows()
        if form.squeezed and tensor.ndim == form.rank:
            return tensor[None]
        if form.fold is not None:
            tensor = tensor.unflatten(form.fold, (rows, -1) if axis == form.fold else (-1, rows))
        return tensor.movedim(axis, 0) if axis else tensor

    def restore(self, tensor: Tensor) -> Tensor:
        """The reverse of `arrange`."""
        form = self.form
        tensor = tensor.squeeze(0) if form.squeezed else tensor
        tensor = tensor.movedim(0, form.row_axis) if form.row_axis else tensor
        return tensor if form.fold is None else tensor.flatten(form.fold, form.fold + 1)

    def from_rows(self, by_row: Tensor) -> Tensor:
        """A replacement for this tensor, from one that is laid out as `by_row`."""
        new = self.restore(by_row).to(self.tensor.dtype)
        fits = new.shape == self.tensor.shape  # or else all rows shared it
        return laid_out_like(self.tensor, new) if fits else new

    @property
    def by_row(self) -> RowValue:
        """Unfolded, with the rows first. It is a view where it can be."""
        if self._by_row is None:
            self._by_row = self._rows_first()
        return self._by_row

    def _rows_first(self) -> RowValue:
        form, rows = self.form, (self.layout and self.layout.size) or 1
        if self.is_shared:
            tensor, axes = self.tensor.expand(rows, *self.tensor.shape[1:]), form.axes[1:]
        else:
            tensor = self.arrange(self.tensor, rows)
            axes = tuple(axis for at, axis in enumerate(form.axes) if at != form.row_axis)
        return RowValue(self.origin, tensor, (Axis("row"), *axes), form.traced)

    def real(self) -> Tensor | None:
        """Where the tensor is no padding, shaped to broadcast; None if it has none."""
        if not (self.origin.has_sequences and self.serves_rows):
            return None
        real = self.by_row.real()
        return None if real is None else self.spread(real)

    def spread(self, by_row: Tensor) -> Tensor:
        """From a tensor that broadcasts against `by_row` to one that does against this."""
        folded = self.form.fold is not None
        return self.restore(by_row.expand(self.by_row.tensor.shape) if folded else by_row)
