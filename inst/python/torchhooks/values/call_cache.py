"""`CallCache`: what one call of this package has found out about its model so far."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..modules.fingerprint import Fingerprint
from ..utils.errors import listing, warn
from ..utils.switches import setting


class CallCache:
    """A cache of facts about models, for one call of this package or one pass by the user.

    During a call the model is taken not to change, so it is checked once.
    """

    def __init__(self, is_call: bool = False) -> None:
        self.is_call = is_call
        self.answers: dict[Hashable, Any] = {}
        self.assumptions: dict[str, None] = {}  # what had to be assumed for want of a dry run
        self.edits_reached: dict[str, bool] = {}  # by layer, whether its chosen tokens were run
        self.fingerprints: dict[nn.Module, Fingerprint] = {}

    def assume(self, message: str) -> None:
        """Note an assumption, of which the user is warned when the call ends."""
        self.assumptions[message] = None


current_cache: ContextVar[CallCache | None] = ContextVar("current_cache", default=None)


@contextmanager
def one_call(is_call: bool = True) -> Iterator[None]:
    """Share one cache within the block, and warn at its end of what had to be assumed.

    The warning waits until then, since a dry run also fails where the real run is about to. Without
    `is_call`, as in training, no cache is shared and each pass makes its own.
    """
    cache = CallCache(is_call)
    with setting(current_cache, cache if is_call else None):
        yield
    if cache.assumptions:
        warn("dry_run", " ".join([*cache.assumptions, "model_facts() shows what is known."]))
    if missed := [layer for layer, reached in cache.edits_reached.items() if not reached]:
        warn(
            "silent_layer",
            f"The edit of {listing(missed)} changed nothing, as the model was not given the tokens "
            "that it chooses. A text's last token is only predicted, and never enters the model.",
        )
