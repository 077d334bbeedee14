"""Where the values come from that are put in: another input, or the means over one."""

from collections import defaultdict
from dataclasses import replace

from ...inputs.arrays import with_columns_of
from ...inputs.batch import Batch, without_cache
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...run.changes import Changes
from ...run.loop import Job
from ...run.passes import Passes, without_logits
from ...run.score import Score
from ...run.terms import Term
from ...utils.errors import ArgumentError, InputError, listing, position, warn
from ...utils.means import Mean
from ...utils.types import Element, Input, Model
from ...values.address import Key
from ...values.selection import Selection

_KEPT_IN_A_MEAN = ("head", "channel", "feature")
_ROUNDING = 1e-4  # the relative error of a score


class UnitMeans(Job):
    """The job that finds each unit's mean over all rows and real positions."""

    any_order = True
    keeps_rows = uses_cache = False

    def __init__(
        self,
        layers: Selection,
        score: Score | None = None,
        element: Element = None,
        as_edit: bool = True,
    ) -> None:
        self.layers, self.addresses, self._score, self._element = (
            layers,
            list(layers),
            score,
            element,
        )
        self.reads, self.reads_elements = list(layers.values()), element is not None
        self._as_edit = as_edit
        self.of: dict[Key, Mean] = defaultdict(Mean)

    def prepared(self, batch: Batch) -> Batch:
        return self._score.prepared(batch) if self._score else batch

    def run(self, batch: Batch) -> None:
        with (
            Changes(
                self.layers, keep=True, as_edit=self._as_edit, element=self._element
            ) as changes,
            without_logits(batch, changes),
        ):
            changes.forward(batch.model, without_cache(batch))
        for key, by_row in changes.by_row().items():
            axes = by_row.axes
            kept = [n for n, name in enumerate(axes) if name in _KEPT_IN_A_MEAN] or [len(axes) - 1]
            others = [n for n in range(len(axes)) if n not in kept or n == 0]
            self.of[key].add(by_row.tensor, others, by_row.real())


def paired_inputs(model: Model, x: Input, source: Input | None) -> tuple[Source, Source | None]:
    """Return the sources of `x` and of its partner, whose rows must be as long."""
    inputs = source_for(model, x)
    try:
        donor = None if source is None else source_for(model, with_columns_of(x, source, "source"))
    except InputError as error:
        raise InputError(f"In `source`: {error}") from error
    if inputs.size is None:
        raise ArgumentError("`x` must have a known length.")
    if donor is not None:
        inputs.check_partner(donor, "source")
    return inputs, donor


def partner_passes(donor: Source, batch: Batch, score: Score, term: Term) -> Passes:
    """Return the passes over the partners of a batch's rows, which edits take for those rows."""
    rows = [0] * len(batch.rows) if donor.size == 1 else batch.rows
    partners = replace(donor.take(rows), rows=batch.rows, labels=batch.labels, among=batch.among)
    passes = Passes(term.continued(score.prepared(partners)))
    sequences = (side.layout.sequences.values() for side in (batch, passes.batch))
    for ours, theirs in zip(*sequences, strict=False):
        masks = zip(batch.rows, ours.real.tolist(), theirs.real.tolist(), strict=False)
        if unequal := [position(row) for row, a, b in masks if a != b]:
            raise InputError(
                f"Rows {listing(unequal, quote='')} of `x` and `source` differ in size or in their "
                "number of tokens."
            )
    return passes


def is_rounding(gap: float, magnitude: float) -> bool:
    return abs(gap) <= _ROUNDING * magnitude


def gap_between(x_score: float, source_score: float, magnitude: float) -> float:
    """Return how far the mean score of `source` is above that of `x`, or with a warning 0."""
    if not is_rounding(source_score - x_score, magnitude):
        return source_score - x_score
    warn(
        "equal_scores",
        "`x` and `source` have the same mean score, so there is nothing to recover. If rows are "
        "patched in both directions, give each its own `target`.",
    )
    return 0
