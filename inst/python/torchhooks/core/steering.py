"""Noticing when a tensor's values may steer a model's Python code."""

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .nested import tensors

# How a tensor's values get into Python, or into a shape, where they can steer the model.
_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "is_nonzero"),
    *("item", "tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "masked_select"),
    *("unique", "unique_consecutive", "bincount", "repeat_interleave"),
}
# These read masks and lengths only to choose a kernel or to check them.
_HARMLESS_READERS = (
    "torch.nn.",
    "torchhooks.",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.modeling_utils",
)


class ValueReads(TorchFunctionMode):
    """`seen` says whether any was read while the mode was on."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        masked = name == "__getitem__" and any(t.dtype == torch.bool for t in tensors(args[1]))
        if name in _READS or masked or (name == "where" and len(args) == 1 and not kwargs):
            reader = sys._getframe(1).f_globals.get("__name__", "")
            self.seen |= not reader.startswith(_HARMLESS_READERS)
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)
