"""The one entry point for R. It never raises: R gets the outcome, and signals it itself."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

from ..utils import errors
from ..utils.errors import TorchhooksError, TorchhooksWarning
from ..utils.switches import setting
from . import adapters, signals
from .encode import Parcel
from .functions import RError, on_r_thread
from .results import for_r, from_r

_package = importlib.import_module("torchhooks")
leave_r = signals.leave_r
_NOISE = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ResourceWarning)


def connect(hold_warning: Callable[[str, str], None]) -> None:
    """Send our warnings to R, also those raised while R calls a model directly."""

    def sink(warning: TorchhooksWarning) -> None:
        if on_r_thread():
            signals.into_r(lambda: hold_warning(warning.kind, str(warning)))
        else:
            warnings.warn(warning, stacklevel=2)

    errors.warning_sinks.append(sink)
    signals.connect()


def _failure(error: Exception) -> dict[str, Any]:
    """Describe an error in the fields from which R makes its condition."""
    is_ours = isinstance(error, TorchhooksError)
    return {
        "kind": getattr(error, "kind", None) if is_ours else "python",
        "message": str(error) if is_ours else f"{type(error).__name__}: {error}",
        "layer": getattr(error, "layer", None) if is_ours else None,
        "packages": list(getattr(error, "packages", ())) if is_ours else [],
        "condition": error.condition if isinstance(error, RError) else None,
    }


def _run(name: str, kwargs: dict[str, Any]) -> Any:
    """Call the adapter of that name, or else the public function."""
    kwargs = {key: from_r(argument) for key, argument in kwargs.items()}
    if name in vars(adapters):
        return getattr(adapters, name)(**kwargs)
    return for_r(getattr(_package, name)(**kwargs))


def call(name: str, kwargs: dict[str, Any] | None, live: bool) -> tuple[Any, ...]:
    """Run a function for R, and return a status, the result or failure, and foreign warnings.

    Foreign warnings are those of other libraries. With `live`, tensors and other objects go to R as
    they are, and otherwise as data.
    """
    with warnings.catch_warnings(record=True) as caught, setting(errors.index_origin, 1):
        try:
            packed = signals.from_r(lambda: Parcel(live).pack(_run(name, kwargs or {})))
            outcome: tuple[str, Any] = "ok", packed
        except KeyboardInterrupt:
            outcome = "interrupt", None
        except Exception as error:
            outcome = "error", _failure(error)
    messages = dict.fromkeys(str(w.message) for w in caught if not issubclass(w.category, _NOISE))
    return *outcome, list(messages)
