"""Passes with shortcuts: reusing what an earlier one computed, and unembedding only some tokens.

The model's own `forward` runs, and each shortcut is taken only if a dry run shows that it changes
nothing.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks.lifetime import active_watchers
from ..hooks.plain_hooks import may_be_users
from ..inputs.batch import Batch
from ..inspection.blocks import BlockStack, stack_of
from ..inspection.causality import predicting_ids
from ..inspection.dry_run import attempt
from ..inspection.facts import remembered
from ..inspection.watching import runs, watch
from ..modules.blame import hand_on
from ..modules.call_stack import forward_parameters
from ..modules.layers import walk
from ..modules.models import unwrap
from ..modules.outputs import scores_of
from ..utils.nested import map_tensors
from ..utils.private import forward_hooks
from ..utils.tensors import agree
from ..utils.types import Nested
from ..values.address import Key
from ..values.layout import Layout
from .changes import Changes
from .loop import forward
from .output import scores_by_row

Places = tuple[list[int], list[int]]  # rows of the pass, and a column in each


def without_cache(batch: Batch) -> Batch:
    """Turn the model's key-value cache off for a batch, as skipped layers would not write to it."""
    takes = "use_cache" in forward_parameters(unwrap(batch.model))
    return replace(batch, kwargs=batch.kwargs | {"use_cache": False}) if takes else batch


