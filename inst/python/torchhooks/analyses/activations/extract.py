"""`extract_activations`: chosen layers for a whole data set, in one call."""

from pathlib import Path
from typing import Any

from ...inputs.choose import source_for
from ...inputs.source import Source
from ...modules.layers import Layers
from ...modules.models import as_module
from ...run.extraction import Extraction
from ...run.loop import Loop
from ...run.row_reader import RowReader
from ...run.shortcuts import Shortcuts, find_shortcuts
from ...utils.errors import ArgumentError, check_choice, check_count, listing, warn
from ...utils.files import as_path
from ...values.address import PARTS
from ...values.results import Activations
from ...values.selection import select_layers
from .resume import extract_to_store, own_shard


def extract_activations(
    model: Any,
    x: Any,
    layers: Layers = None,
    pool: Any = None,
    batch_size: int = 32,
    what: str = "output",
    path: Any = None,
    shard: tuple[int, int] | None = None,
    progress: bool = False,
    element: Any = None,
    batch_dim: Any = None,
    max_bytes: float | None = None,
    stop_early: bool = True,
    row_names: list[str] | None = None,
    on_error: str = "stop",
) -> Activations | Path:
    """Each layer's values for every row of `x`, in input order.

    >>> extract_activations(resnet, photos, "layer4", pool="spatial_mean")["layer4"].shape
    torch.Size([4, 512])

    With `path` they go to a store on disk, whose path is returned; the same call resumes an
    unfinished one. `shard=(i, n)` writes share i of n, by default this process's under torchrun.
    With `on_error="skip"`, files that cannot be read give rows of NaN, and are in `skipped`.
    """
    selected = select_layers(as_module(model), layers)
    reader = RowReader(selected, pool, element, batch_dim)
    what = check_choice(what, "what", PARTS[::-1])
    batch_size = check_count(batch_size, "batch_size")
    if path is None and shard is not None:
        raise ArgumentError("Shards write parts of one store, so `shard` needs `path`.")
    destination = None if path is None else (as_path(path), own_shard(shard))
    skips = check_choice(on_error, "on_error", ("stop", "skip")) == "skip"
    source = source_for(model, x, row_names, skips)
    with Loop(source, batch_size) as loop:
        plan = find_shortcuts(source, selected) if stop_early else Shortcuts()
        with Extraction(loop, selected, reader, what, plan, max_bytes) as extraction:
            if destination is not None:
                stored = extract_to_store(extraction, *destination, progress)
            else:
                with loop.progress(source.size, progress):
                    results = extraction.collect(None)
    _mention_skipped(source)
    if destination is not None:
        return stored
    extraction.report_silent(results.tables)
    found = results.labelled(extraction._names(results.tables), source.labels)
    found.skipped = dict(sorted(source.skipped.items())) if source.skipped else None
    found.files = source.picture_paths(source.all_rows())
    return found


def _mention_skipped(source: Source) -> None:
    if not source.skipped:
        return
    if len(source.skipped) == source.size:
        raise source.none_readable()
    files = listing((source.files(row)[0] for row in sorted(source.skipped)), 10)
    warn(
        "skipped",
        f"{len(source.skipped)} of {source.size} rows could not be read, and are NA: {files}. The "
        "result's or the store's `skipped` lists them all, with the reasons.",
    )
