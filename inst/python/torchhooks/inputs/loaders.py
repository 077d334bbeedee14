"""torch's and fastai's data loaders as input."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from torch.utils import data

from ..modules.call_stack import forward_parameters
from ..modules.models import unwrap
from ..utils.errors import InputError
from ..utils.interrupts import interruptible
from ..utils.nested import first_tensor, map_tensors, tensors
from ..utils.rows import Rows
from ..utils.tensors import tensor_bytes
from ..values.layout import Labels
from .batch import Batch
from .source import Source, split

_LABELS = ("labels", "label", "target", "y")
_IDENTIFYING_ROWS = 64
_WORKER_SETTINGS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "timeout",
)
_SHUFFLERS = (data.RandomSampler, data.WeightedRandomSampler)


def _is_fastai_loader(value: object) -> bool:
    module = sys.modules.get("fastai.data.load")
    return module is not None and isinstance(value, module.DataLoader)


def is_loader(value: object) -> bool:
    return isinstance(value, data.DataLoader) or _is_fastai_loader(value)


def _item_order(loader: Any) -> Rows | None:
    """Return the data set's items that the loader covers, unshuffled, or None for a stream."""
    if _is_fastai_loader(loader):
        return range(loader.n) if loader.indexed and loader.n is not None else None
    if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
        return None
    if loader.batch_size is None:
        return sorted(index for batch in loader.batch_sampler for index in batch)
    if isinstance(loader.sampler, (data.SequentialSampler, *_SHUFFLERS)):
        return range(len(loader.dataset))
    return list(getattr(loader.sampler, "indices", loader.sampler))


class LoaderSource(Source):
    """A source whose rows come from a data loader.

    It serves every item of the data set in order, even if the loader shuffles or drops some.
    """

    is_made_by_row = True

    def __init__(self, model: nn.Module, loader: Any) -> None:
        self.loader = loader
        self._order = _item_order(loader)
        super().__init__(model, None if self._order is None else len(self._order))
        signature = inspect.signature(unwrap(model).forward).parameters.values()
        required = [p for p in signature if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        self._input_count = getattr(loader, "n_inp", None) or max(len(required), 1)

    def own_batches(self) -> Iterator[Batch]:
        """Return the batches as the loader itself serves them.

        If it shuffles, the places of their rows are not known, so they have no labels.
        """
        sampler = getattr(self.loader, "sampler", None)
        in_order = isinstance(sampler, data.SequentialSampler) or (
            _is_fastai_loader(self.loader) and not self.loader.shuffle
        )
        labels = self.labels if in_order else Labels()
        return (replace(batch, labels=labels) for batch in self._numbered(self.loader))

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        if self._order is None:
            return self.own_batches()
        loader_size = self.loader.bs if _is_fastai_loader(self.loader) else self.loader.batch_size
        rows = self.all_rows() if rows is None else rows
        items = [self._order[row] for row in rows]
        loader = self._reordered(items, batch_size or loader_size or 32)
        return (
            replace(batch, rows=rows[batch.rows[0] : batch.rows[-1] + 1])
            for batch in self._numbered(loader)
        )

    def _reordered(self, items: list[int], batch_size: int) -> Any:
        """Return a loader like the user's that serves exactly these items, in this order."""
        if _is_fastai_loader(self.loader):
            loader = self.loader.new(shuffle=False, drop_last=False, bs=batch_size, num_workers=0)
            loader.bs, loader.n = batch_size, len(items)
            loader.get_idxs = lambda: items
            return loader
        has_workers = self.loader.num_workers and len(items) > batch_size
        return data.DataLoader(
            self.loader.dataset,
            batch_sampler=[list(group) for group in split(items, batch_size)],
            collate_fn=self.loader.collate_fn,
            **{name: getattr(self.loader, name) for name in _WORKER_SETTINGS if has_workers},
        )

    def take(self, rows: Rows) -> Batch:
        return next(self.batches(len(rows), rows))

    @interruptible
    def _numbered(self, loader: Iterable[Any]) -> Iterator[Batch]:
        """Yield the loader's items as batches, with the rows numbered in the order they come."""
        done = 0
        for item in loader:
            args, kwargs, target = self._parts(item)
            first = first_tensor((args, kwargs))
            if first is None and not hasattr(item, "to"):
                raise InputError(f"The loader yields {type(item).__name__}, which holds no tensor.")
            size = len(item) if first is None else len(first)
            args, kwargs = map_tensors(self.placement.move, (args, kwargs))
            batch = Batch.of(self.model, args, kwargs, range(done, done + size), labels=self.labels)
            yield replace(batch, target=target, data=item)
            done += size

    def _parts(self, item: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """Split what a loader yields into positional inputs, keyword inputs and the target."""
        target = None
        if isinstance(item, tuple | list):
            inputs, rest = tuple(item[: self._input_count]), tuple(item[self._input_count :])
            target = rest[0] if len(rest) == 1 else (rest or None)
            if not isinstance(inputs[0], Mapping) or len(inputs) > 1:
                return inputs, {}, target
            item = inputs[0]
        if not isinstance(item, Mapping):
            return (item,), {}, None
        target = next((item[key] for key in _LABELS if key in item), target)
        parameters = forward_parameters(unwrap(self.model))
        kwargs = {key: value for key, value in item.items() if key in parameters}
        args = () if kwargs else (item,)
        return args, kwargs, target

    def steps(self) -> list[str]:
        if not _is_fastai_loader(self.loader):
            return ["Take the rows as the data loader prepares them."]
        stages = (self.loader.after_item, self.loader.after_batch)
        names = [type(step).__name__ for stage in stages for step in getattr(stage, "fs", ())]
        return [f"Apply the Learner's transforms: {', '.join(names) or 'none'}."]

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        """Yield the bytes of a TensorDataset's tensors, if any, and of evenly spaced rows.

        Decoding all the rows could cost as much as the extraction.
        """
        dataset_tensors = getattr(self.loader.dataset, "tensors", ())
        yield from map(tensor_bytes, tensors(dataset_tensors))
        rows = np.unique(np.linspace(0, (self.size or 1) - 1, _IDENTIFYING_ROWS).astype(int))
        for batch in self.batches(1, rows.tolist()):
            yield from map(tensor_bytes, tensors((batch.args, batch.kwargs)))