class _Wrapped:
    """A context in which a module's `forward` goes through `wrapper`, on this thread alone.

    The wrapper runs within the module's hooks, so that those still act on what it gives.
    """

    def __init__(self, module: nn.Module, wrapper: Callable[..., Any]) -> None:
        self._module, self._wrapper, self._original = module, wrapper, module.forward
        self._before = vars(module).get("forward")  # set on the instance, as accelerate does
        self._thread = threading.get_ident()

    def __enter__(self) -> None:
        vars(self._module)["forward"] = self

    def __exit__(self, *exception: object) -> None:
        del vars(self._module)["forward"]
        if self._before is not None:
            vars(self._module)["forward"] = self._before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._wrapper if threading.get_ident() == self._thread else hand_on
        return call(self._original, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Return the unwrapped `forward`, as a dry run's copy must run its own layers."""
        if self._before is not None:
            return copy.deepcopy(self._before, memo)
        return partial(type(self._module).forward, memo[id(self._module)])


class Passes:
    """Repeated passes over one batch, with shortcuts.

    A pass may skip its first pieces (the modules in `BlockStack.pieces`) by reusing their earlier
    outputs, and may trim the head's input to the tokens that are read. Each shortcut is taken only
    if a dry run shows that it changes nothing.
    """

    def __init__(self, batch: Batch, stack: BlockStack | None = None) -> None:
        """Find which shortcuts work. With a `stack`, this is that dry run, and takes them all."""
        self.batch = batch = without_cache(batch)
        self.stack = stack or stack_of(batch.layout)
        modules = dict(walk(batch.model))
        self._pieces = list(dict.fromkeys(unwrap(modules[path]) for path in self.stack.pieces))
        self._head = None if self.stack.head is None else unwrap(modules[self.stack.head])
        allowed = (True, True) if stack else _shortcuts(batch.layout)
        self._skips, self._trims = allowed or (False, False)
        self._skips &= batch.reader is None  # which may read a layer inside a piece
        self._outputs: list[Nested] = []  # of each piece, in the pass that kept them
        self._done = 0  # pieces so far, in the pass that is under way
        self._is_inside = False  # a piece is running, so those within it do not count
        self._before: dict[Key, int] = {}  # how many pieces were done before each kept value

    @property
    def class_count(self) -> int | None:
        """Return how many scores the head gives for each token, if there is a head."""
        return None if self._head is None else max(max(p.shape) for p in self._head.parameters())

    def pieces_before(self, key: Key) -> int:
        """Return how many pieces can be skipped on the way to a value that was kept with them."""
        return self._before.get(key, len(self._outputs)) if key.call == 0 else 0

    def _head_is_watched(self, changes: Changes | None) -> bool:
        """Return whether a hook watches the head or a module around it.

        The head must then have every token, as whoever watches it counts them.
        """
        watchers = [*active_watchers(self.batch.model), *filter(None, [changes])]
        watched = {module for watcher in watchers for module in watcher._selection.values()}
        for module in self.batch.model.modules():
            if any(map(may_be_users, forward_hooks(module).values())):
                watched.add(module)
        return any(self._head in set(module.modules()) for module in watched)

    def _piece(
        self,
        kept: Mapping[Key, Any] | None,
        skip: int,
        times: int,
        original: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Nested:
        """Run one piece, or return its kept output if it is among the first `skip`."""
        if self._is_inside:
            return hand_on(original, args, kwargs)
        if self._done < skip:
            output = map_tensors(partial(self._repeated, times), self._outputs[self._done])
        else:
            self._is_inside = True
            try:
                output = hand_on(original, args, kwargs)
            finally:
                self._is_inside = False
        if kept is not None:
            self._outputs.append(map_tensors(torch.clone, output))
            self._before = dict.fromkeys(kept, self._done) | self._before
        self._done += 1
        return output

    def _repeated(self, times: int, tensor: Tensor) -> Tensor:
        return (
            torch.cat([tensor] * times) if tensor.shape[:1] == (len(self.batch.rows),) else tensor
        )

    def run(
        self,
        places: Places | None = None,
        keep: bool = False,
        skip: int = 0,
        times: int = 1,
        changes: Changes | None = None,
    ) -> Any:
        """Return the output for `times` copies of the batch, or its scores at `places`.

        Those scores are [1, place, token]. A pass that does `keep` its pieces' outputs lets later
        ones `skip` their first pieces.
        """
        self._done = 0
        batch = self.batch
        kept = None
        if keep:
            self._outputs, self._before = [], {}
            kept = changes.values if changes else {}
        head = self._head if places and self._trims and not self._head_is_watched(changes) else None
        with ExitStack() as stack:
            for module in self._pieces if self._skips and (keep or skip) else ():
                stack.enter_context(_Wrapped(module, partial(self._piece, kept, skip, times)))
            if places and head is not None:
                stack.enter_context(_Wrapped(head, partial(_at_places, places)))
            batch = batch.repeated([*range(len(batch.rows))] * times) if times > 1 else batch.copy()
            output = (changes.forward if changes else forward)(batch.model, batch)
        if places is None:
            return output
        tensor = scores_by_row(output, batch)
        return tensor if head is not None else tensor[places][None]


def _at_places(
    places: Places, head: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the head on the hidden states at `places` alone, as if they were one row."""
    if not args:
        return hand_on(head, (), kwargs)
    hidden_states = hand_on(getitem, (args[0], tuple(places)))
    return hand_on(head, [hidden_states[None]], kwargs)


def _skipping_works(passes: Passes) -> bool:
    plain = scores_of(passes.run(keep=True))
    count = len(passes._outputs)
    twice = torch.cat([torch.atleast_1d(plain)] * 2)
    return all(agree(twice, scores_of(passes.run(times=2, skip=n))) for n in {count // 2, count})


def _trimming_works(passes: Passes) -> bool:
    if passes.stack.head is None:
        return False
    plain = scores_of(passes.run())
    places = [0, len(plain) - 1], [0, plain.shape[1] - 1]
    return agree(plain[places][None], passes.run(places))


@remembered()
def scores_follow_ids(layout: Layout) -> bool | None:
    """Return whether the output has scores for each id that it predicts from, and for no others."""
    few = layout.few_rows()
    if layout.row_dims or (predicting := predicting_ids(few)) is None:
        return False
    shape = attempt(few.model, lambda copy: scores_of(watch(few, copy)).shape)
    return None if shape is None else len(shape) == 3 and shape[:2] == predicting[1].shape


@remembered(by_weights=True)
def _shortcuts(layout: Layout) -> tuple[bool, bool] | None:
    """Return whether skipping and trimming each work, or None if the model has no dry run."""
    if layout.row_dims:  # both take the rows of every value to come first
        return False, False
    few, stack = layout.few_rows(), stack_of(layout)

    def works(test: Callable[[Passes], bool]) -> bool | None:
        return attempt(
            few.model,
            lambda copy: test(Passes(Batch(copy.model, few.args, few.kwargs, few.rows), stack)),
        )

    skips, trims = works(_skipping_works), works(_trimming_works)
    if None in (skips, trims) and not runs(few):
        return None
    return bool(skips), bool(trims)
