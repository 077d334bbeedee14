"""Keeping count of memory, and refusing results that would not fit."""

import os

from torch import Tensor

from .errors import SizeError


class Ledger:
    """Counts the bytes newly put into a caller's hands, for a collector that cannot see them."""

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


def default_limit() -> int:
    """A quarter of the machine's memory: a copy in doubles takes twice as much again."""
    if os.name == "nt":
        return 4_000_000_000
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4


def check_fits(size: float, limit: float | None, way_out: str) -> None:
    limit = default_limit() if limit is None else limit
    if size > limit:
        raise SizeError(
            f"The result would take {bytes_text(size)}, more than the limit of "
            f"{bytes_text(limit)} (`max_bytes`). {way_out}"
        )
