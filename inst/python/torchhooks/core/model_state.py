"""Undoing what passes do to a model: to its buffers, and to attributes that a later pass reads."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .private import CAPTURING_FLAG, own_buffers, own_modules, version_of

# Of some attributes, each given by its module and name, those that the model reads.
Reader = Callable[[list[tuple[nn.Module, str]]], list[tuple[nn.Module, str]]]

_ABSENT = object()
_guarded: ContextVar[tuple["ModelState", ...]] = ContextVar("guarded", default=())


def _has_values(buffer: Tensor) -> bool:
    has_none = is_lazy(buffer) or buffer.is_meta or hasattr(buffer, "fake_mode")
    return not has_none and buffer.layout == torch.strided


def _changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    if len(before) == len(now) and all(map(is_, before.values(), now.values())):
        return []
    names = (before.keys() | now.keys()) - {CAPTURING_FLAG}
    return sorted(name for name in names if before.get(name, _ABSENT) is not now.get(name, _ABSENT))


class ModelState:
    """In its block, each pass starts from the model's first state, unless that `carries_over`.

    What a pass only leaves behind, such as attention weights, stays for the user to see, unless the
    pass `is_dry`.
    """

    def __init__(self, model: nn.Module, carries_over: bool = False, is_dry: bool = False) -> None:
        self.model, self._carries_over, self._is_dry = model, carries_over, is_dry
        self._modules = list(model.modules())
        self._buffers = [
            (own_buffers(module), name, buffer, buffer.detach().clone(), version_of(buffer))
            for module in self._modules
            for name, buffer in own_buffers(module).items()
            if buffer is not None and _has_values(buffer)
        ]
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # a table, a key, what it held

    def __enter__(self) -> None:
        self._token = _guarded.set((*_guarded.get(), self))

    def __exit__(self, *exception: object) -> None:
        _guarded.reset(self._token)
        self._restore(compares_values=True)

    def _restore(self, compares_values: bool) -> None:
        """Between passes, a GPU buffer's version stands for its values, to spare a wait."""
        while self._replaced:
            table, name, former = self._replaced.pop()
            table.pop(name, None) if former is _ABSENT else table.update({name: former})
        for table, name, buffer, value, version in self._buffers:
            table[name] = buffer
            is_compared = compares_values or (buffer.is_cpu and buffer.is_floating_point())
            if buffer.shape != value.shape:
                buffer.data = value.clone()
            elif version_of(buffer) != version or (is_compared and not buffer.equal(value)):
                buffer.data.copy_(value)

    @contextmanager
    def one_pass(self, read_among: Reader) -> Iterator[None]:
        if not self._carries_over:
            self._restore(compares_values=False)
        before = [(m, vars(m).copy(), dict(own_modules(m).items())) for m in self._modules]
        try:
            yield
        finally:
            self._note_changes(before, list if self._is_dry else read_among)

    def _note_changes(self, before: list[tuple[nn.Module, Any, Any]], read_among: Reader) -> None:
        written: dict[tuple[nn.Module, str], Any] = {}
        for module, attributes, children in before:
            names, now = _changed(attributes, vars(module)), own_modules(module)
            # A layer that has just made its weights keeps them, with all that goes with them.
            is_lazy_layer = "_initialize_hook" in attributes or len(now) > len(children)
            if names and not is_lazy_layer:
                written |= {(module, name): attributes.get(name, _ABSENT) for name in names}
                self._replaced += [(now, name, children[name]) for name in _changed(children, now)]
        read = list(written)
        try:
            read = read and read_among(read)
        finally:
            self._replaced += [(vars(module), name, written[module, name]) for module, name in read]


def one_pass(model: nn.Module, read_among: Reader = list) -> AbstractContextManager[None]:
    """The context of each pass that this package makes."""
    state = next((state for state in reversed(_guarded.get()) if state.model is model), None)
    return nullcontext() if state is None else state.one_pass(read_among)
