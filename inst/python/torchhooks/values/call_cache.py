"""What one call of this package has asked about its model so far."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..modules.fingerprint import Fingerprint
from ..utils.errors import listing, warn


class CallCache:
    """The answers of one call of this package, or of one pass that the user made.

    During a call the model is taken not to change, so it is checked once.
    """

    def __init__(self, is_call: bool = False) -> None:
        self.is_call = is_call
        self.answers: dict[Hashable, Any] = {}
        self.assumptions: dict[str, None] = {}  # what had to be assumed for want of a dry run
        self.edits_reached: dict[str, bool] = {}  # by layer, whether its chosen tokens were run
        self.fingerprints: dict[nn.Module, Fingerprint] = {}

    def assume(self, message: str) -> None:
        self.assumptions[message] = None


current_cache: ContextVar[CallCache | None] = ContextVar("current_inquiry", default=None)


@contextmanager
def one_call(is_call: bool = True) -> Iterator[None]:
    """Doubts are told at the end, since a dry run also fails where the real run is about to."""
    cache = CallCache(is_call)
    token = current_cache.set(cache if is_call else None)
    try:
        yield
    finally:
        current_cache.reset(token)
    if cache.assumptions:
        warn("dry_run", " ".join([*cache.assumptions, "model_facts() shows what is known."]))
    if missed := [layer for layer, reached in cache.edits_reached.items() if not reached]:
        warn(
            "silent_layer",
            f"The edit of {listing(missed)} changed nothing, as the model was not given the tokens "
            "that it chooses. A text's last token is only predicted, and never enters the model.",
        )
