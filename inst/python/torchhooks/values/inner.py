"""Telling a dry run of the operations and attention in a model, numbered as addresses are."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..core.models import unwrap

# A module, the part of it, the number of the call, and the value.
InnerListener = Callable[[nn.Module, str, int, Any], None]


class Numbering:
    """An observer, and the audience of each attention. It has every part of every module."""

    def __init__(self, rows: int | None, listener: InnerListener) -> None:
        self.rows, self._listener = rows, listener
        self._counts: Counter[tuple[int, str]] = Counter()
        self._around: list[nn.Module] = []

    def _note(self, module: nn.Module, part: str, value: Any) -> None:
        key = id(unwrap(module)), part
        self._counts[key] += 1
        self._listener(module, part, self._counts[key] - 1, value)

    def operation(self, owner: nn.Module | None, name: str, given: Any, result: Any) -> None:
        if owner is not None and name:
            self._note(owner, name, result)

    def attention(self, modules: list[nn.Module]) -> "Numbering":
        self._around = modules
        return self

    def wants(self, part: str) -> bool:
        return True

    def edits(self, part: str) -> bool:
        return False

    def tell(self, part: str, tensor: Tensor) -> None:
        for module in self._around:
            self._note(module, part, tensor)

    def refuse(self, part: str, reason: str) -> None:
        """Whoever asks for it will be told."""
