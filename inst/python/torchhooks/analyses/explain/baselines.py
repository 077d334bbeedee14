"""What each row is compared with."""

from collections import defaultdict
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inputs.arrays import as_array, with_columns_of
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.described import Images, as_images, as_strings
from ...inputs.source import Source
from ...run.changes import Changes
from ...run.loop import Job, Loop
from ...utils.errors import ArgumentError, InputError, shape_text, warn
from ...utils.means import Mean
from ...utils.nested import Path, tensor_paths
from ...values.address import Address
from ...values.selection import Selection
from .arguments import sound_in, tokenizer_in
from .lookups import Lookup
from .scoring import held_by

_FEWEST_FOR_MEANS = 10


class Baseline:
    """`words` say which was used, once it has been."""

    def __init__(self, given: Any, model: Any, x: Any, loop: Loop) -> None:
        self.words: dict[Path, str] = {}
        self._given, self._model, self._x, self._source = given, model, x, loop.source
        self._loop = loop
        self._means: dict[Path | Address, Tensor] = {}
        self._other: Source | None = None
        if isinstance(given, Real) and not np.isfinite(float(given)):
            raise ArgumentError(f"`baseline` must be finite, not {given}.")

    def of(
        self, batch: Batch, kinds: dict[Path, str], lookups: dict[Path, list[Lookup]]
    ) -> tuple[Batch, dict[Address, Tensor]]:
        """The batch with other data, and the values of the look-ups that have no id to take."""
        other, vectors = batch, dict[Address, Tensor]()
        for path, kind in kinds.items():
            own = batch.argument(path)
            if self._given is not None:
                new, words = self._from_given(batch, path, kind)
            elif kind == "table" and _padding_id(lookups[path], own) is None:
                new, words = self._column_means(batch, path, lookups), self._table_words
                looked_up = (lookup.address for lookup in lookups[path])
                vectors |= {address: self._means[address] for address in looked_up}
            else:
                new, words = self._default(batch, path, kind, lookups[path])
            other = other.with_argument(path, new.to(own).expand_as(own))
            self.words[path] = words
        return other, vectors

    def _default(
        self, batch: Batch, path: Path, kind: str, lookups: list[Lookup]
    ) -> tuple[Tensor, str]:
        own = batch.argument(path)
        if kind == "text" and (tokenizer := tokenizer_in(batch)):
            ids, words = _with_token(batch, path, tokenizer.pad_id)
            return ids, f"the padding {words}"
        if kind in ("text", "table"):
            padding = _padding_id(lookups, own) or 0
            return torch.full_like(own, padding), f"the id {padding}"
        sound = sound_in(self._source)
        silence = sound.silence().get(path[-1]) if sound else None
        words = {"sound": "silence", "picture": "zero after normalisation"}.get(kind, "zero")
        return own.new_zeros(()) if silence is None else silence, words

    @cached_property
    def _table(self) -> Source:
        """One row is its own mean, so a Learner's training data stands in."""
        size, train = self._source.size, getattr(getattr(self._model, "dls", None), "train", None)
        if size and 1 < size < _FEWEST_FOR_MEANS and getattr(train, "n", None):
            warn(
                "baseline",
                f"The baseline is the column means of these {size} rows alone, so what they share "
                "gets no credit. Give a `baseline`, or explain all the rows and pick from those.",
            )
        if size != 1:
            return self._source
        if not getattr(train, "n", None):
            raise InputError(
                "A table's baseline is its column means, and `x` has only one row. Give "
                "`baseline`, such as the column means of the training data, or more rows."
            )
        return source_for(self._model, train)

    @property
    def _table_words(self) -> str:
        whose = "`x`" if self._table is self._source else "the training data"
        return f"the column means of {whose}"

    def _column_means(self, batch: Batch, path: Path, lookups: dict[Path, list[Lookup]]) -> Tensor:
        """Ids stay as they are, and their vectors get the mean."""
        own = batch.argument(path)
        if not (own.is_floating_point() or lookups[path]):
            raise InputError(f"Argument '{path[-1]}' holds ids, with no mean. Give `baseline`.")
        if not self._means:
            layers = {each.address: each.module for own in lookups.values() for each in own}
            job, table = _Means(layers, batch), self._table
            self._loop.run(job, source=table)
            self._means = {key: mean.value for key, mean in job.means.items()}
        if not own.is_floating_point():
            return own
        means = self._means[path].to(own).expand_as(own).clone()
        ids = [column for each in lookups[path] for column in (each.columns or {}).values()]
        means.view(len(own), -1)[:, ids] = own.reshape(len(own), -1)[:, ids]
        return means

    def _from_given(self, batch: Batch, path: Path, kind: str) -> tuple[Tensor, str]:
        given, own = self._given, batch.argument(path)
        if (token := self._token(batch) if kind == "text" else None) is not None:
            ids, words = _with_token(batch, path, token)
            return ids, f"the {words}"
        if isinstance(given, Real):
            if not (own.is_floating_point() or float(given).is_integer()):
                raise ArgumentError(f"Argument '{path[-1]}' holds ids, which cannot be {given}.")
            return torch.full_like(own, float(given)), f"{float(given):g} in every cell"
        other = self._other = self._other or self._other_source(batch, path)
        theirs = other.take([0] if other.size == 1 else batch.rows)
        found = dict(tensor_paths(theirs.layout.inputs)).get(path)
        if found is None or found.shape[1:] != own.shape[1:]:
            has = "nothing" if found is None else f"rows of {shape_text(found.shape[1:])}"
            raise InputError(
                f"For argument '{path[-1]}', `x` has rows of {shape_text(own.shape[1:])}, but "
                f"`baseline` has {has}."
            )
        return found, "the given row" if other.size == 1 else "the given rows"

    def _token(self, batch: Batch) -> int | None:
        """If `baseline` is one token, by its id or its text."""
        tokenizer, texts = tokenizer_in(batch), as_strings(self._given, "baseline")
        if isinstance(self._given, Real) and float(self._given).is_integer():
            return int(float(self._given))
        if tokenizer is None or texts is None or len(texts) != 1:
            return None
        ids = tokenizer.tokenize(2, text=texts[0], add_special_tokens=False)["input_ids"]
        return int(ids[0]) if len(ids) == 1 else None

    def _other_source(self, batch: Batch, path: Path) -> Source:
        given, source = self._given, self._source
        if isinstance(self._x, Images) and as_strings(given, "baseline"):
            given = as_images(given, *self._x.settings)
        elif hasattr(given, "columns") and hasattr(self._x, "columns"):
            given = with_columns_of(self._x, given, "baseline")
        elif getattr(as_array(given), "shape", None) == batch.argument(path).shape[1:]:
            given = as_array(given)[None]
        other = source_for(self._model, given)
        source.check_partner(other, "baseline")
        return other


