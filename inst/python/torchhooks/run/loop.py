"""The one loop. It turns an input into batches, announces each pass's layout, and runs a job.

A user's batch that cannot be padded runs in parts, which share a step. Hooks join the parts,
recorders and statistics file them under that step, and edits find their rows by the layout.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..hooks import silence
from ..hooks.ablation import MeanAblation
from ..hooks.lifetime import (
    active_edits,
    active_watchers,
    holds_last_batch_only,
    list_hooks,
    unobserved,
)
from ..hooks.plain_hooks import unpadded_hooks
from ..hooks.watcher import Watcher
from ..inputs.batch import Batch
from ..inputs.source import Source
from ..inspection.carried_state import is_read
from ..inspection.facts import stated_fact
from ..inspection.leaks import randomness
from ..modules.blame import naming_the_layer
from ..modules.call_stack import CallArguments, Pass, StopPass, announcing, next_step
from ..modules.guard import exclusive, in_mode, looking, one_pass
from ..modules.models import type_name
from ..operations.function_mode import drop_stale_scopes
from ..utils.errors import listing, warn
from ..utils.interrupts import checkpoint, interruptible
from ..utils.random_state import random_state
from ..utils.rows import Rows
from ..utils.switches import eagerly
from ..utils.types import Nested
from ..values.call_cache import one_call
from ..values.layout import Layout
from .batching import Batching, BatchNeeds


@interruptible
def forward(model: nn.Module, batch: Batch, part: CallArguments | None = None) -> Nested:
    """Run one pass, and return the model's output, or None if a hook stopped the pass.

    With `part`, the pass is only that call of one of the model's layers, for the batch's rows.
    """
    if batch.reader is not None and part is None:
        return batch.reader(batch, partial(_forward, model, batch, None))
    return _forward(model, batch, part)


@interruptible
def _forward(model: nn.Module, batch: Batch, part: CallArguments | None) -> Nested:
    try:
        run = Pass(model, batch.layout, batch.step)
        with (
            one_pass(model, partial(is_read, batch.layout)),
            announcing(run),
            naming_the_layer(model),
        ):
            if part is not None:
                return part.module(*part.args, **part.kwargs)
            args, kwargs = batch.layout.in_models_order(batch.args, batch.kwargs)
            return model(*args, **kwargs)
    except StopPass:
        return None
    finally:
        drop_stale_scopes()


class Job(BatchNeeds):
    """The work to do on each batch.

    The loop sees to order, padding, progress and the model's state.
    """

    keeps_rows = True  # so a user may expect the same of hooks

    def run(self, batch: Batch) -> None:
        """Run one pass."""
        raise NotImplementedError

    def prepared(self, batch: Batch) -> Batch:
        """Return a batch as it is to be run, by the job and by any rehearsal."""
        return batch

    def rows_done(self, batch: Batch) -> int:
        """Return how far a batch moves the progress bar."""
        return len(batch.rows)

    def step(self, batch: Batch, loop: "Loop") -> None:
        """Run one of the user's batches, in as many passes as it takes."""
        with loop.passes(batch, self.prepared) as parts:
            for part in parts:
                checkpoint()
                self.run(part)


class JobWatcher(Watcher):
    """A job's own watcher. It is deaf to whoever else runs the model meanwhile."""

    _job_pass: tuple[int, Layout] | None = None  # the id of its model, and the pass's layout

    def forward(self, model: nn.Module, batch: Batch, part: CallArguments | None = None) -> Nested:
        self._job_pass = id(model), batch.layout
        return forward(model, batch, part)

    def _hears(self, run: Pass) -> bool:
        if self._job_pass is None:
            return False
        model_id, layout = self._job_pass
        # A pass with another root is a layer that the model runs on a thread, or recomputes.
        return run.layout is layout or run.root != model_id


