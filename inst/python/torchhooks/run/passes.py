"""Passes with shortcuts: reusing what an earlier one computed, and unembedding only some tokens.

The model's own `forward` runs, and each shortcut is taken only if a dry run shows that it changes
nothing.
"""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks.lifetime import active_watchers
from ..hooks.plain_hooks import may_be_users
from ..hooks.watcher import Watcher
from ..inputs.batch import Batch, without_cache
from ..inspection.blocks import BlockStack, stack_of
from ..inspection.causality import predicting_ids
from ..inspection.dry_run import attempt, attempt_narrow
from ..inspection.facts import remembered
from ..inspection.watching import runs
from ..modules.blame import hand_on
from ..modules.copies import ModelCopy
from ..modules.heads import vocabulary_heads
from ..modules.layers import walk
from ..modules.models import unwrap
from ..modules.outputs import scores_of
from ..utils.nested import map_tensors
from ..utils.private import forward_hooks, forward_pre_hooks, has_backward_hooks, has_global_hooks
from ..utils.tensors import agree
from ..utils.types import Nested
from ..values.address import Key
from ..values.layout import Layout
from .changes import Changes
from .loop import forward
from .output import scores_by_row

Places = tuple[list[int], list[int]]  # rows of the pass, and a column in each


_FEW_LOGITS = 1 << 22  # so many are made sooner than the dry runs that would spare them


def has_many_logits(batch: Batch) -> bool:
    if (predicting := predicting_ids(batch.layout)) is None:
        return False
    widths = (head.out_features for head in vocabulary_heads(batch.model))
    return predicting[1].numel() * max(widths, default=0) >= _FEW_LOGITS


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
        """With a `stack`, this is the dry run that tests the shortcuts, and takes them all."""
        self.batch = without_cache(batch)
        self._given = stack
        self._outputs: list[Nested] = []  # of each piece, in the pass that kept them
        self._done = 0  # pieces so far, in the pass that is under way
        self._is_inside = False  # a piece is running, so those within it do not count
        self._before: dict[Key, int] = {}  # how many pieces were done before each kept value

    @cached_property
    def stack(self) -> BlockStack:
        return self._given or stack_of(self.batch.layout, is_needed=False)

    @cached_property
    def _modules(self) -> dict[str, nn.Module]:
        return dict(walk(self.batch.model))

    @cached_property
    def _head(self) -> nn.Module | None:
        return None if self.stack.head is None else unwrap(self._modules[self.stack.head])

    @cached_property
    def _allowed(self) -> tuple[bool, bool]:
        """Return whether skipping and trimming each work."""
        if self._given:
            return True, True
        # A test on one row or one token cannot show a step that has a number for each of them.
        layout = self.batch.layout
        sizes = layout.size, *(sequence.length for sequence in layout.sequences.values())
        return _shortcuts(layout, *(size == 1 for size in sizes)) or (False, False)

    def _skippable(self) -> list[nn.Module]:
        if self.batch.reader is not None or not self._allowed[0]:  # a reader may look into a piece
            return []
        return list(dict.fromkeys(unwrap(self._modules[path]) for path in self.stack.pieces))

    def trims(self, changes: Watcher | None = None, repeats: bool = False) -> bool:
        """Return whether the head is to get only the tokens that are read.

        For one pass that is worth its dry runs only if it would make many logits.
        """
        if not (repeats or self._given or has_many_logits(self.batch)) or self._head is None:
            return False
        if self._given:
            return True
        later = [unwrap(self._modules[path]) for path in self.stack.after_head]
        return not is_watched(self.batch.model, self._head, changes, later) and self._allowed[1]

    @property
    def class_count(self) -> int | None:
        """Return how many scores the head gives for each token, if there is a head."""
        return None if self._head is None else max(max(p.shape) for p in self._head.parameters())

    def pieces_before(self, key: Key) -> int:
        """Return how many pieces can be skipped on the way to a value that was kept with them."""
        return self._before.get(key, len(self._outputs)) if key.call == 0 else 0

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

    def _forward(self, batch: Batch, changes: Changes | None) -> Nested:
        return (changes.forward if changes else forward)(batch.model, batch)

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
        head = self._head if places and self.trims(changes, keep or skip > 0) else None
        with ExitStack() as stack:
            for module in self._skippable() if keep or skip else ():
                stack.enter_context(_Wrapped(module, partial(self._piece, kept, skip, times)))
            if places and head is not None:
                stack.enter_context(_Wrapped(head, partial(_at_places, places)))
            batch = batch.repeated([*range(len(batch.rows))] * times) if times > 1 else batch.copy()
            output = self._forward(batch, changes)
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


def is_watched(
    model: nn.Module, head: nn.Module, also: Watcher | None = None, later: Sequence[nn.Module] = ()
) -> bool:
    """Return whether a hook watches the head, a module around it, or one of those that run `later`.

    The head must then have every token, as whoever watches it counts them.
    """
    watchers = [*active_watchers(model), *([] if also is None else [also])]
    watched = {module for watcher in watchers for module in watcher._selection.values()}
    for module in model.modules():
        hooks = [*forward_hooks(module).values()]
        hooks += forward_pre_hooks(module).values() if module in later else ()
        if any(map(may_be_users, hooks)) or has_backward_hooks(module):
            watched.add(module)
    reached = {inner for module in watched for inner in module.modules()}
    return has_global_hooks() or not reached.isdisjoint([head, *later])


def without_logits(batch: Batch, watcher: Watcher) -> AbstractContextManager[None]:
    """Return a block for passes whose output nobody reads, in which a head scores one token."""
    passes = Passes(batch)
    if passes.trims(watcher) and passes._head is not None:
        return _Wrapped(passes._head, partial(_at_places, ([0], [0])))
    return nullcontext()


def _tested(passes: Passes, tests_skipping: bool) -> tuple[bool, bool]:
    """Return whether skipping and trimming work. The second test skips what it may."""
    plain = scores_of(passes.run(keep=tests_skipping))
    count, twice = len(passes._outputs), torch.cat([torch.atleast_1d(plain)] * 2)
    skips = tests_skipping and all(
        agree(twice, scores_of(passes.run(times=2, skip=n))) for n in {count // 2, count}
    )
    if not passes.stack.is_by_id or passes.stack.head is None or plain.ndim != 3:
        return skips, False
    places = [len(plain) - 1, 0], [plain.shape[1] - 1, 0]  # reversed, so that two are not the whole
    return skips, agree(plain[places][None], passes.run(places, skip=count * skips))


@remembered(by_weights=True)
def _shortcuts(layout: Layout, *are_single: bool) -> tuple[bool, bool] | None:
    """Return whether skipping and trimming each work, or None if the model has no dry run."""
    if layout.row_dims:  # both take the rows of every value to come first
        return False, False
    few, stack = layout.few_rows(), stack_of(layout, is_needed=False)

    def tested(stack: BlockStack, skipping: bool) -> tuple[bool, bool] | None:
        def run(copy: ModelCopy) -> tuple[bool, bool]:
            return _tested(
                Passes(Batch(copy.model, few.args, few.kwargs, few.rows), stack), skipping
            )

        return (attempt_narrow if stack.ends_plainly else attempt)(few.model, run)

    # A model may fail under one shortcut, and still take the other.
    found = tested(stack, True) or tested(stack._replace(head=None), True) or tested(stack, False)
    return found or ((False, False) if runs(few) else None)
