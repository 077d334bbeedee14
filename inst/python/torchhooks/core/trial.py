"""Trial runs, which learn something about a model and leave no trace on it or its hooks."""

import logging
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from . import private
from .guard import exclusive
from .models import held_objects
from .replica import Itself, Replica, stand_in
from .stack import MODULE_CALL, current_pass

T = TypeVar("T")

log = logging.getLogger("torchhooks")

# Set while a trial runs on the model itself: the ids of the hooks that it needs in order to work.
needed_hooks: ContextVar[set[int] | None] = ContextVar("needed_hooks", default=None)


def is_deaf(hook: object, made_in: set[int] | None = None) -> bool:
    """Whether a hook must sit out the trial in progress. `made_in` is `needed_hooks` as it was."""
    needed = needed_hooks.get()
    return needed is not None and needed is not made_in and id(hook) not in needed


class _Fence:
    """Stops a copy that calls a layer of the original, as a `forward` that is a closure does."""

    def __init__(self, model: nn.Module) -> None:
        self.crossed = False
        self._originals = set(map(id, model.modules()))
        self._thread = threading.get_ident()

    def __call__(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            self.crossed = True
            raise RuntimeError("A copy of the model called a layer of the original.")


def trial(
    model: nn.Module, run: Callable[[Replica], T], copy: Callable[[nn.Module], Replica] = stand_in
) -> T:
    """`run(copy(model))`. A model that cannot be copied runs itself, unseen by its hooks."""
    # A pass that is under way does not wait, as the run that holds the model may wait for it.
    under_way = private.in_backward() or current_pass() is not None
    with nullcontext() if under_way else exclusive(model):
        fence = _Fence(model)
        try:
            with nn.modules.module.register_module_forward_pre_hook(fence):
                result = run(copy(model))
            if not fence.crossed:
                return result
        except Exception:  # the closure's language may have given the fence's error another type
            if not fence.crossed:
                raise
        token = needed_hooks.set(held_objects(model))
        try:
            return run(Itself(model))
        finally:
            needed_hooks.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """What a model says of a made-up input would only puzzle the user."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class Attempt:
    error: Exception | None = None


@contextmanager
def attempt(what: str) -> Iterator[Attempt]:
    """Note a model's refusal, which may take any form, and go on.

    An error from outside the model's call is ours, and a lack of memory is no refusal.
    """
    outcome = Attempt()
    try:
        yield outcome
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not _raised_in_model(error):
            raise
        log.debug("The model refused %s: %r", what, error)
        outcome.error = error.with_traceback(None)


def _raised_in_model(error: BaseException | None) -> bool:
    if error is None:
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(f.f_code is MODULE_CALL for f, _ in frames) or _raised_in_model(error.__cause__)


_findings: "weakref.WeakKeyDictionary[nn.Module, tuple[int, dict[Any, Any]]]"
_findings = weakref.WeakKeyDictionary()


def findings(model: nn.Module) -> dict[Any, Any]:
    """Where trials keep what they found. It is emptied when the model gets other layers."""
    structure = hash(tuple((id(module), type(module)) for module in model.modules()))
    if model not in _findings or _findings[model][0] != structure:
        _findings[model] = structure, {}
    return _findings[model][1]


def weights_version(model: nn.Module) -> int:
    """For findings that training can overturn."""
    return sum(private.version_of(p) for p in model.parameters() if not nn.parameter.is_lazy(p))
