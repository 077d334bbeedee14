"""Extracting into a store: what makes it the same run, and which parts are left to write."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, InputError, StoreError, check_count, listing, position
from ..core.layers import named_tensors, walk
from ..core.models import type_name
from ..core.offload import fetched
from ..core.padding import padded
from ..core.tensors import tensor_bytes
from ..hooks.lifetime import unobserved
from ..store.folder import Store, digest, import_parquet
from ..values.result import Activations

if TYPE_CHECKING:
    from .extract import Extraction


def own_shard(shard: Any) -> tuple[int, int]:
    distributed = torch.distributed
    if shard is None:
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        if distributed.is_available() and distributed.is_torchelastic_launched():
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return 0, 1
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise ArgumentError("`shard` must be two numbers: this shard, and how many there are.")
    index, count = check_count(shard[0], "shard", 0), check_count(shard[1], "shard")
    if index >= count:
        raise ArgumentError(f"There is no shard {position(index)} among {count}.")
    return index, count


def _model_contents(model: nn.Module) -> Iterator[bytes | memoryview]:
    yield repr([(name, type_name(module)) for name, module in walk(model)]).encode()
    for buffers in (False, True):
        yield from map(tensor_bytes, fetched(model, named_tensors(model, buffers)))


def _identity(extraction: "Extraction") -> dict[str, str]:
    source, reader = extraction.loop.source, extraction.reader
    pools = {layer: "function" if callable(pool) else pool for layer, pool in reader.pools.items()}
    settings = (extraction._part, pools, reader.elements, reader.batch_dims)
    return {
        "model": digest(_model_contents(source.model)),
        "input": digest(source.contents()) + digest([repr((source.size, source.names)).encode()]),
        "set of layers or settings": digest([repr(settings).encode()]),
    }


def _summary(values: Iterable[Tensor]) -> list[float]:
    """A few numbers that differ if an edit or a pooling function does, which no hash can see."""
    numbers = []
    for value in values:
        flat = value.double().nan_to_num(0, 0, 0).flatten()
        ramp = torch.linspace(0, 1, len(flat), dtype=flat.dtype)
        numbers += [flat.norm().item(), (flat * ramp).norm().item(), flat.relu().norm().item()]
    return numbers


def extract_to_store(
    extraction: "Extraction", path: Path, shard: tuple[int, int], progress: bool
) -> Path:
    import_parquet()
    loop, source = extraction.loop, extraction.loop.source
    if source.size is None:
        raise InputError("A store needs an input of known length, which a streaming loader lacks.")
    with unobserved(source.model):
        first = extraction.collect(range(min(source.size, 2)))
    loop.steps = 0  # no hook saw those rows
    extraction.report_silent(first.tables)
    names = extraction._names(first.tables)
    sample = first.apply(Activations(first.by_name(names)), names)
    store = Store.open_for_writing(
        path,
        rows=source.size,
        row_bytes=sum(value[0].nbytes for value in sample.values()),
        sample=sample,
        identity=_identity(extraction),
        check=_summary(sample.values()),
    )
    index, count = shard
    parts = [part for part in store.parts()[index::count] if not store.has(part)]
    with loop.progress(sum(map(len, parts)), progress):
        for part in parts:
            results = extraction.collect(part)
            if new := [key.site for key in results.tables if key not in names]:
                raise StoreError(
                    f"Later rows call {listing(new)} more often than the first rows, which set the "
                    "store's columns. Extract that layer without `path`."
                )
            values = results.by_name(names)
            for name in sample.keys() - values.keys():
                values[name] = padded((len(part), *sample[name].shape[1:]), sample[name].dtype)
            store.write(
                part,
                {name: values[name] for name in sample},
                source.names and source.names[part.start : part.stop],
                source.texts.token_columns(part) if source.texts else None,
            )
    return path
