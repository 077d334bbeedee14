"""The handling of Ctrl-C while R and Python call each other.

A signal sets R's flag and trips Python's handler, and whichever looks first acts on it. R acts by
jumping to its own handler. A jump over Python's frames crashes it, and one out of reticulate's C++
never gives the GIL back. Python may act in the middle of restoring a model. So R's interrupts are
suspended for the length of a call, and Python acts on them, where that is safe.
"""

import ctypes
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

from ..utils import interrupts

T = TypeVar("T")

_CLEANING_UP = ("__enter__", "__exit__", "__del__")
_ERRAND_HOMES = ("inspect", "weakref", "_weakrefset", str(__package__))
_PATIENCE, _PAUSE = 0.2, 0.002  # seconds
r_thread = threading.get_ident()


class _State:
    """The interrupt flags, and where control is between R and Python."""

    process: Any = None  # its functions keep the GIL
    pending, suspended = ctypes.c_int(), ctypes.c_int()  # R's own flags, once connected
    requested = False  # taken from R, and not yet handed back
    depth = 0  # of calls in either direction
    is_held = False  # by the user's own suspendInterrupts()
    r_call: object | None = None  # stands for the R function that has control


def _take_interrupt() -> bool:
    """Take over an interrupt that is pending in R, and return whether one is waiting."""
    if _State.pending.value and not _State.is_held:
        _State.pending.value, _State.requested = 0, True
    return _State.requested


def _crossing(function: Callable[[], T], r_call: object | None) -> T:
    """Call a function across the languages' boundary, with R's interrupts suspended."""
    before = _State.suspended.value, _State.r_call
    if not _State.depth:
        _State.is_held = bool(_State.suspended.value)
    _State.suspended.value, _State.r_call = 1, r_call
    _State.depth += 1
    try:
        return function()
    finally:
        _State.depth -= 1
        _State.suspended.value, _State.r_call = before


def from_r(function: Callable[[], T]) -> T:
    """Do work for R. An interrupt is raised by the end, also if a finalizer has swallowed it."""
    try:
        return _crossing(function, None)
    finally:
        if _take_interrupt():
            _State.requested = False
            raise KeyboardInterrupt


def into_r(function: Callable[[], T]) -> T:
    return _crossing(function, object())


def leave_r() -> None:
    """Note that the user's R function has returned, so that the watchdog keeps off."""
    _State.r_call = None


def _boundary(frame: FrameType | None) -> CodeType | None:
    """Return the code of the innermost `from_r` or `into_r` on the stack, if there is one."""
    while frame is not None and frame.f_code not in (from_r.__code__, into_r.__code__):
        frame = frame.f_back
    return None if frame is None else frame.f_code


def check() -> None:
    """Raise KeyboardInterrupt if an interrupt is waiting and this is R's thread.

    When R has called a model directly, it is reticulate that hands the interrupt back to R.
    """
    if threading.get_ident() != r_thread or not (_State.pending.value or _State.requested):
        return
    if _boundary(sys._getframe()) is from_r.__code__:
        if _take_interrupt():
            raise KeyboardInterrupt
    elif _State.pending.value and not _State.suspended.value:
        _State.pending.value = 0
        raise KeyboardInterrupt


def _is_safe(frame: FrameType | None) -> bool:
    """Return whether our innermost frame may be interrupted, and no clean-up is under way."""
    while frame is not None and frame.f_code.co_name not in _CLEANING_UP:
        if frame.f_globals.get("__name__", "").startswith("torchhooks."):
            return frame.f_code in interrupts.waiting_code
        frame = frame.f_back
    return False


def _is_errand(frame: FrameType) -> bool:
    """Return whether this is a short call by reticulate or a collector.

    The errors of such calls are dropped, so R's flag must stay set.
    """
    frames = [outer for outer, _ in traceback.walk_stack(frame)]
    dunder = any(outer.f_code.co_name in ("__del__", "__getattr__") for outer in frames)
    return dunder or str(frames[-1].f_globals.get("__name__")).startswith(_ERRAND_HOMES)


def _on_signal(number: int, frame: FrameType | None) -> None:
    boundary = _boundary(frame)
    if boundary is from_r.__code__:
        if _take_interrupt() and _is_safe(frame):
            raise KeyboardInterrupt
    elif boundary is None and frame is not None and not _is_errand(frame):
        check()


def _waiting_call() -> object | None:
    return _State.r_call if _State.pending.value and not _State.is_held else None


def _let_r_act() -> None:
    """Let R act on an interrupt for a moment.

    This thread holds the GIL meanwhile, so R cannot be inside reticulate.
    """
    suspend = partial(setattr, _State.suspended, "value")
    steps = partial(suspend, 0), partial(_State.process.usleep, 2000), partial(suspend, 1)
    list(map(methodcaller("__call__"), steps))  # a loop in Python could give the GIL away


def watch_while_alive(owner: object) -> None:
    """Run a watchdog while `owner` lives, so R can interrupt a function that does not return."""
    alive = weakref.ref(owner)

    def watch() -> None:
        while alive() is not None:
            overdue = _waiting_call()
            time.sleep(_PATIENCE)
            while overdue is not None and overdue is _waiting_call():
                _let_r_act()
                time.sleep(_PAUSE)

    if _State.process is not None:
        threading.Thread(target=watch, name="torchhooks interrupts", daemon=True).start()


def connect() -> None:
    """Find R's interrupt flags, and install our signal handler.

    On Windows, reticulate's handling stays as it is, and R warns of that. There an interrupt sets
    `UserBreak` or `R_interrupts_pending`, depending on the front end, and from another thread.
    Rgui even notices the key only while R's interrupts are not suspended.
    """
    if sys.platform == "win32":
        return
    _State.process = process = ctypes.PyDLL(None)
    _State.pending = ctypes.c_int.in_dll(process, "R_interrupts_pending")
    _State.suspended = ctypes.c_int.in_dll(process, "R_interrupts_suspended")
    process.PyOS_getsig.restype = process.PyOS_setsig.restype = ctypes.c_void_p
    native = ctypes.c_void_p(process.PyOS_getsig(signal.SIGINT))  # it tells both languages
    signal.signal(signal.SIGINT, _on_signal)
    process.PyOS_setsig(signal.SIGINT, native)
    interrupts.checks.append(check)
