"""Extraction into a store, which checks that the same run began it and writes the missing parts."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...hooks.lifetime import unobserved
from ...modules.models import Placement
from ...run.extraction import Extraction
from ...run.results import Results
from ...store.folder import VERSION, Store, import_parquet
from ...utils.background import behind
from ...utils.errors import ArgumentError, InputError, StoreError, check_count, listing, position
from ...utils.rows import Rows, join_rows, padded
from ...values.results import Activations
from .identity import files_digest, identity_of, other_precision, precision_name

_BUCKETS = 16
_NOISE = 1e-7  # the rounding error allowed in a number that should be zero
_OTHER_VALUES = (
    "pooling function, set of edits, preparation or setting of a layer; or with another "
    "`batch_size`, if its values depend on that"
)


def resolve_shard(shard: object) -> tuple[int, int]:
    """Return a shard's checked index and count, by default this process's rank and world size."""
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


def _tolerance(placement: Placement, store: Store) -> float:
    """Return the relative difference that another batch size or device can explain."""
    if placement.dtype is not None and placement.dtype.itemsize < 4:
        return 5e-2
    if placement.device.type != "cpu" or store.device not in ("cpu", None):
        return 1e-2  # GPUs may round to TF32
    return 1e-4 if store.device else 3e-3


def _finite(values: Tensor) -> Tensor:
    return values.double().nan_to_num(0, 0, 0).clamp(-1e9, 1e9).flatten()


def _are_close(stored: Tensor, computed: Tensor, tolerance: float) -> bool:
    """Return whether two sets of rows agree, which may have been padded to different lengths."""
    if stored.ndim != computed.ndim:
        return False
    one, other = map(_finite, join_rows([stored, computed]).chunk(2))
    return bool(torch.dist(one, other) <= tolerance * one.norm() + _NOISE * len(one) ** 0.5)


def _sketch(values: Mapping[str, Tensor]) -> list[list[float]]:
    """Return a few signed sums for each layer, which stand in for its values.

    Two runs' sums are about as far apart as their values are.
    """
    sums = []
    for flat in map(_finite, values.values()):
        codes = torch.arange(1, len(flat) + 1) * 2654435761 % 2**32 >> 16
        signed = torch.where(codes % 2 == 0, flat, -flat)
        sums.append(flat.new_zeros(_BUCKETS).index_add_(0, codes // 2 % _BUCKETS, signed).tolist())
    return sums


def _norms(values: Iterable[Tensor]) -> list[float]:
    """Return the norms that stores of version 1 hold in place of a sketch."""
    numbers = []
    for value in values:
        flat = value.double().nan_to_num(0, 0, 0).flatten()
        ramp = torch.linspace(0, 1, len(flat), dtype=flat.dtype)
        numbers += [flat.norm().item(), (flat * ramp).norm().item(), flat.relu().norm().item()]
    return numbers


class _Writer:
    """A writer of a store's parts, which refuses a store that another kind of run began."""

    def __init__(self, extraction: Extraction, path: Path, rows: int) -> None:
        self._extraction, self._source = extraction, extraction.loop.source
        first_rows = self._source.first_rows(2)
        first = self._collect_unobserved(first_rows)
        extraction.report_silent(first.tables)
        self._names = extraction._names(first.tables)
        self._sample = sample = first.apply(Activations(first.by_name(self._names)), self._names)
        is_new = not Store.exists(path)
        identity = identity_of(extraction, VERSION if is_new else Store(path).version)
        files = files_digest(self._source, first_rows)
        manifest = {
            "identity": identity,
            "check": {"rows": list(first_rows), "files": files, "sketch": _sketch(sample)},
            "precision": precision_name(self._source.placement.dtype),
            "device": self._source.placement.device.type,
        }
        self.store = Store.open_for_writing(path, rows, sample, manifest)
        self._tolerance = _tolerance(self._source.placement, self.store)
        self._verified: set[range] = set()
        self._check_identity(identity)
        if self.store.check != manifest["check"] or any(map(self.store.has, self.store.parts())):
            self.check_parts()

    def _collect_unobserved(self, rows: Rows) -> Results:
        """Extract rows that are not for the store, so that the user's hooks do not count them."""
        loop = self._extraction.loop
        steps = loop.steps
        with unobserved(self._source.model):
            results = self._extraction.collect(rows)
        loop.steps = steps
        return results

    def _values(self, results: Results, rows: int) -> dict[str, Tensor]:
        """Return the results as the store's columns, with padding for any layer not called."""
        if extra := [key.site for key in results.tables if key not in self._names]:
            raise StoreError(
                f"Later rows call {listing(extra)} more often than the first rows, which set the "
                "store's columns. Extract that layer without `path`."
            )
        by_name = results.by_name(self._names)
        return {
            name: by_name[name] if name in by_name else padded((rows, *like.shape[1:]), like.dtype)
            for name, like in self._sample.items()
        }

    def _check_identity(self, identity: dict[str, str]) -> None:
        store = self.store
        differs = store.identity.get("model") != identity["model"]
        if differs and (precision := other_precision(self._source.model, store)):
            raise StoreError(
                f"The store at '{store.path}' was made with another model, one in {precision}. To "
                f'go on with it, load the model with `dtype = "{precision}"`.'
            )
        store.check_identity(identity)
        if list(self._sample) != store.layers:
            raise store.made_otherwise(_OTHER_VALUES)

    def check_parts(self) -> None:
        """Refuse the store unless the parts that others wrote match this run.

        All of them must have our files, and the first, middle and last our values.
        """
        store = self.store
        written = [part for part in store.parts() if store.has(part)]
        unverified = [part for part in written if part not in self._verified]
        for part in unverified if store.version > 1 and self._source.files(0) else ():
            skipped, files = store.read_origin(part)
            if files != files_digest(self._source, (row for row in part if row not in skipped)):
                raise StoreError(
                    f"The store at '{store.path}' was made with another input: rows "
                    f"{position(part.start)}-{position(part.stop - 1)} had other files or names. "
                    f"Choose a new `path`, or to redo them delete '{store.file_of(part).name}'."
                )
        self._verified.update(unverified)
        if self._extraction.loop.found_random:
            return
        middle = len(unverified) // 2
        sampled = dict.fromkeys(unverified[:1] + unverified[middle : middle + 1] + unverified[-1:])
        if not (all(map(self._agrees, sampled)) if written else self._agrees_with_manifest()):
            raise store.made_otherwise(_OTHER_VALUES)

    def _agrees(self, part: range) -> bool:
        """Return whether this run reproduces a written part's first and last rows, or else all."""
        stored, skipped = self.store.read(part, self.store.layers)[0], self.store.skipped(part)
        kept = [row for row in part if row not in skipped]
        # Values that depend on their batch, as a mean ablation's do, need the part's own batches.
        for rows in (kept[:1] + kept[1:][-1:], kept) if kept else ():
            values = self._values(self._collect_unobserved(rows), len(rows))
            places = np.array(rows) - part.start
            if all(_are_close(stored[n][places], values[n], self._tolerance) for n in values):
                return True
        return not kept

    def _agrees_with_manifest(self) -> bool:
        """Return whether this run reproduces the manifest's sample of the first rows.

        That is the only check while no part is finished, yet another writer may be at work.
        """
        check = self.store.check
        if self.store.version == 1:
            sample_norms = _norms(self._sample.values())
            return bool(np.allclose(sample_norms, check, 1e-2, 1e-2 * min(sample_norms)))
        if check["files"] != files_digest(self._source, check["rows"]):
            raise self.store.made_otherwise("input")
        sums = _sketch(self._values(self._collect_unobserved(check["rows"]), len(check["rows"])))
        pairs = zip(*map(torch.DoubleTensor, (check["sketch"], sums)), strict=True)
        return all(_are_close(one[None], other[None], self._tolerance) for one, other in pairs)

    def is_due(self, part: range) -> bool:
        """Return whether a part is missing, or has skipped rows that can now be read or must be."""
        source = self._source
        if not self.store.has(part):
            return True
        skipped = list(self.store.skipped(part)) if source.files(0) else []
        return any(source.readable([row]) for row in skipped)

    def compute(self, part: range) -> Callable[[], None]:
        """Run the model on a part, and return a function that writes it.

        That function needs neither the model nor a tokenizer, so it can run in the background.
        """
        source = self._source
        values = self._values(self._extraction.collect(part), len(part))
        unread = source.skipped
        skipped = None if unread is None else {row: unread[row] for row in part if row in unread}
        names = source.names and source.names[part.start : part.stop]
        tokens = source.texts.token_columns(part) if source.texts else None

        def write() -> None:
            files = files_digest(source, (row for row in part if row not in (skipped or ())))
            self.store.write(part, values, names, tokens, skipped, files, source.paths(part))
            self._verified.add(part)

        return write


def extract_to_store(
    extraction: Extraction, path: Path, shard: tuple[int, int], progress: bool
) -> Path:
    """Write this shard's parts that the store at `path` still needs, and return the path."""
    import_parquet()
    loop, size = extraction.loop, extraction.loop.source.size
    if size is None:
        raise InputError("A store needs an input of known length, which a streaming loader lacks.")
    writer = _Writer(extraction, path, size)
    index, count = shard
    parts = list(filter(writer.is_due, writer.store.parts()[index::count]))
    with (
        loop.progress(sum(map(len, parts)), progress),
        loop.source.reading_ahead(chain.from_iterable(parts), loop.batch_size or 1),
        behind() as start,
    ):
        for part in parts:
            start(writer.compute(part))
    if parts:
        writer.check_parts()  # those that other writers finished meanwhile
    writer.store.tidy()
    return path
