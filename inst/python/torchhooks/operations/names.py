"""The names that operations have in addresses."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch

ATTENTION_PARTS = ("query", "key", "value", "pattern", "heads")
FUSED = "scaled_dot_product_attention"
PRODUCTS = frozenset(("matmul", "bmm", "baddbmm", "einsum"))
RESHAPES = frozenset(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    contiguous""".split()  # noqa: SIM905
)
TURNS = frozenset(("transpose", "permute", "movedim", "swapaxes", "t"))
CASTS = frozenset(("to", "type", "type_as", "float", "double", "half", "bfloat16", "clone"))

_OPERATORS = "add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift"
_REFLECTED_OR_IN_PLACE = re.compile(f"[ri]({_OPERATORS})")
_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **{"subtract": "sub", "multiply": "mul", "floordiv": "floor_divide", "mod": "remainder"},
}
# Attributes, and what changes a tensor's description but not its numbers.
_NO_OPERATIONS = {"__get__", "__set__", "requires_grad_", "detach_", "resize_", "set_"} | {
    f"{name}_" for name in ("squeeze", "unsqueeze", "transpose", "t", "as_strided")
}
_seen_names: set[str] = set()  # every name seen so far, other libraries' operators included


@lru_cache(maxsize=4096)
def _canonical_name(python_name: str) -> str:
    if python_name in _NO_OPERATIONS:
        return ""
    name = python_name.partition(".")[0].strip("_")
    if match := _REFLECTED_OR_IN_PLACE.fullmatch(name):
        name = match[1]
    name = _SYNONYMS.get(name, name)
    _seen_names.add(name)
    return name


def name_of(function: object) -> str:
    """Return the name of a function's operation, or "" if it is no operation.

    `+`, `+=` and `torch.add` are all "add".
    """
    return _canonical_name(getattr(function, "__name__", "__get__"))


def is_in_place(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    python_name = function.__name__.partition(".")[0]  # an operator is named as in "add_.Tensor"
    if python_name.startswith("__"):
        return python_name[2] == "i" and bool(
            _REFLECTED_OR_IN_PLACE.fullmatch(python_name.strip("_"))
        )
    return python_name.endswith("_") or bool(kwargs.get("inplace"))


@cache
def known_names() -> set[str]:
    """Return the names of torch's operations, in a set that others join as they are seen."""
    for functions in torch.overrides.get_overridable_functions().values():
        for function in functions:
            name_of(function)
    for name in dir(torch):
        if callable(getattr(torch, name)) and name.islower():
            _canonical_name(name)
    return _seen_names
