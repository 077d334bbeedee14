"""Allocating memory, keeping count of it, and refusing results that would not fit."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .errors import SizeError

BYTES_PER_LINE = 250  # the memory that one line of a table takes in Python
_HUGE_BYTES = 1 << 22
_ALIGNMENT = 64


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    """Return an uninitialised tensor.

    Large ones come from NumPy, which asks Linux for huge pages; those are quicker to touch at
    first.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_BYTES or str(device) != "cpu":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(tuple(shape))


class MemoryCounter:
    """A count of the bytes newly handed to a caller whose garbage collector cannot see them."""

    unreported = 0

    @classmethod
    def add(cls, tensor: Tensor) -> None:
        cls.unreported += tensor.numel() * tensor.itemsize


def bytes_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _container_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and its parents, in either version."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = root.joinpath("sys/fs/cgroup", controllers, *folder.parts[1:], name)
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


@cache
def total_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the lower limit of a container or cluster job."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits(root)])


def default_limit() -> int:
    """Return a quarter of the memory, since a copy in doubles takes twice as much again."""
    return total_memory() // 4


def check_fits(size: float, limit: float | None, way_out: str) -> None:
    """Raise a SizeError that ends with the advice `way_out` if `size` bytes exceed the limit."""
    limit = default_limit() if limit is None else limit
    if size > limit:
        raise SizeError(
            f"The result would take {bytes_text(size)}, more than the limit of "
            f"{bytes_text(limit)} (`max_bytes`). {way_out}"
        )
