"""A layer's value at the rows' own tokens, in a pass that has an answer appended to each row."""

from torch import Tensor

from ..utils.errors import CaptureError
from ..utils.rows import corner
from .value import Value


def without_answer(value: Value) -> Value:
    """Return the value as the rows alone give it. At their padding it may have anything."""
    layout = value.layout
    if layout is None or layout.answer is None or not value.serves_rows:
        return value
    by_row = value.by_row
    tensor = by_row.tensor
    if by_row.hides_padding or any(t.appended and t.after for t in by_row.tokens.values()):
        raise CaptureError(
            f"At layer '{value.layer}', the tokens of the answer cannot be told from the row's.",
            value.layer,
        )
    for place, tokens in by_row.tokens.items():
        tensor = tensor.narrow(place, 0, tensor.shape[place] - tokens.appended)
    tensor = tensor[:1] if value.is_shared else value.restore(tensor)
    origin = value.origin._replace(layout=layout.without_answer, inner=None)
    return Value(origin, value.path, tensor, value.form, value.usual_row_axis)


def replaced_before_answer(value: Value, new: Tensor) -> Tensor:
    """Return the value's tensor with `new`, which has its rows first, at the rows' own tokens."""
    own = without_answer(value)
    if own is value:
        return value.from_rows(new)
    whole, real = value.by_row.tensor.clone(), own.by_row.real()
    whole[corner(own.by_row.tensor.shape)] = (
        new if real is None else new.where(real, own.by_row.tensor)
    )
    return value.from_rows(whole)
