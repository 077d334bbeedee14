"""The package's errors and warnings, and helpers for wording them."""

import numbers
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

# Messages count positions the way the caller's language does.
index_origin: ContextVar[int] = ContextVar("index_origin", default=0)


class TorchhooksError(Exception):
    """The base class of every error that this package raises.

    Args:
        message: What went wrong.
        layer: The layer at fault, if there is one.

    Attributes:
        kind: A name for the cause, such as "shape". Each subclass has its own.
        layer: The layer at fault, or None.
    """

    kind = "general"

    def __init__(self, message: str, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer


class ArgumentError(TorchhooksError, ValueError):
    """An error for an argument whose value or type is not allowed."""

    kind = "argument"


class InputError(TorchhooksError, ValueError):
    """An error for data that cannot be read, converted or given to the model."""

    kind = "input"


class LayerError(TorchhooksError, LookupError):
    """An error for a layer name or selection that does not fit the model or the call."""

    kind = "layer"


class ModelError(TorchhooksError, TypeError):
    """An error for something that is no model, or a model of a kind that the call cannot use."""

    kind = "model"


class ShapeError(TorchhooksError, RuntimeError):
    """An error for a tensor of the wrong shape, or a layer that failed on its input."""

    kind = "shape"


class CaptureError(TorchhooksError, RuntimeError):
    """An error for a layer's value that cannot be read as asked."""

    kind = "capture"


class SizeError(TorchhooksError, MemoryError):
    """An error for a result or a pass that would take too much memory."""

    kind = "size"


class DryRunError(SizeError):
    """An error for a dry run that could not be made, which says nothing about the model."""


class StoreError(TorchhooksError, OSError):
    """An error for a file or folder that cannot be written or read back."""

    kind = "store"


class StateError(TorchhooksError, RuntimeError):
    """An error for a snapshot or a move to a device that cannot be made or applied."""

    kind = "state"


class MissingPackageError(TorchhooksError, ImportError):
    """An error for an optional package that is needed but missing.

    Attributes:
        packages: The names of the packages to install.
    """

    kind = "missing_package"
    packages: tuple[str, ...] = ()


class TorchhooksWarning(UserWarning):
    """The class of every warning that this package gives.

    Args:
        message: What the user should know.
        kind: A name for the cause, such as "dry_run". It is kept as an attribute.
    """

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


def position(index: int) -> int:
    """Return a 0-based index as the caller's language would write it."""
    return index + index_origin.get() if index >= 0 else index


def listing(items: Iterable[object], most: int = 6, quote: str = "'") -> str:
    """Join the first `most` items for a message, and say how many more there are."""
    shown = [f"{quote}{item}{quote}" for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "2 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if isinstance(value, bool) or not whole or value < minimum:
        raise ArgumentError(
            f"`{name}` must be a whole number of at least {minimum}, not {value!r}."
        )
    return int(value)


def check_choice(value: object, name: str, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"`{name}` must be one of {listing(choices, 12)}, not {value!r}.")
    return value


def check_are_no_layers(function: str, **flags: object) -> None:
    """Refuse layers' names in the place of a flag, where they would count as true."""
    for name, value in flags.items():
        if isinstance(value, str | list | tuple):
            raise ArgumentError(
                f"`{name}` must be True or False, not {value!r}. To choose layers, write "
                f"{function}(model, layers={value!r})."
            )


def check_function(value: object, name: str) -> None:
    if not callable(value):
        raise ArgumentError(f"`{name}` must be a function, not {type(value).__name__}.")
