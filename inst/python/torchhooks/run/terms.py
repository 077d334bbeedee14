"""The terms of a score: what one pass gives for each row, from its logits or by a function."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..hub.config import class_names
from ..inputs.batch import Batch
from ..inspection.causality import predicting_ids
from ..inspection.infer_axes import infer_axes
from ..modules.outputs import scores_of
from ..utils.errors import ArgumentError, position, shape_text, warn
from ..utils.types import Model, Nested
from ..values.address import Address
from ..values.layout import Layout
from ..values.positions import Positions, Tokens
from ..values.value import Value
from .changes import Changes
from .classes import AND, token_labeller
from .output import raw_scores, scores_by_row
from .passes import Passes, Places
from .scored_tokens import default_columns


class ScoredClasses(NamedTuple):
    """What was scored in each row so far, where that can be said."""

    classes: list[Any] | None  # a class for each row, or for each of its positions
    labels: list[str] | None


class Term:
    """The base of terms. A "place" is where a score is read: a row, or one of its tokens."""

    class_count: int | None = None  # once an output has been read
    layers: Mapping[Address, nn.Module] = {}  # that it reads in place of the output

    def __init__(self, model: Model) -> None:
        self.model = model
        self._warned = False

    def _warn_once(self, kind: str, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(kind, message)

    def kind_of(self, row: int) -> Hashable:
        """Return something that rows must have in common in order to share a pass."""
        return None

    def continued(self, batch: Batch) -> Batch:
        """Return the batch that the model must run for this term."""
        return batch

    def begin(self, batch: Batch) -> Batch:
        """Get ready for a batch of the user's own input, and return it `continued`."""
        return self.continued(batch)

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        """Return each row's score, and settle what `scores` reads until the next batch."""
        raise NotImplementedError

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        """Return the scores [copy, row] of an output that holds the batch `times` over."""
        raise NotImplementedError

    def first_scores(self, passes: Passes, **options: Any) -> Tensor:
        """Run a batch, and return what `per_row` would."""
        return self.per_row(passes.run(**options), passes.batch)

    def scores(self, passes: Passes, times: int = 1, **options: Any) -> Tensor:
        """Run `times` copies of a settled batch in one pass, and return scores as [copy, row]."""
        return self.of_copies(passes.run(times=times, **options), passes.batch, times)

    @property
    def places(self) -> Places | None:
        """Return the rows and columns that were last read, if the output has tokens."""
        return None

    def repeated(self, picks: list[int]) -> "Term":
        """Return a copy that is settled for a pass with the batch's rows `picks`, in that order."""
        return self

    def total(self, output: Nested, batch: Batch) -> Tensor:
        """Return the sum over rows, whose gradient at each row is that row's own."""
        return self.per_row(output, batch).sum()

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        """Return what a plot can mark in each row of a settled batch: where its score is read."""
        return {}

    def total_in(self, batch: Batch, changes: Changes) -> Tensor:
        """Run a batch, and return its `total`."""
        return self.total(changes.forward(batch.model, batch), batch)

    def described(self) -> ScoredClasses:
        return ScoredClasses(None, None)

    def label_of(self, row: int) -> str:
        """Return what to call a row's term beside another."""
        return "a function"


def _has_tokens(scores: Value) -> bool:
    if not scores.has_rows or scores.by_row.hides_padding:
        return False
    return scores.by_row.axes[1] == "token" or (
        scores.by_row.axes[1] is None and scores.origin.has_sequences
    )


