"""Values on their way to R, as tagged tuples that reticulate converts without guessing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..modules.layers import ByLayer
from ..utils.errors import CaptureError
from ..utils.memory import MemoryCounter
from ..utils.nested import MAX_DEPTH, children
from ..utils.rows import unpack
from ..utils.tensors import borrow, check_has_values, shape_of
from . import arrays

_COLLECT_AFTER = 512_000_000  # bytes


@dataclass(frozen=True)
class RValue:
    """The result of an R function, kept as R made it."""

    capsule: Any


class Column:
    """Scalars of one type, which become one R vector. None is NA."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    def encoded(self) -> tuple[Any, ...]:
        present = [_scalar(value) for value in self.values if value is not None]
        return "column", present, [value is not None for value in self.values]


def _scalar(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value.replace("\0", "\u2400")  # R's strings cannot hold it, so they get its symbol
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, Path | torch.device):
        return str(value)
    return float(value) if type(value) is int else value


SCALARS = (bool, int, float, complex, str, np.generic, datetime, Path, torch.device)


class Parcel:
    """An encoder of one result, which holds its tensors until R has fetched their numbers.

    With `live`, tensors and other objects go to R as they are, and otherwise as data.
    """

    def __init__(self, live: bool) -> None:
        self._live = live
        self._tensors: dict[int, Tensor] = {}

    def pack(self, value: object) -> tuple[Any, ...]:
        """Return the encoded tree, this parcel if R has arrays to fetch, and a flag.

        The flag tells R to collect garbage. R's collector cannot see the memory behind its tensors
        and hooks, so we count it.
        """
        tree = self._encode(value, 0)
        overdue = MemoryCounter.unreported > _COLLECT_AFTER
        if overdue:
            MemoryCounter.unreported = 0
        return tree, self if self._tensors else None, overdue

    def fill(self, index: int, vector: np.ndarray) -> None:
        arrays.fill(vector, self._tensors.pop(index))

    def _array(self, tensor: Tensor) -> tuple[Any, ...]:
        check_has_values(tensor)
        index = len(self._tensors)
        self._tensors[index] = tensor
        return "array", index, arrays.r_type(tensor), [float(size) for size in shape_of(tensor)]

    def _encode(self, value: object, depth: int) -> tuple[Any, ...]:
        if depth > MAX_DEPTH:
            raise CaptureError(f"A value is nested more than {MAX_DEPTH} levels deep.")
        if value is None or isinstance(value, SCALARS):
            return "value", _scalar(value)
        if isinstance(value, Column):
            return value.encoded()
        if isinstance(value, RValue):
            return "boxed", value.capsule, self._live
        if isinstance(value, torch.Size):
            return "shape", [float(size) for size in value]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return self._array(borrow(value))
        if isinstance(value, Tensor | PackedSequence) and not self._live:
            return self._array(value if isinstance(value, Tensor) else unpack(value))
        if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter):
            MemoryCounter.add(value)
        members = value.as_dict() if isinstance(value, ByLayer) else children(value)
        if members is None or isinstance(value, PackedSequence):
            return "value", value if self._live else None
        has_names = isinstance(value, Mapping) or not all(isinstance(key, int) for key in members)
        encoded = tuple(self._encode(member, depth + 1) for member in members.values())
        return "list", encoded, [str(key) for key in members] if has_names else None
