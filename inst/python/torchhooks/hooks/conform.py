"""Conversions that give a replacement the form of the value that it replaces."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..utils.nested import children, rebuild
from ..utils.tensors import to_tensor
from ..utils.types import ArrayLike, Nested


def tensor_like(value: ArrayLike, template: Tensor) -> Tensor:
    """Copy a value into a tensor with the template's type and device.

    It is always a copy, so that a later in-place layer cannot write into the user's own.
    """
    if isinstance(value, Tensor):
        return value.to(template.dtype, copy=True).to(template.device)
    return to_tensor(value, template.dtype).to(template.device)


def conform(value: Nested, template: Nested) -> Nested:
    """Turn lists, arrays and floats into the tuples, dataclasses, tensors and ints they replace."""
    members = children(template)
    if isinstance(value, list | Mapping):
        new_members = children(value) or {}
        if members is None or len(new_members) != len(members):
            loose = {key: conform(member, None) for key, member in new_members.items()}
            return loose if isinstance(value, Mapping) else tuple(loose.values())
        if new_members.keys() != members.keys():
            if isinstance(value, Mapping):
                return {
                    key: conform(member, members.get(key)) for key, member in new_members.items()
                }
            new_members = dict(zip(members, new_members.values(), strict=True))
        return rebuild(template, {key: conform(new_members[key], members[key]) for key in members})
    if isinstance(template, tuple) and len(template) == 1 and isinstance(value, np.ndarray):
        return (conform(value, template[0]),)
    if isinstance(template, Tensor) and isinstance(value, np.ndarray | float | int):
        return tensor_like(value, template)
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and type(template) is int else value


def as_result(value: ArrayLike) -> Tensor:
    """Return what a user's function gave as a tensor, without loss of precision."""
    return value if isinstance(value, Tensor) else to_tensor(np.atleast_1d(value), torch.float64)
