"""The number to be explained for each row: a class's score, or a function of the output."""

import copy
import difflib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hooks.conform import as_result
from ..hooks.unpadded import by_length, has_our_padding, padded_among
from ..hub.config import class_names
from ..hub.tokenizer import tokenizer_of
from ..inputs.batch import Batch
from ..inspection.infer_axes import infer_axes, is_squeezed
from ..modules.models import as_module
from ..modules.outputs import scores_of
from ..utils.errors import (
    ArgumentError,
    InputError,
    check_count,
    counted,
    listing,
    position,
    shape_text,
    warn,
)
from ..utils.nested import map_tensors, set_at
from ..utils.rows import take_rows
from ..utils.tensors import as_vector
from ..utils.types import ArrayLike, Model, Nested
from ..values.positions import Positions
from ..values.value import Value
from .output import outputs_of, raw_scores, scores_by_row
from .scored_tokens import default_columns

Classes = int | str | Sequence[int | str] | np.ndarray | Tensor  # one for all rows, or one for each


def _index_of(label: str, labels: list[str]) -> int:
    """Find a class by its whole label, or by one of its comma-separated synonyms."""
    synonyms = [[part.strip().lower() for part in whole.split(",")] for whole in labels]
    matches = [i for i, whole in enumerate(labels) if whole == label]
    matches = matches or [i for i, parts in enumerate(synonyms) if label.lower() in parts]
    if len(matches) > 1:
        numbers = listing(map(position, matches), quote="")
        raise ArgumentError(f"Classes {numbers} are all '{label}'.")
    if not matches:
        all_synonyms = [part for parts in synonyms for part in parts]
        near = [part for part in all_synonyms if label.lower() in part.split()]
        near = near or difflib.get_close_matches(label.lower(), all_synonyms)
        hint = f"Did you mean {listing(near)}?" if near else "class_names() lists them."
        raise ArgumentError(f"No class is labelled '{label}'. {hint}")
    return matches[0]


def _has_tokens(scores: Value) -> bool:
    if not scores.has_rows or scores.by_row.hides_padding:
        return False
    return scores.by_row.axes[1] == "token" or (
        scores.by_row.axes[1] is None and scores.origin.has_sequences
    )


def _detached_but_for(rows: list[int], size: int, tensor: Tensor) -> Tensor:
    """Detach all but some rows of a tensor, if it has `size` rows."""
    has_rows = tensor.shape[:1] == (size,) and tensor.requires_grad
    index = torch.tensor(rows, device=tensor.device)
    return tensor.detach().index_copy(0, index, tensor[index]) if has_rows else tensor


class Versus:
    """A target that is the score of `a` less that of `b`, as `versus` makes it.

    Attributes:
        a: The class or token whose score is taken: one for all rows, or one for each.
        b: The class or token whose score is subtracted, in the same form.
    """

    def __init__(self, a: Classes, b: Classes) -> None:
        self.a, self.b = a, b

    def __repr__(self) -> str:
        return f"versus({self.a!r}, {self.b!r})"


def versus(a: Classes, b: Classes) -> Versus:
    """Return a `target` that is the score of `a` less that of `b`.

    Args:
        a: A class or a token, by its text or its index from 0: one for all rows, or one for each.
        b: The class or token to compare it with, in the same form.

    >>> slopes = layer_gradients(model, x, "2", target=versus(0, 2))
    >>> slopes["2"][0].tolist()
    [1.0, 0.0, -1.0]
    """
    if any(side is None or callable(side) or isinstance(side, Versus) for side in (a, b)):
        raise ArgumentError("versus() compares classes or tokens, by number or by text.")
    return Versus(a, b)


def token_labeller(model: Model) -> Callable[[int], str]:
    """Return a function from a token's id to its text, or `str` if there is no tokenizer."""
    try:
        return tokenizer_of(as_module(model)).label
    except InputError:
        return str