class LogitTerm(Term):
    """The base of terms that are summed over places, from the logits at each."""

    def __init__(self, model: Model, positions: Positions | None) -> None:
        super().__init__(model)
        self._positions = positions
        # The row, any column and the result of `_wanted`, for each place that was last read.
        self._settled: tuple[list[int], list[int] | None, Tensor] | None = None

    def _wanted(self, logits: Tensor, places: list[int], batch: Batch) -> Tensor:
        """Return the whole numbers, [place, ...], by which `_at_places` reads the logits."""
        raise NotImplementedError

    def _at_places(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """Return a number for each place, from the logits [place, class]."""
        raise NotImplementedError

    def _columns(self, layout: Layout, tokens: Tokens, classes: int | None) -> list[list[int]]:
        if self._positions is not None:
            return self._positions.columns(tokens, layout, "in the output")
        columns, caveat = default_columns(layout, tokens, classes)
        if caveat:
            self._warn_once("positions", f"{caveat}. Choose the token with `positions`.")
        return columns

    def _places(self, layout: Layout, tokens: Tokens, classes: int | None) -> Places:
        columns = [dict.fromkeys(chosen) for chosen in self._columns(layout, tokens, classes)]
        rows = [row for row, chosen in enumerate(columns) for _ in chosen]
        return rows, [column for chosen in columns for column in chosen]

    def _logits_in(
        self, output: Nested, batch: Batch
    ) -> tuple[Tensor, list[int], list[int] | None]:
        """Return the logits [place, class], and each place's row and any column."""
        tensor = scores_by_row(output, batch)
        if tensor.ndim == 3 and _has_tokens(scores := infer_axes(raw_scores(output, batch))):
            by_row = scores.by_row
            places = self._places(batch.layout, by_row.tokens_on(1), by_row.tensor.shape[-1])
            return by_row.tensor[places], *places
        shape = shape_text(tensor.shape)
        if tensor.ndim not in (1, 2) or len(tensor) != len(batch.rows):
            raise ArgumentError(
                f"The output has shape {shape}, not one score per row and class. "
                "Give `target` as a function that returns one number per row"
                + (", or for a segmenter as target_region()." if tensor.ndim == 4 else ".")
            )
        if self._positions is not None:
            raise ArgumentError(f"The output has shape {shape}, with no tokens for `positions`.")
        return tensor.reshape(len(batch.rows), -1), list(range(len(batch.rows))), None

    def _logits_for(
        self, passes: Passes, **options: Any
    ) -> tuple[Tensor, list[int], list[int] | None]:
        """Run a batch, and return what `_logits_in` would. A language model makes no others."""
        layout = passes.batch.layout
        predicting = predicting_ids(layout)
        if predicting is None or not passes.trims(
            options.get("changes"), options.get("keep", False)
        ):
            return self._logits_in(passes.run(**options), passes.batch)
        real, appended = predicting[1], layout.answer.length if layout.answer else 0
        tokens = Tokens(real, real.shape[1], appended=appended)
        places = self._places(layout, tokens, passes.class_count)
        return passes.run(places, **options)[0], *places

    def _settle(
        self, batch: Batch, logits: Tensor, places: list[int], columns: list[int] | None
    ) -> Tensor:
        self.class_count = logits.shape[1]
        self._settled = places, columns, self._wanted(logits, places, batch)
        return self._of_logits(logits, batch)

    def _of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        assert self._settled is not None
        places, _, wanted = self._settled
        # The copy makes an ordinary tensor of one that was made in inference mode.
        numbers = self._at_places(logits, wanted.to(logits.device, copy=True))
        rows = numbers.new_tensor(places, dtype=torch.int64)
        return numbers.new_zeros(len(batch.rows)).index_add(0, rows, numbers)

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        return self._settle(batch, *self._logits_in(output, batch))

    def first_scores(self, passes: Passes, **options: Any) -> Tensor:
        return self._settle(passes.batch, *self._logits_for(passes, **options))

    def total_in(self, batch: Batch, changes: Changes) -> Tensor:
        if not (passes := Passes(batch)).trims(changes):
            return super().total_in(batch, changes)
        return self.first_scores(passes, changes=changes).sum()

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        scores = scores_by_row(output, batch) if times == 1 else scores_of(output)
        copies = scores.reshape(times, len(batch.rows), -1)
        return torch.stack([self._of_logits(logits, batch) for logits in copies])

    def scores(self, passes: Passes, times: int = 1, **options: Any) -> Tensor:
        if self.places is None:
            return super().scores(passes, times, **options)
        (rows, columns), batch = self.places, passes.batch
        tiled_rows = [copy * len(batch.rows) + row for copy in range(times) for row in rows]
        logits = passes.run((tiled_rows, columns * times), times=times, **options)[0]
        return torch.stack([self._of_logits(of_copy, batch) for of_copy in logits.chunk(times)])

    @property
    def places(self) -> Places | None:
        settled = self._settled
        return None if settled is None or settled[1] is None else (settled[0], settled[1])

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        predicting = predicting_ids(batch.layout) if self.places else None
        if self.places is None or predicting is None or "decoder" in str(predicting[0]):
            return {}
        read = torch.zeros(predicting[1].shape[0], max(self.places[1]) + 1, device="cpu")
        read[self.places] = 1
        return {"read_at": read[:, : predicting[1].shape[1]]}

    def repeated(self, picks: list[int]) -> Term:
        other = copy.copy(self)
        if self._settled is not None:
            places, columns, wanted = self._settled
            by_place: dict[int, list[int]] = {}
            for number, place in enumerate(places):
                by_place.setdefault(place, []).append(number)
            rows = [row for row, pick in enumerate(picks) for _ in by_place[pick]]
            taken = [number for pick in picks for number in by_place[pick]]
            taken_columns = [columns[n] for n in taken] if columns else columns
            other._settled = rows, taken_columns, wanted[taken]
        return other


def classes_at(indices: Tensor, rows: list[int], count: int) -> Tensor:
    """Return the class to read at places in these rows of the input, from `class_indices`.

    The model has `count` classes.
    """
    of_rows = indices[rows if len(indices) > 1 else [0] * len(rows)]
    classes = of_rows[:, 0]
    if indices.shape[1] > 1:
        counts, given = Counter(rows), (of_rows >= 0).sum(1).tolist()
        if any(n not in (1, counts[row]) for row, n in zip(rows, given, strict=True)):
            raise ArgumentError("`target` must have one class for a row, or one for each position.")
        firsts = {row: place for place, row in reversed([*enumerate(rows)])}
        within = [(place - firsts[row]) % given[place] for place, row in enumerate(rows)]
        classes = of_rows[range(len(rows)), within]
    if len(classes) and classes.max() >= count:
        raise ArgumentError(
            f"There is no class {position(int(classes.max()))}; the model has {count}."
        )
    return classes


class ClassTerm(LogitTerm):
    """The logit of a class or token, less that of any that it is set `against`.

    Without `classes`, it is the highest logit.
    """

    def __init__(
        self,
        model: Model,
        positions: Positions | None,
        classes: Tensor | None = None,
        against: Tensor | None = None,
    ) -> None:
        super().__init__(model, positions)
        self._classes, self._against = classes, against
        self._chosen: dict[int, list[list[int]]] = {}  # by row, the one or two at each place

    def _wanted(self, logits: Tensor, places: list[int], batch: Batch) -> Tensor:
        rows = [batch.rows[place] for place in places]
        given = (side for side in (self._classes, self._against) if side is not None)
        sides = [classes_at(side, rows, logits.shape[1]) for side in given]
        wanted = torch.stack(sides or [logits.argmax(1).cpu()], 1)
        self._chosen |= {row: [] for row in rows}
        for row, classes in zip(rows, wanted.tolist(), strict=True):
            self._chosen[row].append(classes)
        return wanted

    def _at_places(self, logits: Tensor, wanted: Tensor) -> Tensor:
        picked = logits.gather(1, wanted)
        return picked[:, 0] if self._against is None else picked[:, 0] - picked[:, 1]

    @cached_property
    def _labeller(self) -> Callable[[int], str] | None:
        """Return the function from a class to its label, if the classes have any."""
        if (names := class_names(self.model)) is not None:
            is_one_logit = len(names) == 2 and self.class_count == 1  # which is the second class's
            return [*names[is_one_logit:], "no object"].__getitem__  # a detector's last class
        label = token_labeller(self.model)
        return None if self.places is None or label is str else label

    def _distinct(self, row: int) -> list[list[int]]:
        chosen = self._chosen[row]
        return chosen[:1] if chosen.count(chosen[0]) == len(chosen) else chosen

    def label_of(self, row: int) -> str:
        label = self._labeller or (lambda index: f"position {position(index)}")
        return AND.join(
            label(classes[0])
            if len(classes) == 1
            else " versus ".join(label(index).partition(", ")[0] for index in classes)
            for classes in self._distinct(row)
        )

    def described(self) -> ScoredClasses:
        rows = sorted(self._chosen)
        classes = [[chosen[0] for chosen in self._distinct(row)] for row in rows]
        is_flat = all(len(of_row) == 1 for of_row in classes)
        has_labels = self._labeller is not None or self._against is not None or not is_flat
        return ScoredClasses(
            ([of_row[0] for of_row in classes] if is_flat else classes) or None,
            list(map(self.label_of, rows)) if rows and has_labels else None,
        )
