"""Settings of the whole process, or of one context, that are changed for the length of a run."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from .errors import TorchhooksWarning
from .private import has_compiler

T = TypeVar("T")

_lock = threading.RLock()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value for the length of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def process_wide(switch: Callable[..., Iterator[None]]) -> Callable[..., AbstractContextManager]:
    """Make a context manager that threads share: the first enters it and the last leaves it."""
    users: Counter[Any] = Counter()
    entered: dict[Any, ExitStack] = {}

    @contextmanager
    def shared(*args: Any) -> Iterator[None]:
        with _lock:
            if not users[args]:
                entered[args] = ExitStack()
                entered[args].enter_context(contextmanager(switch)(*args))
            users[args] += 1
        try:
            yield
        finally:
            with _lock:
                users[args] -= 1
                if not users[args]:
                    entered.pop(args).close()

    return shared


@process_wide
def switched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of `owner` for the length of the block."""
    former = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, former)


@process_wide
def unfused_attention() -> Iterator[None]:
    """Turn off torch's fused encoder, which hides its operations and skips its submodules."""
    with ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@process_wide
def _forced_eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


def eagerly() -> AbstractContextManager[object]:
    """Bypass compiled code, which skips hooks."""
    return _forced_eager() if has_compiler() else nullcontext()


@process_wide
def quietly() -> Iterator[None]:
    """Hide a model's warnings and log messages about a made-up input.

    This package's own warnings stay on, as another thread may still need them.
    """
    actions = (
        action
        for action, text, category, *_ in warnings.filters
        if text is None and issubclass(TorchhooksWarning, category)
    )
    our_action: Any = next(actions, "default")
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        warnings.simplefilter(our_action, TorchhooksWarning)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        yield
