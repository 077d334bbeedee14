"""`TokenMixing`, which watches a user's function to tell whether it treats each token by itself."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..modules.blame import hand_on
from ..operations.names import CASTS, RESHAPES, name_of
from ..utils.nested import tensors
from ..utils.types import Nested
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
