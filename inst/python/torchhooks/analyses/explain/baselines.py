"""The baseline of an attribution: the input that each row is compared with."""

from collections import defaultdict
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...hub.tokenizer import tokenizer_if_any
from ...inputs.arrays import as_array, with_columns_of
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.described import Images, as_images, as_strings
from ...inputs.row_array import RowArray
from ...inputs.source import Source
from ...run.changes import Changes
from ...run.loop import Job, Loop
from ...utils.errors import ArgumentError, InputError, counted, shape_text, warn
from ...utils.means import Mean
from ...utils.nested import Path, tensor_paths
from ...utils.packages import require
from ...utils.rows import Rows
from ...utils.tensors import to_tensor
from ...utils.types import Input, Model
from ...values.address import Address
from ...values.selection import Selection
from .arguments import sound_in
from .lookups import Lookup, embeddings_of
from .subject import held_by

_FEWEST_FOR_MEANS = 10
_SCALARS = (bool, int, float, str, type(None))


class Baseline:
    """The user's `baseline`, or the default for each kind of data.

    Attributes:
        words: Its description for each argument, once it has been applied to a batch.
        background: Any rows that serve as the baseline in turn, and `count` is how many.
        draws: With a background, which of its rows each row of the next batch gets.
    """

    def __init__(
        self, baseline: Input, model: Model, x: Input, loop: Loop, background: Input = None
    ) -> None:
        if baseline is not None and background is not None:
            raise ArgumentError("Give a `baseline` or a `background`, not both.")
        self.words: dict[Path, str] = {}
        self._given = {"baseline": baseline, "background": background}
        self._baseline, self._model, self._x = baseline, model, x
        self._loop, self._source = loop, loop.source
        self._means: dict[Path | Address, Tensor] = {}
        self._other: Source | None = None
        if isinstance(baseline, Real) and not np.isfinite(float(baseline)):
            raise ArgumentError(f"`baseline` must be finite, not {baseline}.")
        self.background = None if background is None else self._like_x(background, "background")
        self.count = 1 if self.background is None else self._checked_size(self.background)
        self.draws: list[int] | None = None

    def _checked_size(self, background: Source) -> int:
        if background.size is None or not background.can_be_split:
            raise InputError("The rows of `background` must be known, as those of a table are.")
        if set(background.row_dims.values()) != set(self._source.row_dims.values()):
            raise InputError("Give both `x` and `background` through as_rows(), with one `dim`.")
        sides = [side for side in (self._source, background) if side.text is not None]
        lengths = {side.text.length(row) for side in sides if side.text for row in side.all_rows()}
        if len(lengths) > 1:
            raise InputError("Texts and their `background` must all have equally many tokens.")
        return background.size

    def plain(self) -> dict[str, Any] | None:
        """Return what the user gave as plain data, for a result to keep, or None if it is none."""
        given = {name: _as_plain(own) for name, own in self._given.items() if own is not None}
        return None if any(own is None for own in given.values()) else given

    def of(
        self, batch: Batch, kinds: dict[Path, str], lookups: dict[Path, list[Lookup]]
    ) -> tuple[Batch, dict[Address, Tensor]]:
        """Return the batch with the baseline as its data, and mean vectors for some embeddings.

        The vectors are for the look-ups whose baseline no id can stand for.
        """
        baseline_batch = batch
        vectors: dict[Address, Tensor] = {}
        for path, kind in kinds.items():
            argument = batch.argument(path)
            if self.background is not None:
                new = self._rows_of(self.background, self.draws or [], batch, path, "background")
                words = f"each of the background's {counted(self.count, 'row')}"
            elif self._baseline is not None:
                new, words = self._from_user(batch, path, kind)
            elif kind == "table" and _padding_id(lookups[path], argument) is None:
                new = self._column_means(batch, path, lookups)
                whose = "`x`" if self._table is self._source else "the training data"
                words = f"the column means of {whose}"
                looked_up = (lookup.address for lookup in lookups[path])
                vectors |= {address: self._means[address] for address in looked_up}
            else:
                new, words = self._default(batch, path, kind, lookups[path])
            new = new.to(argument).expand_as(argument)
            baseline_batch = baseline_batch.with_argument(path, new)
            self.words[path] = words
        return baseline_batch, vectors

    def _default(
        self, batch: Batch, path: Path, kind: str, lookups: list[Lookup]
    ) -> tuple[Tensor, str]:
        """Return padding, silence or zero, as suits the kind of data, with its description."""
        argument = batch.argument(path)
        if kind == "text" and (tokenizer := tokenizer_if_any(batch.model)):
            ids, words = _with_token(batch, path, tokenizer.pad_id)
            return ids, f"the padding {words}"
        if kind in ("text", "table"):
            padding = _padding_id(lookups, argument) or 0
            return torch.full_like(argument, padding), f"the id {padding}"
        sound = sound_in(self._source)
        silence = sound.silence().get(path[-1]) if sound else None
        words = {"sound": "silence", "picture": "zero after normalisation"}.get(kind, "zero")
        return (argument.new_zeros(()) if silence is None else silence), words

    @cached_property
    def _table(self) -> Source:
        """Return the rows whose column means are the baseline.

        One row would be its own mean, so a Learner's training data then stands in.
        """
        size = self._source.size
        train = getattr(getattr(self._model, "dls", None), "train", None)
        if size and 1 < size < _FEWEST_FOR_MEANS and getattr(train, "n", None):
            warn(
                "baseline",
                f"The baseline is the column means of these {size} rows alone, so what they share "
                "gets no credit. Give the training table as `background`, or a `baseline`.",
            )
        if size != 1:
            return self._source
        if not getattr(train, "n", None):
            raise InputError(
                "A table's baseline is its column means, and `x` has only one row. Give "
                "the training table as `background`, its column means as `baseline`, or more rows."
            )
        return source_for(self._model, train)

    def _column_means(self, batch: Batch, path: Path, lookups: dict[Path, list[Lookup]]) -> Tensor:
        """Return the argument with each column at its mean, except for columns of ids.

        Ids stay as they are, and their embeddings' vectors get the mean.
        """
        argument = batch.argument(path)
        if not (argument.is_floating_point() or lookups[path]):
            raise InputError(f"Argument '{path[-1]}' holds ids, with no mean. Give `baseline`.")
        if not self._means:
            job = _Means(embeddings_of(lookups), batch)
            self._loop.run(job, source=self._table)
            self._means = {key: mean.value for key, mean in job.means.items()}
        if not argument.is_floating_point():
            return argument
        means = self._means[path].to(argument).expand_as(argument).clone()
        ids = [column for lookup in lookups[path] for column in (lookup.columns or {}).values()]
        means.view(len(argument), -1)[:, ids] = argument.reshape(len(argument), -1)[:, ids]
        return means

    def _from_user(self, batch: Batch, path: Path, kind: str) -> tuple[Tensor, str]:
        """Return the user's baseline for one argument, with its description."""
        baseline = self._baseline
        argument = batch.argument(path)
        token = self._token(batch) if kind == "text" else None
        if token is not None:
            ids, words = _with_token(batch, path, token)
            return ids, f"the {words}"
        if isinstance(baseline, Real):
            if not (argument.is_floating_point() or float(baseline).is_integer()):
                raise ArgumentError(f"Argument '{path[-1]}' holds ids, which cannot be {baseline}.")
            return torch.full_like(argument, float(baseline)), f"{float(baseline):g} in every cell"
        self._other = self._other or self._other_source(batch, path)
        other = self._other
        values = self._rows_of(
            other, [0] if other.size == 1 else batch.rows, batch, path, "baseline"
        )
        return values, "the given row" if other.size == 1 else "the given rows"

    def _rows_of(self, other: Source, rows: Rows, batch: Batch, path: Path, name: str) -> Tensor:
        """Return one argument for some rows of another input, which may repeat."""
        distinct, argument = (
            {row: place for place, row in enumerate(dict.fromkeys(rows))},
            batch.argument(path),
        )
        values = dict(tensor_paths(other.take(list(distinct)).layout.inputs)).get(path)
        if values is None or values.shape[1:] != argument.shape[1:]:
            has = "nothing" if values is None else f"rows of {shape_text(values.shape[1:])}"
            raise InputError(
                f"For argument '{path[-1]}', `x` has rows of {shape_text(argument.shape[1:])}, but "
                f"`{name}` has {has}."
            )
        if values.is_floating_point() and not argument.is_floating_point() and values.frac().any():
            raise InputError(f"Argument '{path[-1]}' holds ids, but `{name}` has fractions.")
        return values if len(distinct) == len(rows) else values[[distinct[row] for row in rows]]

    def _token(self, batch: Batch) -> int | None:
        """Return the id of the one token that the baseline names by id or by text, or else None."""
        tokenizer = tokenizer_if_any(batch.model)
        texts = as_strings(self._baseline, "baseline")
        if isinstance(self._baseline, Real) and float(self._baseline).is_integer():
            return int(float(self._baseline))
        if tokenizer is None or texts is None or len(texts) != 1:
            return None
        ids = tokenizer.tokenize(2, text=texts[0], add_special_tokens=False)["input_ids"]
        return int(ids[0]) if len(ids) == 1 else None

    def _other_source(self, batch: Batch, path: Path) -> Source:
        """Read a baseline that is an input of its own, or one row of an array."""
        baseline = self._baseline
        shape = None if hasattr(baseline, "columns") else getattr(as_array(baseline), "shape", None)
        if shape == batch.argument(path).shape[1:]:
            baseline = as_array(baseline)[None]
            if path in self._source.row_dims:
                baseline = RowArray(baseline, self._source.row_dims[path])
        other = self._like_x(baseline, "baseline")
        self._source.check_partner(other, "baseline")
        return other

    def _like_x(self, other: Input, name: str) -> Source:
        """Return the source of another input, prepared in the same way as `x`."""
        if isinstance(self._x, Images) and as_strings(other, name):
            other = as_images(other, *self._x.settings)
        elif hasattr(other, "columns") and hasattr(self._x, "columns"):
            other = with_columns_of(self._x, other, name)
        try:
            return source_for(self._model, other)
        except InputError as error:
            raise InputError(f"In `{name}`: {error}") from error


