"""`extract_activations`: chosen layers for a whole data set, in one call."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...inputs.choose import source_for
from ...inputs.described import names_of_rows
from ...inputs.source import Source
from ...inputs.words import Words
from ...modules.layers import Layers
from ...modules.models import as_module, hookable_module
from ...run.extraction import Extraction
from ...run.loop import Loop
from ...run.row_reader import RowReader
from ...run.shortcuts import Shortcuts, find_shortcuts
from ...run.size_check import check_texts_fit
from ...run.sized_pools import SizedPool
from ...utils.errors import ArgumentError, check_choice, check_count, listing, warn
from ...utils.files import as_path
from ...utils.types import Element, FilePath, Input, Model
from ...values.address import PARTS
from ...values.results import Activations
from ...values.selection import select_layers
from .by_word import WordExtraction, word_pools
from .resume import extract_to_store, resolve_shard
from .word_rows import WordRows


def extract_activations(
    model: Model,
    x: Input,
    layers: Layers = None,
    pool: str | SizedPool | Callable[..., Any] | Mapping[str, Any] | None = None,
    batch_size: int = 32,
    what: str = "output",
    path: FilePath | None = None,
    shard: tuple[int, int] | None = None,
    progress: bool = False,
    element: Element = None,
    batch_dim: int | Mapping[str, int] | None = None,
    max_bytes: float | None = None,
    stop_early: bool = True,
    row_names: list[str] | None = None,
    on_error: str = "stop",
) -> Activations | Path:
    """Return each layer's values for every row of `x`, in the order of the input.

    The model runs in eval mode, and is left as it was. `pool`, `element` and `batch_dim` each take
    one value for all layers, or a mapping by address or glob.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        layers: Addresses or globs of the layers, such as "layer1.0.relu#2" or "fc:input". By
            default, the model's children.
        pool: How to shrink each row: "spatial_mean", "spatial_max", "patch_mean", "token_mean",
            "token_max", "first_token", "last_token", "word_mean", "word_first", "word_last" or
            "flatten". Or `pool_grid`, `pool_random`, or a function of a tensor with the rows first,
            which sees no padding. By default, rows are kept whole. For `as_words`, the pools by
            word give a row for each word, and run long texts in windows that overlap.
        batch_size: The number of rows in each forward pass.
        what: Which value to take: "output" or "input".
        path: A folder to write a store to, instead of returning the rows. The same call resumes an
            unfinished store, and `read_activations` reads it.
        shard: `(i, n)` writes share i of n of the store, counting from 0. Under torchrun the
            default is this process's share.
        progress: Whether to show a progress bar.
        element: The name or position of the tensor to take from a nested value, or a sequence of
            those to go deeper. By default, its first.
        batch_dim: The axis that holds the rows, for layers where that cannot be found out.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        stop_early: Whether to end each pass after the last wanted call, if a dry run shows that no
            tensor's values steer the model. Turn it off for a model whose calls depend on something
            else, such as a counter.
        row_names: A name for each row. By default, those that `x` carries, if any.
        on_error: What to do about a picture or sound file that cannot be read: "stop", or "skip" to
            give a row of NaN and list it in the attribute `skipped`.

    Returns:
        A tensor of [row, ...] for each layer, with NaN for padding. With `path`, the store's path.

    >>> extract_activations(resnet, photos, "layer4", pool="spatial_mean")["layer4"].shape
    torch.Size([4, 512])
    """
    selected = select_layers(as_module(model), layers)
    reader = RowReader(selected, pool, element, batch_dim)
    what = check_choice(what, "what", PARTS[::-1])
    batch_size = check_count(batch_size, "batch_size")
    if path is None and shard is not None:
        raise ArgumentError("Shards write parts of one store, so `shard` needs `path`.")
    destination = None if path is None else (as_path(path), resolve_shard(shard))
    skips = check_choice(on_error, "on_error", ("stop", "skip")) == "skip"
    if pool is None and path is None and not skips:
        options = {"layers": layers, "what": what, "element": element, "batch_dim": batch_dim}
        sample = partial(extract_activations, model, **options)
        check_texts_fit(model, x, sample, max_bytes, Extraction.way_out)
    source: Source
    passes: Source
    job: type[Extraction]
    if isinstance(x, Words) and (pools := word_pools(reader)):
        source = WordRows(hookable_module(model), x, pools, names_of_rows(None, row_names))
        job, passes = WordExtraction, source.windows
        batch_size = source.batch_size(batch_size)
    else:
        job, passes = Extraction, (source := source_for(model, x, row_names, skips))
    with Loop(source, batch_size) as loop:
        shortcuts = find_shortcuts(passes, selected) if stop_early else Shortcuts()
        with job(loop, selected, reader, what, shortcuts, max_bytes) as extraction:
            if destination is not None:
                store_path = extract_to_store(extraction, *destination, progress)
            else:
                with loop.progress(source.size, progress):
                    results = extraction.collect(None)
    if job is Extraction:
        _mention_skipped(source)
    if destination is not None:
        return store_path
    extraction.report_silent(results.tables)
    activations = results.labelled(extraction._names(results.tables), source.labels)
    activations.skipped = dict(sorted(source.skipped.items())) if source.skipped else None
    activations.files = source.paths(source.all_rows())
    return activations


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
