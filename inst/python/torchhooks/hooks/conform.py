"""Giving a replacement the form of the value that it replaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.nested import children, rebuild
from ..utils.tensors import to_tensor


def tensor_like(value: Any, template: Tensor) -> Tensor:
    """Always a copy, so that a later in-place layer cannot write into the user's own."""
    if isinstance(value, Tensor):
        return value.to(template.device, template.dtype, copy=True)
    return to_tensor(value, template.dtype).to(template.device)


def conform(value: Any, template: Any) -> Any:
    """Lists, arrays and floats as the tuples, dataclasses, tensors and integers they replace."""
    members = children(template)
    if isinstance(value, list | Mapping):
        given = children(value) or {}
        if members is None or len(given) != len(members):
            loose = {key: conform(member, None) for key, member in given.items()}
            return loose if isinstance(value, Mapping) else tuple(loose.values())
        if given.keys() != members.keys():
            if isinstance(value, Mapping):
                return {key: conform(member, members.get(key)) for key, member in given.items()}
            given = dict(zip(members, given.values(), strict=True))
        return rebuild(template, {key: conform(given[key], members[key]) for key in members})
    if isinstance(template, tuple) and len(template) == 1 and isinstance(value, np.ndarray):
        return (conform(value, template[0]),)
    if isinstance(template, Tensor) and isinstance(value, np.ndarray | float | int):
        return tensor_like(value, template)
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    whole = isinstance(value, float) and value.is_integer()
    return int(value) if whole and type(template) is int else value


def as_result(value: Any) -> Tensor:
    """What a user's function returned, at the precision that it has."""
    return value if isinstance(value, Tensor) else to_tensor(np.atleast_1d(value), torch.float64)