def _padding_id(lookups: list[Lookup], ids: Tensor) -> int | None:
    """Where one layer looks up all the columns, and has an id for padding, they are tokens."""
    if len(lookups) != 1 or ids.ndim != 2 or ids.is_floating_point():
        return None
    takes_all = lookups[0].columns is None or len(lookups[0].columns) == ids.shape[1] > 1
    return getattr(lookups[0].module, "padding_idx", None) if takes_all else None


def _with_token(batch: Batch, path: Path, token: int) -> tuple[Tensor, str]:
    ids, tokenizer = batch.argument(path), tokenizer_in(batch)
    if tokenizer is None:
        return torch.full_like(ids, token), f"id {token}"
    backend = tokenizer.backend
    if not 0 <= token < len(backend):
        raise ArgumentError(f"There is no token with the id {token}.")
    special = ids.new_tensor([i for i in backend.all_special_ids if i != backend.unk_token_id])
    words = f"token {tokenizer.label(token)}, with the special tokens kept"
    return ids.where(torch.isin(ids, special), token), words


class _Means(Job):
    """Over the rows, of the layers, and of each argument that is a table of floats in `like`."""

    keeps_rows = False

    def __init__(self, layers: Selection, like: Batch) -> None:
        self._layers, given = layers, tensor_paths(like.layout.inputs)
        self._paths = [
            path for path, own in given if own.ndim in (1, 2) and own.is_floating_point()
        ]
        self.means: dict[Path | Address, Mean] = defaultdict(Mean)

    def run(self, batch: Batch) -> None:
        found: dict[Any, Tensor] = {path: batch.argument(path) for path in self._paths}
        with Changes(self._layers, keep=True, as_edit=True) as changes, torch.no_grad():
            if self._layers:
                changes.forward(batch.model, batch.copy())
        for key, own in (found | {at: v.tensor for at, v in held_by(changes).items()}).items():
            if key in self.means and self.means[key].counts.shape[1:] != own.shape[1:]:
                raise InputError("Rows of unequal length have no column means. Give `baseline`.")
            self.means[key].add(own, [0])
