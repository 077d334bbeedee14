"""The choice of what to explain in a batch: its data, through any embeddings, or one layer."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hooks import silence
from ...inputs.batch import Batch
from ...inputs.source import Source
from ...inspection.watching import runs
from ...modules.models import is_learner
from ...run.changes import Changes
from ...run.passes import without_logits
from ...utils.errors import ArgumentError, InputError, listing, position, warn
from ...utils.nested import Path
from ...utils.types import Input, Model
from ...values.address import Address, Key, names_of
from ...values.by_row import RowValue
from ...values.selection import Selection
from .arguments import argument_axes, data_arguments, real_places
from .baselines import Baseline
from .lookups import Lookup, embeddings_of, find_lookups
from .subject import Part, Subject, held_by, putting_in

Starts = dict[Path | Address, Tensor]  # the baseline's values of arguments and layers


class LearnerTable(NamedTuple):
    """A tabular Learner's columns: those of each of its `inputs`, and the result's `names`."""

    inputs: list[list[str]]
    names: list[str]

    def joined(self, subjects: list[Subject]) -> Subject:
        """Join the categorical and continuous arguments into one table.

        The flag for a missing value, which fastai adds as a column, counts with the column that it
        is about.
        """
        columns = self.names
        for subject, names in zip(subjects, self.inputs, strict=True):
            places = [columns.index(n if n in columns else n.removesuffix("_na")) for n in names]
            for part in subject.parts:
                assert part.columns is not None
                part.columns = part.columns.new_tensor([*places, -1])[part.columns]
        parts = [part for subject in subjects for part in subject.parts]
        return Subject("x", parts, (len(columns),), ("row", "feature"), "table")


def learner_table(model: Model, x: Input) -> LearnerTable | None:
    table: Any = model.dls.train_ds if is_learner(model) else None
    if not hasattr(table, "cont_names"):
        return None
    inputs = [list(names) for names in (table.cat_names, table.cont_names) if len(names)]
    used = [name for names in inputs for name in names]
    flags = {f"{name}_na" for name in table.cont_names}
    order = [*getattr(x, "columns", ()), *(name for name in used if name not in flags)]
    return LearnerTable(inputs, [name for name in dict.fromkeys(order) if name in used])


@dataclass
class Chooser:
    """The maker of each batch's subjects, which caches what dry runs show about the embeddings.

    Without a `baseline`, the baseline is zero. Unless the method `needs_gradients`, ids can be
    varied directly, with no embedding.
    """

    source: Source
    layer: Selection | None
    baseline: Baseline | None
    needs_gradients: bool
    table: LearnerTable | None

    def __post_init__(self) -> None:
        self._lookup_cache: dict[Path | tuple[Path, torch.Size], list[Lookup]] = {}
        self._takes_floats: dict[Path, bool] = {}
        self._warned = False
        self.varied: Selection = {}  # the layers that the latest batch's parts belong to

    def _lookups_of(self, batch: Batch, path: Path, kind: str) -> list[Lookup]:
        if kind not in ("text", "table") or (self.layer and not self.baseline):
            return []
        key = path, batch.argument(path).shape[1:]
        if path not in self._lookup_cache and key not in self._lookup_cache:
            lookups = find_lookups(batch.layout, path)
            fits_any_length = lookups and all(lookup.columns is None for lookup in lookups)
            self._lookup_cache[path if fits_any_length else key] = lookups
        return self._lookup_cache[path if path in self._lookup_cache else key]

    def measured(self, batch: Batch) -> Batch:
        """Turn a table's whole numbers into floats, if some are not ids and the model takes it."""
        floating = self.source.placement.dtype or torch.get_default_dtype()
        for path, kind in data_arguments(self.source, batch).items():
            argument = batch.argument(path)
            if kind != "table" or argument.is_floating_point():
                continue
            with_floats = batch.with_argument(path, argument.to(floating))
            width = argument[0].numel()
            if path not in self._takes_floats:
                lookups = self._lookups_of(batch, path, kind)
                id_count = sum(
                    width if lookup.columns is None else len(lookup.columns) for lookup in lookups
                )
                self._takes_floats[path] = id_count < width and runs(with_floats.layout.few_rows())
            batch = with_floats if self._takes_floats[path] else batch
        return batch

    def subjects(self, batch: Batch) -> list[Subject]:
        """Run the batch as far as its embeddings or its layer, and return its subjects."""
        kinds = data_arguments(self.source, batch)
        lookups = {path: self._lookups_of(batch, path, kind) for path, kind in kinds.items()}
        embeddings = embeddings_of(lookups)
        layers = self.layer or embeddings
        with (
            Changes(layers, keep=True, stop=self.layer is None, as_edit=True) as kept,
            without_logits(batch, kept) if self.layer else nullcontext(),
        ):
            if layers:
                kept.forward(batch.model, batch.copy())
        self.varied = embeddings if self.layer is None else self._one_call(kept.by_row())
        usable = {p: kind for p, kind in kinds.items() if self._is_usable(batch, p, lookups[p])}
        starts: Starts = {}
        if self.baseline is not None:
            baseline_batch, means = self.baseline.of(batch, usable, lookups)
            starts.update((path, baseline_batch.argument(path)) for path in usable)
            starts.update(self._values_on(baseline_batch, embeddings, means).items())
        if self.layer is not None:
            return [self._of_layer(kept.by_row(), starts)]
        values = held_by(kept)
        subjects = [self._of_argument(batch, p, kind, values, starts) for p, kind in usable.items()]
        if not subjects:
            raise InputError(
                "The input is ids, and no layer was found that gives a vector for each, at which "
                'to take gradients. Name a `layer`, or use `method = "occlusion"`.'
            )
        if self.table is not None and subjects[0].kind == "table":
            subjects = [self.table.joined(subjects)]
        return subjects

    def _is_usable(self, batch: Batch, path: Path, lookups: list[Lookup]) -> bool:
        is_varied_itself = self.layer is not None or not self.needs_gradients
        return bool(lookups) or is_varied_itself or batch.argument(path).is_floating_point()

    def _one_call(self, held: dict[Key, RowValue]) -> Selection:
        """Select the single call that `layer` matched, and refuse none or several."""
        assert self.layer is not None
        if len(held) > 1:
            calls = listing(names_of(held, self.layer).values())
            raise ArgumentError(f"`layer` must name one call; it could be {calls}.")
        if not held:
            silence.report_silent(silence.unheard(self.layer, (), {}, silence.NOT_CALLED), True)
        return {Address(*key.site, key.call): value.origin.module for key, value in held.items()}

    def _values_on(
        self, baseline_batch: Batch, embeddings: Selection, means: dict[Address, Tensor]
    ) -> dict[Address, Tensor]:
        """Return the values that the parts' layers have for the baseline."""
        rows = len(baseline_batch.rows)
        new = {at: mean.expand(rows, *mean.shape[1:]) for at, mean in means.items()}
        new = {at: value.to(self.source.placement.device) for at, value in new.items()}
        if all(address in new for address in self.varied):
            return new
        layers = {at: embeddings[at] for at in new} | self.varied
        with Changes(layers, True, putting_in(new), stop=True, as_edit=True) as changes:
            changes.forward(baseline_batch.model, baseline_batch.copy())
        return {at: value.tensor for at, value in held_by(changes).items()} | new

    def _of_layer(self, held: dict[Key, RowValue], starts: Starts) -> Subject:
        (address,) = self.varied
        (value,) = held.values()
        name = next(iter(names_of(held, self.layer or {}).values()))
        tensor = value.tensor
        if not tensor.is_floating_point():
            raise ArgumentError(f"Layer '{name}' gives whole numbers. Choose a later one.")
        part = Part(address, tensor, starts.get(address), value.real())
        return Subject(name, [part], tensor.shape[1:], value.axes, "layer", value.real())

    def _of_argument(
        self, batch: Batch, path: Path, kind: str, values: dict[Address, RowValue], starts: Starts
    ) -> Subject:
        """Make an argument's subject, with a part for each embedding and one for other columns."""
        argument = batch.argument(path)
        real = real_places(batch.layout, path)
        lookups = self._lookups_of(batch, path, kind)
        name = ".".join(map(str, path))
        if argument.ndim > 2 or (kind == "sound" and not lookups):
            part = Part(path, argument, starts.get(path), real)
            return Subject(name, [part], argument.shape[1:], argument_axes(batch, path), kind, real)
        argument = argument.reshape(len(argument), -1)
        parts = []
        columns = torch.arange(argument.shape[1], device=argument.device)
        for lookup in lookups:
            value, at = values[lookup.address], lookup.address
            vectors = value.tensor.reshape(len(value.tensor), -1, value.tensor.shape[-1])
            stands_for = lookup.columns_for(vectors.shape[1], argument.shape[1]).to(argument.device)
            parts.append(Part(at, vectors, starts.get(at), value.real(), stands_for))
            columns[stands_for[stands_for >= 0]] = -1
        has_result = real
        if argument.is_floating_point() or not self.needs_gradients:
            if columns.max() >= 0:
                parts.append(Part(path, argument, starts.get(path), real, columns))
        elif kind == "table" and columns.max() >= 0:
            self._mention_unreached(name, columns[columns >= 0].tolist())
            has_result = columns[None] < 0
        axes = ("row", "token" if kind == "text" else "feature")
        return Subject(name, parts, argument.shape[1:], axes, kind, has_result)

    def _mention_unreached(self, name: str, columns: list[int]) -> None:
        if not self._warned:
            self._warned = True
            warn(
                "no_gradient",
                f"In '{name}', columns {listing(map(position, columns), quote='')} are whole "
                "numbers that reach no embedding layer, so they have no gradient and are NA. "
                '`method = "occlusion"` needs none.',
            )