class Loop:
    """A context in which jobs run. Unless it `trains`, the model is as it was afterwards.

    Each pass starts from the same state of the model, unless the loop `carries_state`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int | None,
        grad: bool = False,
        trains: nn.Module | None = None,
        carries_state: bool = False,
    ) -> None:
        self.source, self.batch_size = source, batch_size
        self.model = source.model if trains is None else trains
        self.steps = 0  # batches so far
        self.found_random = False
        self._grad, self._trains, self._carries_state = grad, trains is not None, carries_state
        self._bar: Any = None
        self._batching: Batching | None = None
        self._watchers: list[Watcher] | None = None
        self._mentioned_hooks = False
        self._must_check_randomness = not self._trains

    def __enter__(self) -> "Loop":
        with ExitStack() as stack:
            stack.enter_context(exclusive(self.model))
            stack.enter_context(one_call(not self._trains))
            if self._trains:
                stack.enter_context(in_mode(self.model, True))
                stack.enter_context(torch.enable_grad())
                if list_hooks(self.model):
                    stack.enter_context(eagerly())
            else:
                stack.enter_context(
                    looking(self.model, self._grad, carries_over=self._carries_state)
                )
            if self.source.text is not None:
                stack.enter_context(unpadded_hooks(self.model))
            self._context = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)
        if self.steps and not any(exception):
            for edit in active_edits(self.model):
                edit.report_unfired(silence.NOT_CALLED)

    @property
    def watchers(self) -> list[Watcher]:
        """Return the user's hooks and edits, as they were when the job first needed to know."""
        if self._watchers is None:
            self._watchers = active_watchers(self.model)
        return self._watchers

    @contextmanager
    def progress(self, total: int | None, show: bool) -> Iterator[None]:
        with torch.hub.tqdm(total=total, unit="row", disable=not show, leave=False) as self._bar:
            yield
        self._bar = None

    def say(self, text: str) -> None:
        """Show beside any progress bar why a batch takes long."""
        if hasattr(self._bar, "set_postfix_str"):  # torch's stand-in for tqdm lacks it
            self._bar.set_postfix_str(text)

    def run(
        self,
        job: Job,
        rows: Rows | None = None,
        batches: Iterable[Batch] | None = None,
        source: Source | None = None,
        progress: bool = False,
    ) -> None:
        """Run a job on all rows, or on some `rows`, the user's `batches` or another `source`."""
        source = source or self.source
        self._watchers = None
        with ExitStack() as stack:
            stack.callback(setattr, self, "_batching", self._batching)  # a job may run another
            self._batching = batching = Batching(source, job, lambda: self.watchers)
            if progress:
                stack.enter_context(self.progress(source.size, True))
            if batches is None:
                batches = stack.enter_context(batching.batches(self.batch_size, rows))
            for batch in batches:
                checkpoint()
                if not self._trains:
                    batching.mention_leaks(batch)
                with self._noticing_randomness(batch):
                    job.step(batch, self)
                self.steps += 1
                if self._bar is not None:
                    self._bar.update(job.rows_done(batch))
        if job.keeps_rows and self.steps > 1 and not self._mentioned_hooks:
            self._mention_hooks()

    def _mention_hooks(self) -> None:
        self._mentioned_hooks = True
        if layers := dict.fromkeys(holds_last_batch_only(self.model)):
            warn(
                "last_batch",
                f"The model ran in several batches, and the hooks on {listing(layers)} hold only "
                "the last. Use a Recorder to keep every row.",
            )

    def splits(self, batch: Batch) -> bool:
        """Return whether the batch's rows cannot share a pass."""
        return self._batching is not None and len(self._batching.parts(batch)) > 1

    @contextmanager
    def passes(
        self, batch: Batch, prepared: Callable[[Batch], Batch] = lambda part: part
    ) -> Iterator[list[Batch]]:
        """Provide the batch in as many parts as it takes. To watchers they are one batch."""
        assert self._batching is not None
        parts = list(map(prepared, self._batching.parts(batch)))
        if len(parts) == 1:
            yield parts
            return
        with ExitStack() as stack:
            for watcher in reversed(self.watchers):
                watcher._begin_parts()
                stack.push(lambda kind, *_, end=watcher._end_parts: end(kind is None))
            self._rehearse(parts)
            step = next_step()
            yield [replace(part, step=step) for part in parts]

    def _rehearse(self, parts: list[Batch]) -> None:
        """Run the parts until every mean ablation knows its means.

        A mean over the batch must be known before any of its parts can go on.
        """
        ablations = [watcher for watcher in self.watchers if isinstance(watcher, MeanAblation)]
        unsettled = bool(ablations)
        while unsettled:
            for ablation in ablations:
                ablation.rehearse()
            with unobserved(self.model), torch.no_grad():
                for part in parts:
                    forward(self.model, part.copy())
            unsettled = any([ablation.settle() for ablation in ablations])  # noqa: C419

    @contextmanager
    def _noticing_randomness(self, batch: Batch) -> Iterator[None]:
        """Warn after the first batch if the model is random even in eval mode.

        Unless the user has stated the fact, a dry run decides it. Only a model that drew random
        numbers in the batch gets one.
        """
        if not self._must_check_randomness:
            yield
            return
        self._must_check_randomness = False
        device = self.source.placement.device
        before = random_state(device)
        yield
        may_be_random = random_state(device) != before or stated_fact(batch.layout.model, "random")
        if may_be_random and randomness(batch.layout).value:
            self.found_random = True
            warn(
                "random",
                f"{type_name(self.model)} is random even in eval mode, so its values depend on the "
                "seed and on how the rows are batched.",
            )