def _token_of(text: str, model: Model) -> int:
    """Return the id of the one token that `text` is."""
    try:
        tokenizer = tokenizer_of(as_module(model))
    except InputError:
        raise ArgumentError(
            f"The model has no class labels, so give '{text}' by its index. A token's index is "
            f"its id{f' plus {position(0)}' if position(0) else ''}."
        ) from None
    backend = tokenizer.backend
    ids = tokenizer.tokenize(len(text) * 4 + 4, text=text, add_special_tokens=False)["input_ids"]
    if len(ids) == 2 and not tokenizer.label(ids[0]):  # SentencePiece puts a space first
        ids = ids[1:]
    if len(ids) != 1 or (ids[0] == backend.unk_token_id and text != backend.unk_token):
        hint = "" if text.startswith(" ") else " Within a text, most words begin with a space."
        raise ArgumentError(
            f"The target '{text}' is not one token: it splits into "
            f"{listing(map(tokenizer.label, ids), 12) or 'none'}.{hint}"
        )
    return int(ids[0])


def _classes(target: ArrayLike, model: Model, rows: int | None) -> Tensor:
    """Return the indices of a target's classes or tokens: one for all rows, or one for each."""
    items = as_vector(target).tolist()
    labels = class_names(model) if any(isinstance(item, str) for item in items) else None

    def index(item: object) -> int:
        if not isinstance(item, str):
            return check_count(item, "target", 0)
        return _token_of(item, model) if labels is None else _index_of(item, labels)

    indices = {item: index(item) for item in dict.fromkeys(items)}
    if len(items) not in (1, rows):
        raise ArgumentError(f"`target` has {len(items)} classes for {rows} rows.")
    return torch.tensor([indices[item] for item in items])


