"""The function mode that sees operations. It is on only in the modules that were asked about.

The call stack says whose own an operation is, so those of children and of hooks are not counted. An
in-place operation that is edited runs on a copy, and the result is written back.
`MultiheadAttention` is one call to a function mode, so its Python function is run with the mode on,
and the nested tensors of torch's encoder are padded for it.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modules.blame import hand_on
from ..modules.call_stack import MODULE_CALL
from ..utils import private
from ..utils.types import Nested
from .attention_by_hand import AttentionFinder, Step, as_product, by_hand
from .attention_parts import AttentionWatchers, fused
from .names import ATTENTION_PARTS, FUSED, is_in_place, name_of

_MULTI_HEAD = "multi_head_attention_forward"
_NUM_HEADS_PLACE = 4  # among that function's arguments


class Port(Protocol):
    """A connection that tells a watcher of one part of a module, for the length of one call."""

    part: str
    edits: bool
    routes: bool  # the model must go on with the tensor that it gives back
    order: int

    @property
    def rows(self) -> int | None: ...

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]: ...

    def end(self, value: Nested) -> Any: ...

    def attends_in(self, owner: nn.Module) -> None: ...

    def refuse(self, reason: str) -> None: ...


class Observer(Protocol):
    """A listener that is told of every operation and attention in a dry run.

    Modules are listed from the innermost.
    """

    def operation(
        self, owner: nn.Module | None, name: str, arguments: Nested, result: Nested
    ) -> None: ...

    def attention(self, modules: list[nn.Module]) -> AttentionWatchers: ...


@dataclass(eq=False)
class Scope:
    """One module call in progress, with the ports that are open in it."""

    frame: FrameType  # of the module's call
    ports: list[Port] = field(default_factory=list)
    note: Any = None  # whatever its opener needs when it closes


def _module_frames() -> Iterator[tuple[FrameType, bool]]:
    """Yield the calls in progress, innermost first, and whether each is in its `forward`."""
    frame: FrameType | None = sys._getframe(1)
    in_forward = True
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame, in_forward
            in_forward = True
        elif private.is_calling_a_hook(frame):
            in_forward = False
        frame = frame.f_back


def _forward_frames() -> list[FrameType]:
    """Return the frames of the calls in progress, up to the first that is running a hook."""
    return [frame for frame, _ in takewhile(lambda call: call[1], _module_frames())]


def _innermost_forward() -> FrameType | None:
    """Return the frame of the innermost module call, unless that is running a hook."""
    frame, in_forward = next(_module_frames(), (None, False))
    return frame if in_forward else None


class _Ports(AttentionWatchers):
    """The `AttentionWatchers` that open ports make up. Those that edit are told first."""

    def __init__(self, ports: list[Port]) -> None:
        self._ports = sorted(ports, key=lambda port: (not port.edits, port.order))
        self.rows = ports[0].rows

    def _of(self, part: str) -> list[Port]:
        return [port for port in self._ports if port.part == part]

    def wants(self, part: str) -> bool:
        return bool(self._of(part))

    def edits(self, part: str) -> bool:
        return any(port.edits for port in self._of(part))

    def tell(self, part: str, tensor: Tensor) -> Tensor | None:
        tensor = tensor.view_as(tensor)  # whose gradient is this attention's share alone
        for port in self._of(part):
            port.begin((), {})
            tensor = port.end(tensor)
        return tensor if any(port.routes for port in self._of(part)) else None

    def refuse(self, part: str, reason: str) -> None:
        for port in self._of(part):
            port.refuse(reason)


class _Session(TorchFunctionMode):
    """A function mode that passes operations to the open ports, or to a dry run's observer."""

    def __init__(self, observer: Observer | None = None) -> None:
        super().__init__()
        self.scopes: list[Scope] = []
        self.observer = observer
        self.finder = AttentionFinder()
        self.is_busy = False  # it is handling an operation, for which torch takes the mode off
        self.wanted: set[str] = set()
        self._heads: int | None = None  # of the MultiheadAttention that is running

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        follows_attention = self.observer is not None or not self.wanted.isdisjoint(ATTENTION_PARTS)
        if name == _MULTI_HEAD:
            return self._step_through(func, args, kwargs)
        if not (name in self.wanted or (name and follows_attention) or self.observer):
            return hand_on(func, args, kwargs)
        self.is_busy = True
        try:
            return self._operation(name, func, args, kwargs, follows_attention)
        finally:
            self.is_busy = False

    def _step_through(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run torch's multi-head attention with the mode on, so that its steps are seen."""
        self._heads = args[_NUM_HEADS_PLACE]
        try:
            with self:
                return hand_on(private.without_dispatch(func), args, kwargs)
        finally:
            self._heads = None

    def _operation(
        self,
        name: str,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        follows_attention: bool,
    ) -> Any:
        frame = _innermost_forward() if name in self.wanted or self.observer else None
        ports = [p for s in self.scopes if s.frame is frame for p in s.ports if p.part == name]
        # An in-place operation runs on a copy, as autograd may need its own result unchanged.
        target = args[0] if any(p.routes for p in ports) and is_in_place(func, kwargs) else None
        call_args = args if target is None else (target.clone(), *args[1:])
        for port in ports:
            call_args, kwargs = port.begin(call_args, kwargs)
        result = self._attention(name, func, call_args, kwargs) if follows_attention else None
        is_attention = result is not None
        if not is_attention:
            result = hand_on(func, call_args, kwargs)
        for port in ports:
            result = port.end(result)
        if target is not None:
            result = target.copy_(result)
        made = args[0] if name == "setitem" else result
        if follows_attention and name and not is_attention and isinstance(made, Tensor):
            calls = _forward_frames() if name == "softmax" else []
            self.finder.note(Step(name, func, args, kwargs, made, calls=calls))
        if self.observer is not None:
            owner = frame.f_locals["self"] if frame else None
            self.observer.operation(owner, name, (args, kwargs), made)
        return result

    def _attention(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Run an operation that completes an attention. For any other, return None."""
        if name == FUSED:
            query = args[0] if args else kwargs["query"]
            before = self.finder.shape_before(query)
            if query.is_nested or not (watchers := self._attention_watchers(_forward_frames())):
                return None
            self.finder.clear()
            is_packed = query.ndim == len(before) == 4 and before[2] == 1 < query.shape[2]
            is_packed = is_packed and before[1] == query.shape[1] * query.shape[2]
            return fused(func, args, kwargs, watchers, self._heads, is_packed)
        product = as_product(name, args, kwargs)
        weights = self.finder.weights_in(product) if product else None
        if weights is None or weights.softmax is None:
            return None
        frames = [frame for frame in _forward_frames() if frame in weights.softmax.calls]
        last = Step(name, func, args, kwargs, hand_on(func, args, kwargs), product=product)
        if not (watchers := self._attention_watchers(frames)):
            return last.result
        self.finder.clear()
        return by_hand(last, weights, watchers, self._heads)

    def _attention_watchers(self, frames: list[FrameType]) -> AttentionWatchers | None:
        if self.observer is not None:
            return self.observer.attention([f.f_locals["self"] for f in frames]) if frames else None
        around = [scope for scope in self.scopes if scope.frame in frames]
        ports = [port for scope in around for port in scope.ports if port.part in ATTENTION_PARTS]
        for port in ports:
            port.attends_in(frames[0].f_locals["self"])
        return _Ports(ports) if ports else None

    def drop(self, is_over: Callable[[Scope], bool]) -> None:
        """Drop the scopes that are over, and end the session once nobody is listening."""
        self.scopes = [scope for scope in self.scopes if not is_over(scope)]
        self.wanted = {port.part for scope in self.scopes for port in scope.ports}
        if not self.scopes and self.observer is None:
            _thread.sessions.remove(self)
            private.remove_function_mode(self)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[_Session] = []


_thread = _Thread()


def open_scope(port: Port) -> Scope | None:
    """Open a port for the module whose pre-hook is running, and return that call's scope.

    The result is None in compiled code, which has no frames.
    """
    drop_stale_scopes()
    frame = next(_module_frames(), (None,))[0]
    if frame is None:
        return None
    sessions = _thread.sessions
    if not sessions or sessions[-1].is_busy or sessions[-1].observer is not None:
        sessions.append(_Session().__enter__())
    session = sessions[-1]
    if not session.scopes or session.scopes[-1].frame is not frame:
        session.scopes.append(Scope(frame))
    session.scopes[-1].ports.append(port)
    session.wanted.add(port.part)
    return session.scopes[-1]


def close_scope() -> Scope | None:
    """Close and return the scope of the module whose hook is running.

    The result is None if another hook has closed it already.
    """
    if not _thread.sessions:
        return None
    session = _thread.sessions[-1]
    frame = next(_module_frames(), (None,))[0]
    closed = next((scope for scope in session.scopes if scope.frame is frame), None)
    if closed is not None:
        session.drop(lambda scope: scope is closed)
    return closed


def drop_stale_scopes() -> None:
    """Drop the scopes of calls that were broken off, after which torch runs no hook."""
    if _thread.sessions:
        running = {frame for frame, _ in _module_frames()}
        for session in reversed(list(_thread.sessions)):
            session.drop(lambda scope: scope.frame not in running)


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Tell an observer of every operation in the block."""
    session = _Session(observer)
    _thread.sessions.append(session)
    try:
        with session:
            yield
    finally:
        _thread.sessions.remove(session)
