"""Passes with shortcuts: reusing what an earlier one computed, and unembedding only some tokens."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
from ..inspection.dry_run import attempt
from ..inspection.facts import remembered
from ..inspection.infer_axes import unsqueezed
from ..inspection.watching import runs
from ..modules.blame import hand_on
from ..modules.call_stack import forward_parameters
from ..modules.layers import walk
from ..modules.models import unwrap
from ..modules.outputs import scores_of
from ..utils.nested import map_tensors
from ..utils.private import forward_hooks
from ..utils.tensors import agree
from ..values.address import Key
from ..values.layout import Layout
from .changes import Changes
from .loop import forward
from .output import raw_scores

Places = tuple[list[int], list[int]]  # rows of the pass, and a column in each


def without_cache(batch: Batch) -> Batch:
    """Skipped layers would not write to it."""
    takes = "use_cache" in forward_parameters(unwrap(batch.model))
    return replace(batch, kwargs=batch.kwargs | {"use_cache": False}) if takes else batch


@contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within its hooks, so that those still act on what it gives."""
    state, thread, own = vars(module), threading.get_ident(), module.forward
    before = state.get("forward")

    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return wrapper(own, args, kwargs) if is_ours else hand_on(own, args, kwargs)

    state["forward"] = _Wrapper(either, module, before)
    try:
        yield
    finally:
        state.pop("forward")
        state.update({} if before is None else {"forward": before})


class _Wrapper:
    def __init__(self, call: Callable[..., Any], module: nn.Module, before: Any) -> None:
        self._call, self._module, self._before = call, module, before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A dry run's copy of the model must run its own layers."""
        if self._before is not None:
            return copy.deepcopy(self._before, memo)
        return partial(type(self._module).forward, memo[id(self._module)])


class Passes:
    """Over one batch. Each shortcut is taken only if a dry run shows that it changes nothing."""

    def __init__(self, batch: Batch, stack: BlockStack | None = None) -> None:
        """With a `stack`, it is that dry run, and takes the shortcuts untried."""
        self.batch = batch = without_cache(batch)
        self.stack, modules = stack or stack_of(batch.layout), dict(walk(batch.model))
        self._pieces = list(dict.fromkeys(unwrap(modules[path]) for path in self.stack.pieces))
        self._head = None if self.stack.head is None else unwrap(modules[self.stack.head])
        self._skips, self._trims = (
            (True, True) if stack else _shortcuts(batch.layout) or (False, False)
        )
        self._outputs: list[Any] = []
        self._done, self._is_inside = 0, False  # pieces so far, in the pass that is under way
        self._before: dict[Key, int] = {}

    def pieces_before(self, key: Key) -> int:
        """How many can be skipped on the way to a value that was kept along with them."""
        return self._before.get(key, len(self._outputs)) if key.call == 0 else 0

    def _head_is_watched(self, changes: Changes | None) -> bool:
        """Then it must have every token, as whoever watches it counts them."""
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
        own: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        if self._is_inside:
            return hand_on(own, args, kwargs)
        if self._done < skip:
            output = map_tensors(partial(self._repeated, times), self._outputs[self._done])
        else:
            self._is_inside = True
            try:
                output = hand_on(own, args, kwargs)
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
        """The output for `times` copies of the batch; with `places`, its scores [1, place, token].

        A pass that does `keep` its pieces' outputs lets later ones `skip` their first pieces.
        """
        self._done, batch = 0, self.batch
        if keep:
            self._outputs, self._before = [], {}
        head = self._head if places and self._trims and not self._head_is_watched(changes) else None
        kept = (changes.values if changes else {}) if keep else None
        with ExitStack() as stack:
            for module in self._pieces if self._skips and (keep or skip) else ():
                stack.enter_context(_wrapped(module, partial(self._piece, kept, skip, times)))
            if head is not None:
                stack.enter_context(_wrapped(head, partial(_at_places, places)))
            batch = batch.repeated([*range(len(batch.rows))] * times) if times > 1 else batch.copy()
            output = (changes.forward if changes else forward)(batch.model, batch)
        if places is None:
            return output
        tensor = unsqueezed(raw_scores(output, batch))
        return tensor if head is not None else tensor[places][None]


def _at_places(places: Any, head: Any, args: Any, kwargs: Any) -> Any:
    return hand_on(head, [hand_on(getitem, (args[0], tuple(places)))[None]] if args else (), kwargs)


def _skipping_works(passes: Passes) -> bool:
    plain = scores_of(passes.run(keep=True))
    count, twice = len(passes._outputs), torch.cat([torch.atleast_1d(plain)] * 2)
    return all(agree(twice, scores_of(passes.run(times=2, skip=n))) for n in {count // 2, count})


def _trimming_works(passes: Passes) -> bool:
    if passes.stack.head is None:
        return False
    plain = scores_of(passes.run())
    places = [0, len(plain) - 1], [0, plain.shape[1] - 1]
    return agree(plain[places][None], passes.run(places))


@remembered(by_weights=True)
def _shortcuts(layout: Layout) -> tuple[bool, bool] | None:
    few, stack = layout.few_rows(), stack_of(layout)

    def works(test: Callable[[Passes], bool]) -> bool | None:
        return attempt(
            few.model,
            lambda copy: test(Passes(Batch(copy.model, few.args, few.kwargs, few.rows), stack)),
        )

    skips, trims = works(_skipping_works), works(_trimming_works)
    return (bool(skips), bool(trims)) if None not in (skips, trims) or runs(few) else None
