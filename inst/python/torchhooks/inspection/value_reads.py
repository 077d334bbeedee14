"""Noticing when a tensor's values may steer a model's code, or its memory shape a result."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..modules.blame import hand_on
from ..operations.function_mode import observed_by
from ..utils.nested import tensors

# How a tensor's values get into Python, or into a shape, where they can steer the model.
_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "is_nonzero"),
    *("item", "tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "masked_select"),
    *("unique", "unique_consecutive", "bincount", "repeat_interleave"),
}
_READS_MEMORY = {"as_strided", "as_strided_", "as_strided_scatter", "stride", "set_", "resize_"}
# These read masks and lengths only to choose a kernel or to check them.
_HARMLESS_READERS = (
    "torch.nn.",
    "torchhooks.",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.modeling_utils",
)
_HANDING_ON = (observed_by.__module__, hand_on.__module__)  # the model's own calls


class ValueReads(TorchFunctionMode):
    """A function mode that notes what the model's own code reads of its tensors.

    `seen` is whether it read their values, and `memory` whether it used their order in memory.
    """

    seen = memory = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors(args[1]))
        if name in _READS or masked or (name == "where" and len(args) == 1 and not kwargs):
            self.seen |= _is_models_own(sys._getframe(1))
        elif name in _READS_MEMORY:
            self.memory |= _is_models_own(sys._getframe(1))
        return hand_on(func, args, kwargs)


def _is_models_own(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals.get("__name__") in _HANDING_ON:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(_HARMLESS_READERS)
