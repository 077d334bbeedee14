"""Reading a state of dense tensors from a file that may be hostile, without torch's unpickler.

Before torch 2.10, a crafted file could corrupt memory even with `weights_only` (CVE-2026-24747).
Here the pickle makes only descriptions, and tensors are built from those afterwards.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.nested import map_leaves

_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16},
    **{"BFloat16": torch.bfloat16, "Bool": torch.bool, "Byte": torch.uint8, "Char": torch.int8},
    **{"Short": torch.int16, "Int": torch.int32, "Long": torch.int64},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}


class _Storage(NamedTuple):
    """A block of numbers in the file: their type, and the name of their record."""

    dtype: torch.dtype
    key: str


class _TensorDescription:
    """The storage of a tensor that is yet to be built, and its place within that storage."""

    def __init__(
        self, storage: _Storage, offset: int, size: Sequence[int], stride: Sequence[int], *_: object
    ) -> None:
        self.storage, self.geometry = storage, (size, stride, offset)


class _Unpickler(pickle.Unpickler):
    """An unpickler that refuses everything but plain containers and descriptions of tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            # Make a new function each time, as a pickle can set attributes on what it is given.
            return lambda *args: _TensorDescription(*args)
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(
            f"it holds a {module}.{name}, which needs `trust`, or torch 2.10 or later"
        )

    def persistent_load(self, saved: tuple[Any, ...]) -> _Storage:
        return _Storage(saved[1], str(saved[2]))


def read_plain_state(path: Path) -> Any:
    """Return the state dict in a torch file, with its tensors on the CPU."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        storages: dict[_Storage, Tensor] = {}

        def build(leaf: object) -> object:
            if not isinstance(leaf, _TensorDescription):
                return leaf
            dtype, key = leaf.storage
            if leaf.storage not in storages:
                data = bytearray(archive.read(f"{root}/data/{key}"))
                flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
                storages[leaf.storage] = flat.clone()
            return storages[leaf.storage].as_strided(*leaf.geometry)  # which checks the bounds

        with archive.open(f"{root}/data.pkl") as file:
            return map_leaves(build, _Unpickler(file).load())
