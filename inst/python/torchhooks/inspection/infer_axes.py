"""Working out what the axes of a layer's tensor hold. This may take a dry run of the model.

Axes are named on evidence. Where no dry run can be made, the rows are taken to come first, and a
mask applies to a 3-D value that it fits.
"""

from torch import Tensor

from ..modules.models import unwrap
from ..operations.names import ATTENTION_PARTS
from ..values.axes import Axis, Form, names_by_type
from ..values.layout import Layout
from ..values.value import LayerTensor, Value
from .axis_trace import TensorId, axis_trace_of


def infer_axes(value: LayerTensor, row_axis: int | None = None) -> Value:
    """Name a tensor's axes by the module's type, else by a dry run, else by the usual order.

    A `row_axis` is the user's word, which overrides the evidence.
    """
    origin, site, rank = value.origin, value.key.site, value.tensor.ndim
    if origin.encodes is not None:  # features have the axes of the value that they describe
        own = infer_axes(LayerTensor(*origin.encodes, value.tensor), row_axis)
        return Value(origin, value.path, value.tensor, own.form, own._expected_row_axis)
    axis = value.usual_row_axis if row_axis is None else row_axis

    def with_form(form: Form) -> Value:
        return Value(origin, value.path, value.tensor, form, axis)

    if site.part in ATTENTION_PARTS:
        return with_form(_attention_form(value, row_axis))
    by_type = (None,) * rank if site.is_inside else names_by_type(origin.module, value.path, rank)
    row_fits = rank > axis and (row_axis is not None or axis > 0 or value.has_batch_first)
    if row_fits and all(by_type) and by_type[axis] == "row" and not origin.has_sequences:
        return with_form(Form.named(by_type))
    if (traced := _traced_form(value)) is not None:
        # The user's word and the module's come before a dry run's.
        has_rows_there = traced.row_axis == axis
        if row_axis is None:
            is_accepted = has_rows_there or not axis
        else:
            is_accepted = has_rows_there and traced.fold is None
        if is_accepted:
            return with_form(traced)
    names = [None if name == "row" else name for name in by_type]
    if row_fits:
        names[axis] = "row"
    return with_form(Form.named(tuple(names)))


def is_squeezed(value: LayerTensor) -> bool:
    """Return whether a tensor is a single row that has lost its row axis.

    Few tensors need a dry run to tell.
    """
    has_one_row = value.layout is not None and value.layout.size == 1
    return has_one_row and not value.has_batch_first and infer_axes(value).form.squeezed


def unsqueezed(value: LayerTensor) -> Tensor:
    """Return the tensor, with its row axis put back if the model dropped it."""
    return value.tensor[None] if is_squeezed(value) else value.tensor


def _tensor_id(value: LayerTensor) -> TensorId:
    site = value.key.site
    part = site.part if site.is_inside else value.origin.on_input
    return id(unwrap(value.origin.module)), part, value.key.call, value.path


def _attention_form(value: LayerTensor, row_axis: int | None) -> Form:
    """Return the form of a part of an attention.

    The names are certain. A dry run says whose tokens they are, and where the rows are.
    """
    last = ("query", "key") if value.key.site.part == "pattern" else ("token", "feature")
    traced = _traced_form(value)
    if traced is not None and traced.fold is None and traced.axes[0] == Axis("row"):
        ends = zip(traced.axes[2:], last, value.tensor.shape[2:], strict=True)
        axes = (_attention_axis(value.layout, *end) for end in ends)
        return traced._replace(axes=(Axis("row"), Axis("head"), *axes))
    trace = axis_trace_of(value.layout, True) if value.layout else None
    is_refuted = trace is not None and trace.saw(_tensor_id(value))
    first = "row" if row_axis == 0 or (value.has_batch_first and not is_refuted) else None
    return Form.named((first, "head", *last))


def _attention_axis(layout: Layout | None, axis: Axis, name: str, size: int) -> Axis:
    """Name one of the last two axes of a part of an attention.

    Tokens whose way was lost, as through experts, belong to the sequence of their length.
    """
    if name == "feature":
        return Axis(name)
    is_lost = not (axis.aligned or axis.thinned) if axis.sequence else axis.name != "token"
    sequences = layout.sequences if layout and is_lost else {}
    fitting = (Axis(name, path) for path, sequence in sequences.items() if sequence.length == size)
    return next(fitting, axis._replace(name=name))


def _form_in(layout: Layout, value: LayerTensor) -> Form | None:
    """Return a tensor's form in a trace of `layout`. A grid of patches needs one of its sizes."""
    inside = value.key.site.is_inside
    trace = axis_trace_of(layout, inside)
    form = trace.form(_tensor_id(value), layout) if trace else None
    has_grid = form is not None and any(axis.grid for axis in form.axes)
    if has_grid and trace and trace.input_sizes != layout.sizes:
        trace = axis_trace_of(layout, inside, *layout.sizes)
        return trace.form(_tensor_id(value), layout) if trace else None
    return form


def _traced_form(value: LayerTensor) -> Form | None:
    """Return the form that a dry run gives, if it fits the tensor's rank and number of rows."""
    layout, tensor = value.layout, value.tensor
    if layout is None or tensor.is_nested:
        return None
    form = _form_in(layout, value)
    if layout.size == 1 and (layout.row_dims or not value.has_batch_first) and layout.can_be_cut:
        of_two = _form_in(layout.sample([0, 0]), value)  # one row is no axis to follow
        if of_two and layout.row_dims and of_two.rank == tensor.ndim:
            return of_two
        if of_two and of_two.row_axis == 0 and of_two.rank == tensor.ndim + 1:
            return of_two._replace(squeezed=of_two.fold is None)
    if form is None or form.rank != tensor.ndim:
        return None
    rows, axis = layout.size or 1, form.row_axis
    if axis is None:  # in a batch of one row, a first axis of size one is as good as the rows
        alone = rows == 1 and value.has_batch_first and not form.shared
        return form._replace(axes=(Axis("row"), *form.axes[1:])) if alone else form
    if form.fold is not None:
        return None if tensor.shape[form.fold] % rows else form
    return form if tensor.shape[axis] == rows else None
