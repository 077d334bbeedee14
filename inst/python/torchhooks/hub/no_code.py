"""The ways in which transformers runs a model's own code without `trust_remote_code`."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ..core.errors import ModelError


def check_asks_for_no_code(name: str, config: Any) -> None:
    """Some versions obey a configuration that trusts itself, or that names a kernel on the hub."""
    for key, value in config.items() if isinstance(config, dict) else ():
        names_kernel = "_implementation" in key and "/" in str(value)
        if names_kernel or (key == "trust_remote_code" and value):
            raise ModelError(
                f"The configuration of '{name}' asks for code to be run ({key}: {value}), which "
                "load_model() never does."
            )
        check_asks_for_no_code(name, value)


def _absent(*args: Any, **kwargs: Any) -> None:
    raise OSError("A model's own generate function is not loaded.")


@contextmanager
def without_custom_generate(transformers: ModuleType) -> Iterator[None]:
    """Version 4 imports a folder's custom_generate/generate.py, unless it seems to be absent."""
    mixin = transformers.GenerationMixin
    own = getattr(mixin, "load_custom_generate", _absent)
    mixin.load_custom_generate = _absent
    try:
        yield
    finally:
        mixin.load_custom_generate = own
