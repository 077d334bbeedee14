"""Where work may be broken off, for a host language that holds interrupts back elsewhere."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

waiting_code: set[CodeType] = set()
checks: list[Callable[[], None]] = []  # each raises KeyboardInterrupt if one has been held back


def interruptible(function: F) -> F:
    """It waits for other libraries, and an exception from those at any moment leaves no mess."""
    waiting_code.add(function.__code__)
    return function


def checkpoint() -> None:
    """For each turn of a long loop."""
    for check in checks:
        check()
