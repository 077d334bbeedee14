"""The hashes that tell whether an extraction is the run that began a store."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from ...hooks.edits import Edit
from ...hooks.lifetime import observers
from ...inputs.source import Source
from ...modules.layers import named_tensors, walk
from ...modules.models import Placement, type_name, unwrap
from ...modules.offload import fetched
from ...run.extraction import Extraction
from ...store.folder import Store, digest
from ...utils.interrupts import checkpoint
from ...utils.tensors import tensor_bytes

_PRECISIONS = (torch.bfloat16, torch.float16, torch.float32)


def _model_contents(
    model: nn.Module, dtype: torch.dtype | None = None
) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a model's layer types, parameters and buffers.

    With `dtype`, they are as if the model had been loaded in that type. Buffers that no file holds
    then keep their own.
    """
    saved = unwrap(model).state_dict().keys() if dtype else ()

    def converted(name: str, tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if name in saved and tensor.is_floating_point() else tensor

    yield repr([(name, type_name(module)) for name, module in walk(model)]).encode()
    for buffers in (False, True):
        named = named_tensors(model, buffers)
        yield from map(tensor_bytes, map(converted, named, fetched(model, named)))


def model_digest(model: nn.Module) -> str:
    return digest(_model_contents(model))


def _edits(model: nn.Module) -> Iterator[bytes | memoryview]:
    for address, edit in observers(model):
        if isinstance(edit, Edit) and not edit.paused:
            yield address.encode()
            yield from edit.contents()


def identity_of(extraction: Extraction, version: int) -> dict[str, str]:
    """Return a hash of each aspect of a run, under the words that an error uses for it.

    From version 2, the input's files are left out, as each part of the store has a hash of its own.
    """
    source, reader = extraction.loop.source, extraction.reader
    pools = {layer: "function" if callable(pool) else pool for layer, pool in reader.pools.items()}
    settings = (extraction._part, pools, reader.elements, reader.batch_dims)
    by_part = version > 1 and bool(source.files(0))
    rows = repr((source.size, None if by_part else source.names))
    identity = {
        "model": model_digest(source.model),
        "input": digest(source.contents(files=not by_part)) + digest([rows.encode()]),
        "set of layers or settings": digest([repr(settings).encode()]),
    }
    if version > 1:
        identity["set of edits"] = digest(_edits(source.model))
        identity["preparation"] = digest([repr(source.preparation()).encode()])
    return identity


def _file_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def files_digest(source: Source, rows: Iterable[int]) -> str | None:
    """Return a hash of the rows' names and files, or None for an input without files."""

    def contents() -> Iterator[bytes]:
        for row in rows:
            checkpoint()
            data = [_file_bytes(path) for path in source.files(row)]
            yield repr((row, source.names and source.names[row], list(map(len, data)))).encode()
            yield from data

    return digest(contents()) if source.files(0) else None


def precision_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def other_precision(model: nn.Module, store: Store) -> str | None:
    """Return the precision that the store was begun in, if that is not the model's."""
    model_dtype = Placement(model).dtype
    if store.precision is not None:
        return None if store.precision == precision_name(model_dtype) else store.precision
    others = (dtype for dtype in _PRECISIONS if dtype != model_dtype)
    fitting = (
        d for d in others if digest(_model_contents(model, d)) == store.identity.get("model")
    )
    return next(map(precision_name, fitting), None)
