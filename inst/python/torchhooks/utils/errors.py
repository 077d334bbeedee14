"""The package's errors and warnings, and helpers for wording them."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Messages count positions the way the caller's language does.
index_origin: ContextVar[int] = ContextVar("index_origin", default=0)


class TorchhooksError(Exception):
    """Base of every error raised here. `kind` names the cause and `layer` the place."""

    kind = "general"

    def __init__(self, message: str, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer


class ArgumentError(TorchhooksError, ValueError):
    kind = "argument"


class InputError(TorchhooksError, ValueError):
    kind = "input"


class LayerError(TorchhooksError, LookupError):
    kind = "layer"


class ModelError(TorchhooksError, TypeError):
    kind = "model"


class ShapeError(TorchhooksError, RuntimeError):
    kind = "shape"


class CaptureError(TorchhooksError, RuntimeError):
    kind = "capture"


class SizeError(TorchhooksError, MemoryError):
    kind = "size"


class DryRunError(SizeError):
    """No dry run could be made, which says nothing about the model."""


class StoreError(TorchhooksError, OSError):
    kind = "store"


class StateError(TorchhooksError, RuntimeError):
    kind = "state"


class MissingPackageError(TorchhooksError, ImportError):
    kind = "missing_package"
    packages: tuple[str, ...] = ()


class TorchhooksWarning(UserWarning):
    """Every warning raised here. `kind` names the cause."""

    def __init__(self, message: str, kind: str = "general") -> None:
        super().__init__(message)
        self.kind = kind


# A host language that has warnings of its own puts its function here.
warning_sinks: list[Callable[[TorchhooksWarning], None]] = []


def warn(kind: str, message: str) -> None:
    if warning_sinks:
        warning_sinks[-1](TorchhooksWarning(message, kind))
    else:
        warnings.warn(TorchhooksWarning(message, kind), stacklevel=3)


@contextmanager
def counting_from(origin: int) -> Iterator[None]:
    token = index_origin.set(origin)
    try:
        yield
    finally:
        index_origin.reset(token)


def position(index: int) -> int:
    """A 0-based index as the caller would write it."""
    return index + index_origin.get() if index >= 0 else index


def listing(items: Iterable[object], most: int = 6, quote: str = "'") -> str:
    shown = [f"{quote}{item}{quote}" for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if isinstance(value, bool) or not whole or value < minimum:
        raise ArgumentError(
            f"`{name}` must be a whole number of at least {minimum}, not {value!r}."
        )
    return int(value)


def check_choice(value: Any, name: str, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"`{name}` must be one of {listing(choices, 12)}, not {value!r}.")
    return value


def check_function(value: Any, name: str) -> None:
    if not callable(value):
        raise ArgumentError(f"`{name}` must be a function, not {type(value).__name__}.")
