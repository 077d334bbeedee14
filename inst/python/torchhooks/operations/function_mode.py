"""The function mode that sees operations. It is on only in the modules that were asked about."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..modules.blame import hand_on
from ..modules.call_stack import MODULE_CALL
from ..utils import private
from .attention_by_hand import Finder, Step, as_product, by_hand
from .attention_parts import AttentionWatchers, fused
from .names import ATTENTION_PARTS, FUSED, is_in_place, name_of

_MULTI_HEAD, _ITS_HEADS = "multi_head_attention_forward", 4


class Port(Protocol):
    """Where a watcher is told of one part of a module, for the length of one call."""

    part: str
    edits: bool
    routes: bool  # the model must go on with the tensor that it gives back
    order: int

    @property
    def rows(self) -> int | None: ...

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]: ...

    def end(self, value: Any) -> Any: ...

    def attends_in(self, owner: nn.Module) -> None: ...

    def refuse(self, reason: str) -> None: ...


class Observer(Protocol):
    """Of a dry run, which is told of everything. Modules are listed from the innermost."""

    def operation(self, owner: nn.Module | None, name: str, given: Any, result: Any) -> None: ...

    def attention(self, modules: list[nn.Module]) -> AttentionWatchers: ...


@dataclass(eq=False)
class Scope:
    frame: FrameType  # of the module's call
    ports: list[Port] = field(default_factory=list)
    note: Any = None  # of whoever opened it


def _module_frames() -> Iterator[tuple[FrameType, bool]]:
    """The calls in progress, from the innermost, and whether each is in its `forward`."""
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
    """Those of the calls in progress, as far out as the first that is running a hook."""
    frames = []
    for frame, in_forward in _module_frames():
        if not in_forward:
            break
        frames.append(frame)
    return frames


def _own_frame() -> FrameType | None:
    frame, in_forward = next(_module_frames(), (None, False))
    return frame if in_forward else None


class _Ports:
    """An audience."""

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
    def __init__(self, observer: Observer | None = None) -> None:
        super().__init__()
        self.scopes: list[Scope] = []
        self.observer, self.finder = observer, Finder()
        self.is_busy = False  # with an operation, during which torch has taken it off
        self.wanted: set[str] = set()
        self._heads: int | None = None  # of the MultiheadAttention that is running

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        follows = self.observer is not None or not self.wanted.isdisjoint(ATTENTION_PARTS)
        if name == _MULTI_HEAD:
            return self._inside(func, args, kwargs)
        if not (name in self.wanted or (name and follows) or self.observer):
            return hand_on(func, args, kwargs)
        self.is_busy = True
        try:
            return self._operation(name, func, args, kwargs, follows)
        finally:
            self.is_busy = False

    def _inside(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._heads = args[_ITS_HEADS]
        try:
            with self:
                return hand_on(private.without_dispatch(func), args, kwargs)
        finally:
            self._heads = None

    def _operation(self, name: str, func: Any, args: Any, kwargs: Any, follows: bool) -> Any:
        frame = _own_frame() if name in self.wanted or self.observer else None
        ports = [p for s in self.scopes if s.frame is frame for p in s.ports if p.part == name]
        # On a copy, as autograd may need the operation's own result unchanged.
        target = args[0] if any(p.routes for p in ports) and is_in_place(func, kwargs) else None
        own = args if target is None else (target.clone(), *args[1:])
        for port in ports:
            own, kwargs = port.begin(own, kwargs)
        result, attended = self._attention(name, func, own, kwargs) if follows else (None, False)
        result = result if attended else hand_on(func, own, kwargs)
        for port in ports:
            result = port.end(result)
        result = result if target is None else target.copy_(result)
        made = args[0] if name == "setitem" else result
        if follows and name and not attended and isinstance(made, Tensor):
            calls = _forward_frames() if name == "softmax" else []
            self.finder.note(Step(name, func, args, kwargs, made, calls=calls))
        if self.observer is not None:
            self.observer.operation(frame and frame.f_locals["self"], name, (args, kwargs), made)
        return result

    def _attention(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """The result, if the operation completes an attention."""
        if name == FUSED:
            query = args[0] if args else kwargs["query"]
            before = self.finder.shape_before(query)
            if query.is_nested or not (watchers := self._attention_watchers(_forward_frames())):
                return None, False
            self.finder.clear()
            is_packed = query.ndim == len(before) == 4 and before[2] == 1 < query.shape[2]
            is_packed = is_packed and before[1] == query.shape[1] * query.shape[2]
            return fused(func, args, kwargs, watchers, self._heads, is_packed), True
        product = as_product(name, args, kwargs)
        weights = product and self.finder.weights_in(product)
        if weights is None or weights.softmax is None:
            return None, False
        frames = [frame for frame in _forward_frames() if frame in weights.softmax.calls]
        last = Step(name, func, args, kwargs, hand_on(func, args, kwargs), product=product)
        if watchers := self._attention_watchers(frames):
            self.finder.clear()
        return by_hand(last, weights, watchers, self._heads) if watchers else last.result, True

    def _attention_watchers(self, frames: list[FrameType]) -> AttentionWatchers | None:
        if self.observer is not None:
            return self.observer.attention([f.f_locals["self"] for f in frames]) if frames else None
        around = [scope for scope in self.scopes if scope.frame in frames]
        ports = [port for scope in around for port in scope.ports if port.part in ATTENTION_PARTS]
        for port in ports:
            port.attends_in(frames[0].f_locals["self"])
        return _Ports(ports) if ports else None

    def drop(self, is_over: Callable[[Scope], bool]) -> None:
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
    """From a module's pre-hook. None in compiled code, which has no frames."""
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
    """From a module's hook. Returns its scope, unless another hook has closed that already."""
    frame, session = next(_module_frames(), (None,))[0], next(reversed(_thread.sessions), None)
    found = next((s for s in session.scopes if s.frame is frame), None) if session else None
    if session is not None and found is not None:
        session.drop(lambda scope: scope is found)
    return found


def drop_stale_scopes() -> None:
    """Those of calls that were broken off, after which torch runs no hook."""
    if _thread.sessions:
        running = {frame for frame, _ in _module_frames()}
        for session in reversed(list(_thread.sessions)):
            session.drop(lambda scope: scope.frame not in running)


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    session = _Session(observer)
    _thread.sessions.append(session)
    try:
        with session:
            yield
    finally:
        _thread.sessions.remove(session)
