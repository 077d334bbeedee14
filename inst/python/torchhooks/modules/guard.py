"""Running a model without leaving a trace on it.

What passes do is undone: to its buffers, and to attributes that a later pass reads.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..utils.private import (
    CAPTURING_FLAG,
    own_buffers,
    own_modules,
    own_parameters,
    unsaved_buffers,
    version_of,
)
from ..utils.random_state import kept_random_state
from ..utils.switches import eagerly, switched

Reader = Callable[[nn.Module, str], bool]  # whether a pass reads this attribute of this module

# By module, the names of the attributes that passes write and do not read.
left_behind: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()

_ABSENT = object()
_guarded: ContextVar[tuple["ModelState", ...]] = ContextVar("guarded", default=())
_turns = threading.Condition()
_in_use: list[tuple[int, set[int]]] = []  # a thread, and the ids of the modules that it runs


def _has_values(buffer: Tensor) -> bool:
    has_none = is_lazy(buffer) or buffer.is_meta or hasattr(buffer, "fake_mode")
    return not has_none and buffer.layout == torch.strided


def _changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return the names that were added, removed or bound to another object."""
    if len(before) == len(now) and all(map(is_, before.values(), now.values())):
        return []
    names = (before.keys() | now.keys()) - {CAPTURING_FLAG}
    return sorted(name for name in names if before.get(name, _ABSENT) is not now.get(name, _ABSENT))


class _Buffer(NamedTuple):
    """A module's buffer, with the values and the version that it had at first."""

    module: nn.Module
    name: str
    tensor: Tensor
    values: Tensor
    version: int

    def is_overwritten(self, is_last_check: bool = False) -> bool:
        """Return whether the buffer was changed in place.

        Until the last check, a GPU buffer's version stands for its values, to spare a wait.
        """
        tensor = self.tensor
        is_compared = is_last_check or (tensor.is_cpu and tensor.is_floating_point())
        return version_of(tensor) != self.version or (is_compared and not tensor.equal(self.values))

    def is_replaced(self) -> bool:
        return own_buffers(self.module).get(self.name) is not self.tensor

    def is_resized_cache(self) -> bool:
        new = own_buffers(self.module).get(self.name)
        is_unsaved = self.is_replaced() and self.name in unsaved_buffers(self.module)
        return is_unsaved and new is not None and new.shape != self.values.shape


def _build_stamp(module: nn.Module) -> tuple[int, ...]:
    """Return a value that changes when a layer gets weights or further children."""
    return (
        len(own_modules(module)),
        "_initialize_hook" in vars(module),
        *map(id, own_parameters(module).values()),
    )


