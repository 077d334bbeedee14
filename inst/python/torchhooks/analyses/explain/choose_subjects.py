"""From a batch to its subjects: its data, through any embeddings, or else one layer."""

from typing import Any

import torch
from torch import Tensor

from ...hooks import silence
from ...inputs.batch import Batch
from ...inputs.source import Source
from ...inspection.watching import runs
from ...run.changes import Changes
from ...utils.errors import ArgumentError, InputError, listing, position, warn
from ...utils.nested import Path
from ...values.address import Address, Key, names_of
from ...values.by_row import RowValue
from ...values.selection import Selection
from .arguments import data_arguments
from .baselines import Baseline
from .lookups import Lookup, find_lookups
from .scoring import held_by, putting_in
from .subject import Part, Subject, argument_axes, real_places


def _with_places(vectors: Tensor) -> Tensor:
    """[row, place, feature]."""
    return vectors.reshape(len(vectors), -1, vectors.shape[-1])


class Chooser:
    """A missing `baseline` is zero. Unless it `needs_gradients`, ids may stand for themselves."""

    def __init__(
        self,
        source: Source,
        layer: Selection | None,
        baseline: Baseline | None,
        needs_gradients: bool,
    ) -> None:
        self._source, self._layer, self._baseline = source, layer, baseline
        self._needs_gradients = needs_gradients
        self._known: dict[Any, list[Lookup]] = {}
        self._takes_floats: dict[Path, bool] = {}
        self._warned = False
        self.layers: Selection = {}  # of the latest batch's parts

    def _lookups_of(self, batch: Batch, path: Path, kind: str) -> list[Lookup]:
        if kind not in ("text", "table") or (self._layer and not self._baseline):
            return []
        key = path, batch.argument(path).shape[1:]
        if path not in self._known and key not in self._known:
            found = find_lookups(batch.layout, path)
            fits_any_length = found and all(each.columns is None for each in found)
            self._known[path if fits_any_length else key] = found
        return self._known[path if path in self._known else key]

    def measured(self, batch: Batch) -> Batch:
        """With floats for a table's whole numbers, if some are no ids and the model takes that."""
        floating = self._source.placement.dtype or torch.get_default_dtype()
        for path, kind in data_arguments(self._source, batch).items():
            own = batch.argument(path)
            if kind != "table" or own.is_floating_point():
                continue
            other, width = batch.with_argument(path, own.to(floating)), own[0].numel()
            if path not in self._takes_floats:
                lookups = self._lookups_of(batch, path, kind)
                ids = sum(width if each.columns is None else len(each.columns) for each in lookups)
                self._takes_floats[path] = ids < width and runs(other.layout.few_rows())
            batch = other if self._takes_floats[path] else batch
        return batch

    def subjects(self, batch: Batch) -> tuple[list[Subject], Any]:
        """With the model's output for the batch."""
        kinds = data_arguments(self._source, batch)
        lookups = {path: self._lookups_of(batch, path, kind) for path, kind in kinds.items()}
        embeddings = {each.address: each.module for own in lookups.values() for each in own}
        with Changes(self._layer or embeddings, keep=True, as_edit=True) as kept:
            output = kept.forward(batch.model, batch.copy())
        self.layers = embeddings if self._layer is None else self._one_call(kept.by_row())
        values, other, theirs = held_by(kept), None, {}
        if self._baseline is not None:
            usable = {p: k for p, k in kinds.items() if self._is_usable(batch, p, lookups[p])}
            other, means = self._baseline.of(batch, usable, lookups)
            theirs = self._values_on(other, embeddings, means)
        if self._layer is not None:
            return [self._of_layer(kept.by_row(), theirs)], output
        found = [
            self._of_argument(batch, other, path, kind, lookups[path], values, theirs)
            for path, kind in kinds.items()
            if self._is_usable(batch, path, lookups[path])
        ]
        if not found:
            raise InputError(
                "The input is ids, and no layer was found that gives a vector for each, at which "
                'to take gradients. Name a `layer`, or use `method = "occlusion"`.'
            )
        return found, output

    def _is_usable(self, batch: Batch, path: Path, lookups: list[Lookup]) -> bool:
        is_varied_itself = self._layer is not None or not self._needs_gradients
        return bool(lookups) or is_varied_itself or batch.argument(path).is_floating_point()

    def _one_call(self, held: dict[Key, RowValue]) -> Selection:
        assert self._layer is not None
        if len(held) > 1:
            calls = listing(names_of(held, self._layer).values())
            raise ArgumentError(f"`layer` must name one call; it could be {calls}.")
        if not held:
            silence.report_silent(silence.unheard(self._layer, (), {}, silence.NOT_CALLED), True)
        return {Address(*key.site, key.call): value.origin.module for key, value in held.items()}

    def _values_on(
        self, other: Batch, embeddings: Selection, means: dict[Address, Tensor]
    ) -> dict[Address, Tensor]:
        """Of the parts' layers, for the baseline."""
        new = {at: mean.expand(len(other.rows), *mean.shape[1:]) for at, mean in means.items()}
        new = {at: own.to(self._source.placement.device) for at, own in new.items()}
        if all(address in new for address in self.layers):
            return new
        layers = {at: embeddings[at] for at in new} | self.layers
        with Changes(layers, True, putting_in(new), stop=True, as_edit=True) as changes:
            changes.forward(other.model, other.copy())
        return {at: own.tensor for at, own in held_by(changes).items()} | new

    def _of_layer(self, held: dict[Key, RowValue], theirs: dict[Address, Tensor]) -> Subject:
        (address,), (value,) = self.layers, held.values()
        name, own = next(iter(names_of(held, self._layer or {}).values())), value.tensor
        if not own.is_floating_point():
            raise ArgumentError(f"Layer '{name}' gives whole numbers. Choose a later one.")
        part = _part(None, address, own, theirs.get(address), None, value.real())
        return Subject(name, [part], own.shape[1:], value.axes, "layer", value.real())

    def _of_argument(
        self,
        batch: Batch,
        other: Batch | None,
        path: Path,
        kind: str,
        lookups: list[Lookup],
        values: dict[Address, RowValue],
        theirs: dict[Address, Tensor],
    ) -> Subject:
        own, real = batch.argument(path), real_places(batch.layout, path)
        base, name = other.argument(path) if other else None, ".".join(map(str, path))
        if own.ndim > 2 or (kind == "sound" and not lookups):
            part = _part(path, None, own, base, None, real)
            return Subject(name, [part], own.shape[1:], argument_axes(batch, path), kind, real)
        own, parts = own.reshape(len(own), -1), []
        columns = torch.arange(own.shape[1], device=own.device)
        for lookup in lookups:
            value, at = values[lookup.address], lookup.address
            vectors = _with_places(value.tensor)
            stands_for = lookup.columns_for(vectors.shape[1], own.shape[1]).to(own.device)
            parts.append(_part(None, at, vectors, theirs.get(at), stands_for, value.real()))
            columns[stands_for[stands_for >= 0]] = -1
        known = real
        if own.is_floating_point() or not self._needs_gradients:
            parts += [_part(path, None, own, base, columns, real)] if columns.max() >= 0 else []
        elif kind == "table" and columns.max() >= 0:
            self._mention_unreached(name, columns[columns >= 0].tolist())
            known = columns[None] < 0
        axes = ("row", "token" if kind == "text" else "feature")
        return Subject(name, parts, own.shape[1:], axes, kind, known)

    def _mention_unreached(self, name: str, columns: list[int]) -> None:
        if not self._warned:
            self._warned = True
            warn(
                "no_gradient",
                f"In '{name}', columns {listing(map(position, columns), quote='')} are whole "
                "numbers that reach no embedding layer, so they have no gradient and are NA. "
                '`method = "occlusion"` needs none.',
            )


def _part(
    argument: Path | None,
    layer: Address | None,
    value: Tensor,
    baseline: Tensor | None,
    columns: Tensor | None,
    real: Tensor | None,
) -> Part:
    if baseline is not None and baseline.numel() != value.numel():
        raise InputError(f"Layer '{layer}' gives values of another size for the baseline.")
    start = torch.zeros_like(value) if baseline is None else baseline.to(value).reshape(value.shape)
    part = Part(argument, layer, value, start, columns, real)
    return part._replace(baseline=part.held(start))


def as_table(subjects: list[Subject], inputs: list[list[str]], columns: list[str]) -> Subject:
    """A Learner's categorical and continuous arguments, whose names are `inputs`, as one table.

    The flag for a missing value, which fastai adds as a column, counts with its own column.
    """
    parts = []
    for subject, names in zip(subjects, inputs, strict=True):
        places = [columns.index(n if n in columns else n.removesuffix("_na")) for n in names]
        for part in subject.parts:
            assert part.columns is not None
            renumbered = part.columns.new_tensor([*places, -1])[part.columns]
            parts.append(part._replace(columns=renumbered))
    return Subject("x", parts, (len(columns),), ("row", "feature"), "table")
