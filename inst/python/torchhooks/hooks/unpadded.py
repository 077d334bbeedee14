"""The means to keep the padding that this package adds away from users' functions.

Such a function is called on the padded batch. If it may have mixed the tokens, it is called again
for each length, on values that are cut to that many. Those keep all their rows, since the function
may have data for each row.

Running the lengths as separate passes would break such a function, of which a hand-written patching
hook is an example.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..modules.blame import hand_on, is_out_of_memory
from ..operations.names import CASTS, RESHAPES, name_of
from ..utils.errors import ShapeError, warn
from ..utils.nested import Path, set_at, tensors
from ..utils.tensors import agree, is_followable, laid_out_like
from ..utils.types import Nested
from ..values.layout import Layout
from ..values.value import Value
from .call import current_layer

# These leave the tokens apart as long as their result still has the axis of tokens.
_BY_TOKEN = {
    *CASTS,
    *RESHAPES,
    *("getitem", "setitem", "where", "masked_fill"),
    *("fill", "zero", "copy", "zeros_like", "dropout"),
    *("linear", "matmul", "layer_norm", "sum", "mean", "norm", "amax", "amin", "std", "var"),
    *("retain_grad", "register_hook", "dim", "is_floating_point"),
}


def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


class TokenMixing(TorchFunctionMode):
    """A mode that notices when the code under it may mix the tokens of padded values.

    `seen` becomes true unless every operation on those values is known to keep the tokens apart.
    """

    def __init__(self, padded: Iterable[Value]) -> None:
        super().__init__()
        self.seen = False
        self._layer = current_layer.get()
        self._sizes: set[int] = set()  # that an axis of tokens has, alone or folded with the rows
        for value in padded:
            lengths = [value.by_row.tensor.shape[axis] for axis in value.by_row.tokens]
            self._sizes |= {n * rows for n in lengths for rows in (1, len(value.by_row.tensor))}

    def _token_axes(self, value: Nested) -> int:
        """Return the most axes of a token axis's size that any tensor in the value has."""
        shapes = (() if tensor.is_nested else tensor.shape for tensor in tensors(value))
        return max((sum(size in self._sizes for size in shape) for shape in shapes), default=0)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = hand_on(func, args, kwargs)
        name = name_of(func)
        is_nested_hook = current_layer.get() != self._layer
        if self.seen or is_nested_hook:
            return result
        axes_before = self._token_axes((args, kwargs))
        if not axes_before:
            return result
        if not name or name in ("size", "numel"):  # it may count the tokens, or turn their axis
            is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("torchhooks.")
            self.seen = not is_ours and (
                bool(name) or isinstance(result, torch.Size | torch.Tensor)
            )
        else:
            made = args[0][args[1]] if name == "setitem" else result
            has_lost_tokens = bool(tensors(made)) and self._token_axes(made) < axes_before
            self.seen = has_lost_tokens or not (name in _BY_TOKEN or _is_pointwise(name))
        return result


def has_our_padding(layout: Layout | None) -> bool:
    """Return whether a pass has padding that this package added, rather than the user."""
    if layout is None or not layout.labels.has_our_padding:
        return False
    return any(sequence.is_padded for sequence in layout.sequences.values())


def _rows_by_length(layout: Layout) -> list[list[int]]:
    masks = torch.cat([sequence.real for sequence in layout.sequences.values()], 1).cpu().numpy()
    groups: dict[bytes, list[int]] = {}
    for row, mask in enumerate(masks):
        groups.setdefault(mask.tobytes(), []).append(row)
    return [groups[mask] for mask in sorted(groups, key=sum)]  # the longest come last


def padded_among(values: dict[Path, Value]) -> dict[Path, Value]:
    """Return those of the values that have padding in known places."""
    return {p: v for p, v in values.items() if is_followable(v.tensor) and v.real() is not None}


def _cut(value: Value, row: int) -> Tensor:
    """Return the value's tensor with only those tokens that are real in one row."""
    tensor = value.tensor
    by_row = tensor if value.is_shared else value.arrange(tensor, len(value.by_row.tensor))
    return value.restore(value.by_row.at_tokens_of(row, by_row))


def spliced(value: Value, whole: Tensor, part: Tensor, rows: list[int]) -> Tensor:
    """Return `whole`, laid out as the value, with the real positions of some rows from `part`."""
    if not (is_followable(whole) and value.has_rows):
        return whole
    if whole.shape != value.tensor.shape or part.shape != _cut(value, rows[0]).shape:
        raise ShapeError("its result has another shape than its input")
    size, real = len(value.by_row.tensor), value.by_row.real()
    target, source = (value.arrange(tensor, size) for tensor in (whole, part))
    chosen = torch.zeros((size, *[1] * (target.ndim - 1)), dtype=torch.bool, device=whole.device)
    chosen[rows] = True
    joined = target.masked_scatter(chosen if real is None else chosen & real, source[rows])
    return laid_out_like(whole, value.restore(joined))


def by_length(
    what: str,
    whole: Nested,
    padded: dict[Path, Value],
    function: Callable[[Any, list[int]], Any],
    merge: Callable[[Any, Any, list[int]], Any],
    first: Nested,
) -> Nested:
    """Mend the `first` result of a function: `merge` takes in what it gives for each length.

    `whole` is the function's argument, and `padded` has those of its tensors that have padding.
    `what` names the function in a warning.
    """
    layout = next((value.layout for value in padded.values()), None)
    if layout is None:
        return first

    def call(rows: list[int], change: Callable[[Value], Tensor]) -> Any:
        changed = whole
        for path, value in padded.items():
            changed = set_at(changed, path, change(value))
        return function(changed, rows)

    def agrees(one: Nested, other: Nested) -> bool:
        masks: Any = {value.tensor.shape: value.real() for value in padded.values()}
        pairs = zip(tensors(one), tensors(other), strict=False)
        return all(agree(*(t * masks.get(t.shape, 1) for t in pair)) for pair in pairs)

    mended = first
    all_rows = list(range(len(layout.rows)))
    try:
        for rows in _rows_by_length(layout):
            part = call(rows, partial(_cut, row=rows[0]))
            mended = merge(mended, part, rows)
        is_uncut = all(
            _cut(value, rows[0]).shape == value.tensor.shape for value in padded.values()
        )
        if not is_uncut or agrees(first, part):
            return mended
        problem = "gives another result each time, and may mix the tokens of a row"
    except Exception as error:  # it was written for the padded shape, and may know of the padding
        if is_out_of_memory(error):
            raise
        if agrees(*(call(all_rows, partial(_filled, filling)) for filling in (0, 1000))):
            return first
        problem = f"reads the padding of shorter texts, and fails without it ({error})"
    warn("padding", f"{what} {problem}. So a row may depend on its padding. Use `batch_size = 1`.")
    return first


def _filled(filling: float, value: Value) -> Tensor:
    """Return the value's tensor with `filling` in the place of its padding."""
    tensor, real = value.tensor, value.real()
    return tensor if real is None or not tensor.is_floating_point() else tensor.where(real, filling)