class Target:
    """The user's `target`, which turns a model's output into one number for each row.

    It is a class or token, a `Versus`, a function of the output, or None for the highest score. A
    "place" is where a score is read: a row of the batch, or one of that row's tokens.
    """

    def __init__(
        self, target: Any, model: Model, rows: int | None, positions: ArrayLike | None = None
    ) -> None:
        if callable(target) and positions is not None:
            raise ArgumentError("A `target` that is a function picks its own `positions`.")
        self.model, self.module = model, as_module(model)
        self.class_count: int | None = None  # once an output has been read
        self._positions = None if positions is None else Positions(positions)
        self._warned = False
        self._fn = target if callable(target) else None
        self.chosen: dict[int, int] = {}  # the class of each row so far
        self._against = _classes(target.b, model, rows) if isinstance(target, Versus) else None
        target = target.a if isinstance(target, Versus) else target
        self._classes = None if target is None or self._fn else _classes(target, model, rows)
        self.is_function = self._fn is not None
        self.is_one_class = self._fn is None and self._against is None
        # The rows, any columns, and the classes at which `per_row` last read the scores.
        self._settled: tuple[list[int], list[int] | None, Tensor] | None = None

    def _warn_once(self, kind: str, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(kind, message)

    def _columns(self, scores: Value) -> list[list[int]]:
        if self._positions is not None:
            return self._positions.columns(
                scores.by_row.tokens_on(1), scores.layout, "in the output"
            )
        columns, caveat = default_columns(scores)
        if caveat:
            self._warn_once("positions", f"{caveat}. Choose the token with `positions`.")
        return columns

    def _per_class(
        self, output: Nested, batch: Batch
    ) -> tuple[Tensor, list[int], list[int] | None]:
        """Return the scores [place, class], and each place's row and any column."""
        tensor = scores_by_row(output, batch)
        if tensor.ndim == 3 and _has_tokens(scores := infer_axes(raw_scores(output, batch))):
            columns = [list(dict.fromkeys(chosen)) for chosen in self._columns(scores)]
            rows = [row for row, chosen in enumerate(columns) for _ in chosen]
            flat = [column for chosen in columns for column in chosen]
            return scores.by_row.tensor[rows, flat], rows, flat
        shape = shape_text(tensor.shape)
        if tensor.ndim not in (1, 2) or len(tensor) != len(batch.rows):
            raise ArgumentError(
                f"The output has shape {shape}, not one score per row and class. "
                "Give `target` as a function that returns one number per row."
            )
        if self._positions is not None:
            raise ArgumentError(f"The output has shape {shape}, with no tokens for `positions`.")
        return tensor.reshape(len(batch.rows), -1), list(range(len(batch.rows))), None

    def classes_for(self, scores: Tensor, rows: list[int], wanted: Tensor | None = None) -> Tensor:
        """Return the class to read in each of the scores [place, class] of these input rows.

        That is the one in `wanted`, or else the target's, or else that with the highest score.
        """
        wanted = self._classes if wanted is None else wanted
        if wanted is None:
            return scores.argmax(1).cpu()
        classes = wanted.expand(len(scores)) if len(wanted) == 1 else take_rows(wanted, rows)
        if classes.max() >= scores.shape[1]:
            raise ArgumentError(
                f"There is no class {position(int(classes.max()))}; "
                f"the model has {scores.shape[1]}."
            )
        return classes

    def _summed(self, scores: Tensor, places: list[int], classes: Tensor, batch: Batch) -> Tensor:
        """Sum each row's scores for `classes` over its places, less those it is set against."""
        # The copies make ordinary tensors of those that were made in inference mode.
        picked = scores.gather(1, classes.to(scores.device, copy=True)[:, None])[:, 0]
        if self._against is not None:
            others = self.classes_for(scores, [batch.rows[n] for n in places], self._against)
            picked = picked - scores.gather(1, others.to(scores.device, copy=True)[:, None])[:, 0]
        rows = picked.new_tensor(places, dtype=torch.int64)
        return picked.new_zeros(len(batch.rows)).index_add(0, rows, picked)

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        """Return each row's score.

        This also settles which classes and positions `of_logits` reads, until the next batch.
        """
        if self._fn is not None:
            return self.of_copies(output, batch, 1)[0]
        scores, places, columns = self._per_class(output, batch)
        rows = [batch.rows[place] for place in places]
        classes = self.classes_for(scores, rows)
        self.chosen.update(zip(rows, classes.tolist(), strict=True))
        self._settled, self.class_count = (places, columns, classes), scores.shape[1]
        return self._summed(scores, places, classes, batch)

    def repeated(self, picks: list[int]) -> "Target":
        """Return a copy that is settled for a pass with the batch's rows `picks`, in that order."""
        other = copy.copy(self)
        if self._settled is not None:
            places, columns, classes = self._settled
            by_place: dict[int, list[int]] = {}
            for number, place in enumerate(places):
                by_place.setdefault(place, []).append(number)
            rows = [row for row, pick in enumerate(picks) for _ in by_place[pick]]
            taken = [number for pick in picks for number in by_place[pick]]
            taken_columns = [columns[n] for n in taken] if columns else columns
            other._settled = rows, taken_columns, classes[taken]
        return other

    def described(self) -> tuple[list[int] | None, list[str] | None]:
        """Return the class of each row so far, and its label if the classes have any."""
        rows = sorted(self.chosen)
        chosen = [self.chosen[row] for row in rows]
        names, label = class_names(self.model), token_labeller(self.model)
        has_token_labels = self.places is not None and label is not str
        if not chosen or (names is None and not has_token_labels):
            return chosen or None, None
        if names is not None:
            if len(names) == 2 and self.class_count == 1:  # a single logit is the second class's
                names = names[1:]
            label = names.__getitem__
        if self._against is None:
            return chosen, list(map(label, chosen))
        others = self._against.expand(len(rows)) if len(self._against) == 1 else self._against[rows]
        pairs = zip(chosen, others.tolist(), strict=True)
        return chosen, [" versus ".join(label(n).partition(", ")[0] for n in two) for two in pairs]

    @property
    def places(self) -> tuple[list[int], list[int]] | None:
        """Return the rows and columns that were last read, if the output has tokens."""
        settled = self._settled
        return None if settled is None or settled[1] is None else (settled[0], settled[1])

    def of_logits(self, scores: Tensor, batch: Batch) -> Tensor:
        """Return each row's score from logits [place, class], as `per_row` has settled."""
        assert self._settled is not None
        return self._summed(scores, self._settled[0], self._settled[2], batch)

    def _of_function(self, output: Nested, batch: Batch) -> Any:
        """Call the target's function on an output.

        If it gives a number for each row, or their sum, each row counts as it would without
        padding.
        """
        fn, layout, size = self._fn, batch.layout, len(batch.rows)
        assert fn is not None
        if not layout.is_whole_input:
            for member in outputs_of(output, batch):
                if is_squeezed(member):
                    output = set_at(output, member.path, member.tensor[None])
        result = fn(output)
        if not has_our_padding(layout) or not isinstance(result, Tensor | np.ndarray):
            return result

        first = as_result(result)
        is_sum = first.ndim == 0 and "Sum" in type(first.grad_fn).__name__
        if not (is_sum or first.numel() == size):
            return result

        def of_rows(cut: Nested, rows: list[int]) -> Tensor:
            if is_sum:  # of which only the gradient counts
                return fn(map_tensors(partial(_detached_but_for, rows, size), cut))
            return as_result(fn(cut)).reshape(size)

        def merge(scores: Tensor, part: Tensor, rows: list[int]) -> Tensor:
            if is_sum:
                return (part if scores is first else scores + part).sum()
            return scores.index_put((torch.tensor(rows),), part[rows])

        padded = padded_among(
            {member.path: infer_axes(member) for member in outputs_of(output, batch)}
        )
        first = first if is_sum else first.reshape(size)
        return by_length("`target`", output, padded, of_rows, merge, first)

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        """Return the scores [copy, row] of an output that holds the batch `times` over.

        Unless the target is a function, the output must have no tokens.
        """
        size = len(batch.rows)
        if self._fn is None:
            scores = scores_by_row(output, batch) if times == 1 else scores_of(output)
            copies = scores.reshape(times, size, -1)
            return torch.stack([self.of_logits(logits, batch) for logits in copies])

        def part(number: int, tensor: Tensor) -> Tensor:
            return tensor.chunk(times)[number] if tensor.shape[:1] == (times * size,) else tensor

        outputs = [output]
        if times != 1:
            outputs = [map_tensors(partial(part, n), output) for n in range(times)]
        values = [as_result(self._of_function(of_copy, batch)) for of_copy in outputs]
        if any(value.numel() != size for value in values):
            raise ArgumentError("`target` must give one number for each row.")
        return torch.stack([value.reshape(size) for value in values])

    def total(self, output: Nested, batch: Batch) -> Tensor:
        """Return the sum over rows, whose gradient at each row is that row's own."""
        if self._fn is not None:
            values = self._of_function(output, batch)
            if not isinstance(values, Tensor) or not values.requires_grad:
                raise ArgumentError("`target` must compute a tensor from the output it is given.")
            if any(
                s.is_padded and values.shape[:2] == s.real.shape
                for s in batch.layout.sequences.values()
            ):
                self._warn_once(
                    "padding",
                    "`target` gave numbers for each token, and their sum includes the padding. "
                    "Return one number per row, or give a class as `target` with `positions`.",
                )
            elif values.numel() < len(batch.rows) and "Sum" not in type(values.grad_fn).__name__:
                self._warn_once(
                    "target",
                    f"`target` gave {counted(values.numel(), 'number')} for {len(batch.rows)} "
                    "rows. Unless that is a sum over them, a row's gradient depends on its batch. "
                    "Return one number per row.",
                )
            return values.sum()
        return self.per_row(output, batch).sum()