def _as_plain(given: Input) -> Any:
    """Return an input as data that torch.load() opens untrusted, or None if it cannot be."""
    if hasattr(given, "columns"):
        columns = {name: given[name].tolist() for name in given.columns}
        is_plain = all(type(cell) in _SCALARS for own in columns.values() for cell in own)
        return {"columns": columns} if is_plain else None
    if isinstance(given, Tensor) or (isinstance(given, np.ndarray) and given.dtype.kind in "biuf"):
        return to_tensor(given).cpu()
    items = given if isinstance(given, list) else [given]
    return given if all(type(item) in _SCALARS for item in items) else None


def from_plain(plain: Any) -> Input:
    return require("pandas").DataFrame(plain["columns"]) if isinstance(plain, dict) else plain


def _padding_id(lookups: list[Lookup], ids: Tensor) -> int | None:
    """Return the padding id of the one embedding that looks up all the columns, or else None.

    Columns that have such an embedding are taken to be tokens.
    """
    if len(lookups) != 1 or ids.ndim != 2 or ids.is_floating_point():
        return None
    takes_all = lookups[0].columns is None or len(lookups[0].columns) == ids.shape[1] > 1
    return getattr(lookups[0].module, "padding_idx", None) if takes_all else None


def _with_token(batch: Batch, path: Path, token: int) -> tuple[Tensor, str]:
    """Return the ids with `token` in place of all but the special tokens, and a description."""
    ids, tokenizer = batch.argument(path), tokenizer_if_any(batch.model)
    if tokenizer is None:
        return torch.full_like(ids, token), f"id {token}"
    backend = tokenizer.backend
    if not 0 <= token < len(backend):
        raise ArgumentError(f"There is no token with the id {token}.")
    special = ids.new_tensor([i for i in backend.all_special_ids if i != backend.unk_token_id])
    kept, which = torch.isin(ids, special), "special"
    texts = batch.layout.labels.texts
    if texts and (roles := texts.token_columns(batch.rows).get("role")):
        kept |= kept.new_tensor([not role for role in roles]).view_as(ids)
        which = "template's"
    return ids.where(kept, token), f"token {tokenizer.label(token)}, with the {which} tokens kept"


class _Means(Job):
    """A job that averages layers' values, and tables of floats, over the rows.

    The tables are those among the arguments of the batch `like`.
    """

    keeps_rows = False

    def __init__(self, layers: Selection, like: Batch) -> None:
        self._layers = layers
        self._paths = [
            path
            for path, tensor in tensor_paths(like.layout.inputs)
            if tensor.ndim in (1, 2) and tensor.is_floating_point()
        ]
        self.means: dict[Path | Address, Mean] = defaultdict(Mean)

    def run(self, batch: Batch) -> None:
        tensors: dict[Any, Tensor] = {path: batch.argument(path) for path in self._paths}
        with Changes(self._layers, keep=True, as_edit=True) as changes, torch.no_grad():
            if self._layers:
                changes.forward(batch.model, batch.copy())
        tensors |= {address: value.tensor for address, value in held_by(changes).items()}
        for key, tensor in tensors.items():
            if key in self.means and self.means[key].counts.shape[1:] != tensor.shape[1:]:
                raise InputError("Rows of unequal length have no column means. Give `baseline`.")
            self.means[key].add(tensor, [0])
