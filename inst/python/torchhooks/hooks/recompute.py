"""The means to make a checkpoint recompute a pass with the edits that the pass had.

An edit leaves its calls with the checkpoint, which puts it back for as long as it recomputes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ..utils.private import open_checkpoints
from .call import Call, Listener

# The context in which a tap edits the next calls of its layer as it edited these.
Replay = Callable[[list[Call]], AbstractContextManager[None]]


class _Recomputation:
    """A stand-in for a checkpoint's function, which replays the edits around it.

    It belongs to the graph, and goes when that does.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.calls: dict[Replay, list[Call]] = {}
        self.edits: set[Listener] = set()  # a tap does not keep a removed one alive

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for replay, calls in self.calls.items():
                stack.enter_context(replay(calls))
            return self._function(*args, **kwargs)


def remember(replay: Replay, edit: Listener, call: Call) -> None:
    """Leave the call with each checkpoint that it is inside."""
    for checkpoint, attribute in open_checkpoints():
        recomputation = getattr(checkpoint, attribute)
        if not isinstance(recomputation, _Recomputation):
            recomputation = _Recomputation(recomputation)
            setattr(checkpoint, attribute, recomputation)
        recomputation.calls.setdefault(replay, []).append(call)
        recomputation.edits.add(edit)
