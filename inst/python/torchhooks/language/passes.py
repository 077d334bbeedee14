"""Passes with shortcuts: reusing what an earlier one computed, and unembedding only some tokens."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import ShapeError
from ..core.layers import walk
from ..core.models import unwrap
from ..core.nested import map_tensors
from ..core.stack import forward_parameters
from ..core.tensors import agree
from ..hooks.lifetime import active_watchers, unobserved
from ..inputs.batch import Batch
from ..run.loop import forward
from ..run.losses import scores_of
from .stack import few_rows, stack_of

Places = tuple[list[int], list[int]]  # rows of the pass, and a column in each
Forward = Callable[[nn.Module, Batch], Any]


def without_cache(batch: Batch) -> Batch:
    """Skipped layers would not write to it."""
    takes = "use_cache" in forward_parameters(unwrap(batch.model))
    return replace(batch, kwargs=batch.kwargs | {"use_cache": False}) if takes else batch


def tiled(batch: Batch, times: int) -> Batch:
    if times == 1:
        return batch.copy()
    many = batch.layout.sample(list(range(len(batch.rows))) * times)
    return Batch(batch.model, many.args, many.kwargs, many.rows)


@contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within its hooks, so that those still act on what it gives."""
    state, thread, own = vars(module), threading.get_ident(), module.forward
    before = state.get("forward")

    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return wrapper(own, args, kwargs) if is_ours else own(*args, **kwargs)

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
        """A trial's copy of the model must run its own layers."""
        if self._before is not None:
            return copy.deepcopy(self._before, memo)
        return partial(type(self._module).forward, memo[id(self._module)])


class Passes:
    """Over one batch. Each shortcut is taken only if a trial shows that it changes nothing."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch = without_cache(batch)
        self.stack, modules = stack_of(batch), dict(walk(batch.model))
        self._pieces = list(dict.fromkeys(unwrap(modules[path]) for path in self.stack.pieces))
        self._head = None if self.stack.head is None else unwrap(modules[self.stack.head])
        self.done = 0  # pieces so far, in the pass that is under way
        self._outputs: list[Any] = []
        self._is_inside = False
        self._skips, self._trims = self._what_works()

    def _what_works(self) -> tuple[bool, bool]:
        layout = self.batch.layout
        if ("shortcuts", layout.kind) not in layout.findings:
            with unobserved(self.batch.model, edits_too=True), torch.no_grad():
                layout.findings["shortcuts", layout.kind] = self._try_shortcuts()
        skips, trims = layout.findings["shortcuts", layout.kind]
        watched = (m for w in active_watchers(self.batch.model) for m in w._selection.values())
        return skips, trims and not any(self._head in set(module.modules()) for module in watched)

    def _try_shortcuts(self) -> tuple[bool, bool]:
        whole, self.batch = self.batch, few_rows(self.batch)
        self._skips, self._trims = True, self._head is not None
        try:
            plain = scores_of(self.run(keep=True))
            count, last = len(self._outputs), plain.shape[min(1, plain.ndim - 1)] - 1
            twice = torch.cat([plain, plain])
            skips = all(
                _gives(twice, partial(self.run, times=2, skip=skip)) for skip in {count // 2, count}
            )
            places = [0, len(plain) - 1], [0, last]
            return skips, self._trims and _gives(plain[places][None], partial(self.run, places))
        finally:
            self.batch, self._outputs = whole, []

    def _piece(self, keep: bool, skip: int, times: int, own: Any, args: Any, kwargs: Any) -> Any:
        if self._is_inside:
            return own(*args, **kwargs)
        if self.done < skip:
            output = map_tensors(partial(self._repeated, times), self._outputs[self.done])
        else:
            self._is_inside = True
            try:
                output = own(*args, **kwargs)
            finally:
                self._is_inside = False
            self._outputs += [map_tensors(torch.clone, output)] if keep else []
        self.done += 1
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
        through: Forward = forward,
    ) -> Any:
        """The output for `times` copies of the batch; with `places`, its scores [1, place, token].

        A pass that does `keep` its pieces' outputs lets later ones `skip` their first pieces.
        """
        self.done, self._outputs = 0, [] if keep else self._outputs
        trims = places is not None and self._trims
        with ExitStack() as stack:
            piece = partial(self._piece, keep, skip, times)
            for module in self._pieces if self._skips and (keep or skip) else ():
                stack.enter_context(_wrapped(module, piece))
            if trims and self._head is not None:
                stack.enter_context(_wrapped(self._head, lambda own, a, _: own(a[0][places][None])))
            output = through(self.batch.model, tiled(self.batch, times))
        if places is None:
            return output
        return scores_of(output) if trims else scores_of(output)[places][None]


def _gives(expected: Tensor, run: Callable[[], Any]) -> bool:
    try:
        return agree(expected, scores_of(run()))
    except (ShapeError, LookupError, AttributeError):  # the model's objection to the shortcut
        return False
