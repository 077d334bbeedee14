"""Dry runs, which learn something about a model and leave no trace on it or its hooks.

If the copy calls a layer of the original, as a `forward` that is a closure does, it is stopped
before that layer runs. `attempt` is the one place where a model's refusal is caught, and the logger
`torchhooks` has each at debug level.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import nn

from ..modules.blame import is_models_fault, is_out_of_memory
from ..modules.call_stack import announcing, current_pass
from ..modules.copies import Itself, ModelCopy, bare_copy, narrow_copy
from ..modules.guard import exclusive
from ..modules.heads import vocabulary_heads
from ..modules.models import held_objects
from ..utils import private
from ..utils.errors import DryRunError, ModelError
from ..utils.switches import quietly, setting, unfused_attention

T = TypeVar("T")
Copier = Callable[[nn.Module], ModelCopy]

log = logging.getLogger("torchhooks")

# Set while a dry run uses the model itself: the ids of the hooks that it needs in order to work.
needed_hooks: ContextVar[set[int] | None] = ContextVar("needed_hooks", default=None)


def skips_dry_run(hook: object, made_in: set[int] | None = None) -> bool:
    """Return whether a hook sits out the dry run in progress.

    `made_in` is the value that `needed_hooks` had when the hook was made.
    """
    needed = needed_hooks.get()
    return needed is not None and needed is not made_in and id(hook) not in needed


class _Fence:
    """A global pre-hook that stops a copy from calling a layer of the original.

    A copy does that if its `forward` is a closure.
    """

    def __init__(self, model: nn.Module) -> None:
        self.crossed = False
        self._originals = set(map(id, model.modules()))
        self._thread = threading.get_ident()

    def __call__(self, module: nn.Module, args: object) -> None:
        if id(module) in self._originals and threading.get_ident() == self._thread:
            self.crossed = True
            raise ModelError("A copy of the model called a layer of the original.")


def _run_on(copy: ModelCopy, run: Callable[[ModelCopy], T]) -> T:
    # In inference mode, operators would come undecomposed.
    with torch.inference_mode(False), copy.running(), unfused_attention(), announcing(None):
        return run(copy)


def dry_run(model: nn.Module, run: Callable[[ModelCopy], T], copier: Copier = bare_copy) -> T:
    """Call `run` with a copy of the model, in eval mode and without gradients.

    A model whose copy would call the original's layers runs itself, unseen by its hooks.
    """
    # A pass that is under way does not wait, as the run that holds the model may wait for it.
    under_way = private.in_backward() or current_pass() is not None
    with nullcontext() if under_way else exclusive(model), private.outside_operator_modes():
        try:
            with torch.inference_mode(False):
                copy = copier(model)
        except RuntimeError as error:  # sharded weights, for one, have no storage to share
            raise DryRunError(f"The model could not be copied for a dry run: {error}") from error
        fence = _Fence(model)
        try:
            with nn.modules.module.register_module_forward_pre_hook(fence):
                result = _run_on(copy, run)
            if not fence.crossed:
                return result
        except Exception:  # the closure's language may have given the fence's error another type
            if not fence.crossed:
                raise
        with setting(needed_hooks, held_objects(model)):
            return _run_on(Itself(model), run)


def attempt(
    model: nn.Module, run: Callable[[ModelCopy], T], copier: Copier = bare_copy, tries: int = 2
) -> T | None:
    """Make a quiet `dry_run`, and return None if the model refuses it.

    One failure may be an accident, so it takes `tries` of them to make a refusal. A lack of memory
    is no refusal either, and nor is a fault in this package's own code.
    """
    for _ in range(tries):
        try:
            with quietly():
                return dry_run(model, run, copier)
        except Exception as error:
            if is_out_of_memory(error):
                raise DryRunError(f"A dry run of the model ran out of memory: {error}") from error
            if isinstance(error, DryRunError) or not is_models_fault(error):
                raise
            log.debug("The model refused a dry run: %r", error)
    return None


_needs_whole_head: WeakSet[nn.Module] = WeakSet()  # which only spares a run that would fail


def attempt_narrow(model: nn.Module, run: Callable[[ModelCopy], T]) -> T | None:
    """Make an `attempt` for which it does not matter how many logits there are.

    Those take much of a language model's time, and most of its memory.
    """
    if model in _needs_whole_head or not vocabulary_heads(model):
        return attempt(model, run)
    if (result := attempt(model, run, narrow_copy, tries=1)) is not None:
        return result
    if (result := attempt(model, run)) is not None:
        _needs_whole_head.add(model)
    return result
