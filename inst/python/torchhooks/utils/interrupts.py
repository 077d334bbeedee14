"""Places where work may be broken off, for a host language that otherwise delays interrupts."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

waiting_code: set[CodeType] = set()
checks: list[Callable[[], None]] = []  # each raises KeyboardInterrupt if one has been held back


def interruptible(function: F) -> F:
    """Mark a function that may be interrupted at any moment.

    Such a function waits for other libraries, and an exception from those leaves no mess.
    """
    waiting_code.add(function.__code__)
    return function


def checkpoint() -> None:
    """Raise any interrupt that was held back. Call this at each turn of a long loop."""
    for check in checks:
        check()
