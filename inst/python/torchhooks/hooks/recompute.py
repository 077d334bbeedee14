"""Making a checkpoint recompute a pass with the edits that the pass had."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ..core.private import open_checkpoints
from .call import Call

if TYPE_CHECKING:
    from .tap import Tap
    from .watcher import Watcher


class _Recomputation:
    """Stands in for a checkpoint's function. It belongs to the graph, and goes when that does."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.calls: dict[Tap, list[Call]] = {}
        self.edits: set[Watcher] = set()  # a tap does not keep a removed one alive

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for tap, calls in self.calls.items():
                stack.enter_context(tap.recomputing(calls))
            return self._function(*args, **kwargs)


def remember(tap: "Tap", edit: "Watcher", call: Call) -> None:
    """Leave the call with each checkpoint that it is inside."""
    for checkpoint, attribute in open_checkpoints():
        recomputation = getattr(checkpoint, attribute)
        if not isinstance(recomputation, _Recomputation):
            recomputation = _Recomputation(recomputation)
            setattr(checkpoint, attribute, recomputation)
        recomputation.calls.setdefault(tap, []).append(call)
        recomputation.edits.add(edit)
