"""The batch loop, and `run_model` on top of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core.errors import CaptureError, check_count, listing, warn
from ..core.explain import naming_the_layer
from ..core.guard import looking
from ..core.nested import children, rebuild
from ..core.padding import join_rows, unpack
from ..core.tensors import dense
from ..hooks.lifetime import holds_last_batch_only
from .batch import Batch
from .inputs import source_for


class StopPass(BaseException):
    """Ends a forward pass from a hook. A model's own `except Exception` cannot swallow it."""


def forward(model: nn.Module, batch: Batch) -> Any:
    """The model's output, or None if a hook stopped the pass."""
    try:
        with naming_the_layer(model):
            return batch.run(model)
    except StopPass:
        return None


@contextmanager
def progress_bar(total: int | None, show: bool) -> Iterator[Any]:
    with torch.hub.tqdm(total=total, unit="row", disable=not show, leave=False) as bar:
        yield bar


def counted(batches: Iterable[Batch], bar: Any) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        bar.update(len(batch.rows))


def _join(outputs: list[Any], sizes: list[int]) -> Any:
    first = outputs[0]
    if isinstance(first, PackedSequence):
        return _join([unpack(output) for output in outputs], sizes)
    if isinstance(first, Tensor):
        parts = [dense(output) for output in outputs]
        if not first.ndim:
            return torch.stack(parts)
        if [len(part) for part in parts] != sizes:
            raise CaptureError(
                "An output's first dimension is not the batch, so batches cannot be joined. "
                "Leave out `batch_size`, or use extract_activations() with `batch_dim`."
            )
        return join_rows(parts)
    members = [children(output) for output in outputs]
    if members[0] is None:
        return first if isinstance(first, int | float | str) else None
    return rebuild(first, {k: _join([(m or {})[k] for m in members], sizes) for k in members[0]})


def run_model(model: Any, x: Any, batch_size: int | None = None) -> Any:
    """The model's output for `x`, in eval mode and without gradients; one batch by default."""
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    source = source_for(model, x)
    with looking(source.model):
        runs = [(forward(source.model, b), len(b.rows)) for b in source.batches(batch_size)]
    outputs, sizes = [output for output, _ in runs], [size for _, size in runs]
    if len(runs) == 1:
        return outputs[0]
    if layers := holds_last_batch_only(source.model):
        warn(
            "last_batch",
            f"The model ran in {len(runs)} batches, and the hooks on {listing(layers)} hold only "
            "the last. Use a Recorder or extract_activations() to keep every row.",
        )
    return _join(outputs, sizes)