class ModelState:
    """A context that restores a model's buffers and attributes at its end.

    Each pass in it starts from the model's first state, unless the state `carries_over`. What a
    pass only leaves behind, such as attention weights, stays for the user to see, unless the pass
    `is_dry`.
    """

    def __init__(self, model: nn.Module, carries_over: bool = False, is_dry: bool = False) -> None:
        self.model, self._carries_over, self._is_dry = model, carries_over, is_dry
        self._modules = list(model.modules())
        self._buffers = [
            _Buffer(module, name, buffer, buffer.detach().clone(), version_of(buffer))
            for module in self._modules
            for name, buffer in own_buffers(module).items()
            if buffer is not None and _has_values(buffer)
        ]
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []  # a table, a key, what it held

    def __enter__(self) -> None:
        self._token = _guarded.set((*_guarded.get(), self))

    def __exit__(self, *exception: object) -> None:
        _guarded.reset(self._token)
        self._restore(is_last=True)

    def _restore(self, is_last: bool) -> None:
        restored = {id(table) for table, _, _ in self._replaced}
        while self._replaced:
            table, name, former = self._replaced.pop()
            if former is _ABSENT:
                table.pop(name, None)
            else:
                table.update({name: former})
        for saved in self._buffers:
            # A cache whose length is kept out of our sight would contradict its older buffer.
            if saved.is_resized_cache() and id(vars(saved.module)) not in restored:
                continue
            own_buffers(saved.module)[saved.name] = saved.tensor
            if saved.tensor.shape != saved.values.shape:
                saved.tensor.data = saved.values.clone()
            elif saved.is_overwritten(is_last):
                saved.tensor.data.copy_(saved.values)

    @contextmanager
    def one_pass(self, is_read: Reader | None) -> Iterator[None]:
        """Restore the state unless it carries over, then note what the pass changes."""
        if not self._carries_over:
            self._restore(is_last=False)
        before = {
            m: (vars(m).copy(), dict(own_modules(m).items()), _build_stamp(m))
            for m in self._modules
        }
        try:
            yield
        finally:
            for module, (attributes, children, _) in before.items():
                names = _changed(attributes, vars(module))
                # A model that has just built some of itself keeps all that goes with that.
                if names and all(
                    _build_stamp(m) == before[m][2] for m in module.modules() if m in before
                ):
                    self._note_changes(module, names, attributes, is_read)
                    now = own_modules(module)
                    self._replaced += [
                        (now, name, children[name]) for name in _changed(children, now)
                    ]

    def _note_changes(
        self, module: nn.Module, names: list[str], former: dict[str, Any], is_read: Reader | None
    ) -> None:
        """Note which of the changed attributes `names` are to be restored."""
        buffers = [saved for saved in self._buffers if saved.module is module]
        to_restore = names
        now = vars(module)
        try:
            if any(saved.is_replaced() or saved.is_overwritten() for saved in buffers):
                return
            raises_flag = any(former.get(name) is False and now.get(name) is True for name in names)
            if raises_flag and any(True for _ in module.parameters()):
                to_restore = []  # it has set its weights from its first input, as ActNorm does
                return
            read = [
                name for name in names if self._is_dry or is_read is None or is_read(module, name)
            ]
            # No dry run sees a test for None, so an attribute that was None is restored along
            # with any that are read.
            to_restore = [
                name for name in names if name in read or (read and former.get(name) is None)
            ]
            left_behind.setdefault(module, set()).update(set(names) - set(to_restore))
        finally:
            self._replaced += [(now, name, former.get(name, _ABSENT)) for name in to_restore]


def one_pass(model: nn.Module, is_read: Reader | None = None) -> AbstractContextManager[None]:
    """Return the context that each pass made by this package runs in."""
    state = next((state for state in reversed(_guarded.get()) if state.model is model), None)
    return nullcontext() if state is None else state.one_pass(is_read)


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread runs any of the model's layers through this package."""
    thread = threading.get_ident()
    modules = set(map(id, model.modules()))
    claim = thread, modules
    try:
        with _turns:
            _turns.wait_for(lambda: all(t == thread or modules.isdisjoint(m) for t, m in _in_use))
            _in_use.append(claim)
        yield
    finally:
        with _turns:
            _in_use[:] = [other for other in _in_use if other is not claim]
            _turns.notify_all()


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch the whole model's mode, then give each submodule its own back."""
    modes = [(module, module.training) for module in model.modules()]
    if all(mode == training for _, mode in modes):
        yield
        return
    # An overridden train() may do more than set the flag, so it is called both ways.
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        model.train(training)
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            if module.training != mode:
                module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad = flag


@contextmanager
def looking(model: nn.Module, grad: bool = False, **state_options: bool) -> Iterator[None]:
    """Put a model in eval mode for the block, then restore it and the random state."""
    with ExitStack() as stack:
        stack.enter_context(kept_random_state())
        stack.enter_context(ModelState(model, **state_options))
        stack.enter_context(in_mode(model, training=False))
        stack.enter_context(eagerly())
        if grad:
            stack.enter_context(torch.inference_mode(False))
            if any(isinstance(module, nn.RNNBase) for module in model.modules()):
                # cuDNN has no backward pass in eval mode.
                stack.enter_context(switched(torch.backends.cudnn, "enabled", False))
        stack.enter_context(torch.set_grad_enabled(grad))
        yield
