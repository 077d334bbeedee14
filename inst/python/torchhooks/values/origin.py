"""`Origin`: the call that a value came from, and what the calls around it say."""

from typing import NamedTuple

from torch import nn

from ..modules.call_stack import CallArguments
from ..modules.models import unwrap
from ..utils.nested import Path
from .address import Key
from .axes import says_batch_first
from .layout import Layout
from .sequences import Sequence, mentions_tokens, sequences_in, starts_afresh


class Origin(NamedTuple):
    """The call that a value came from. Without a layout, its rows are taken to come first."""

    key: Key
    module: nn.Module
    layout: Layout | None
    on_input: bool = False  # the value is what the layer took, not what it gave
    sequence_first: bool = False
    inner: tuple[Sequence, ...] | None = None  # of the nearest call inside the model that has any
    encodes: tuple["Origin", Path] | None = None  # for features, the value that they describe

    def within(self, calls: list[CallArguments]) -> "Origin":
        """Return a copy with what the enclosing `calls`, innermost first, say of the value."""
        orders = (says_batch_first(unwrap(call.module)) for call in calls)
        batch_first = next((order for order in orders if order is not None), True)
        return self._replace(sequence_first=not batch_first, inner=self._nearest_sequences(calls))

    def _nearest_sequences(self, calls: list[CallArguments]) -> tuple[Sequence, ...] | None:
        """Return the sequences of the nearest enclosing call inside the model that has any.

        Ids that were only handed down from an outer call, without a mask, do not count. The result
        is empty if the outer masks do not apply here, and None if no call says anything.
        """
        for place, call in enumerate(calls):
            if self.layout is not None and unwrap(call.module) is self.layout.model:
                break
            inputs = call.inputs
            sequences = tuple(sequences_in(inputs).values()) if mentions_tokens(inputs) else ()
            if sequences:
                ids = inputs.get("input_ids")
                handed_down = any(c.inputs.get("input_ids") is ids for c in calls[place + 1 :])
                if any(sequence.stated for sequence in sequences) or not handed_down:
                    return sequences
            elif starts_afresh(inputs):
                return ()
        return None

    @property
    def has_sequences(self) -> bool:
        return bool(self.inner or (self.layout and self.layout.sequences))
