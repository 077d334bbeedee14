"""The job of `attribution`, which runs a method on each batch and labels the results."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...modules.layers import ROOT
from ...run.loop import Loop
from ...run.score import Score
from ...run.terms import ClassTerm
from ...utils.errors import (
    ArgumentError,
    check_choice,
    check_count,
    counted,
    listing,
    position,
    warn,
)
from ...utils.rows import KeyedRows
from ...utils.types import ArrayLike
from ...values.results import labelled, with_labels
from . import coalitions, methods
from .arguments import data_arguments, picture_in, sound_in
from .choose_subjects import Chooser
from .explaining import Explaining, Numbers
from .groups import Grouping, Groups
from .subject import Scorer, Subject

SLOPES = ("gradient", "smoothgrad")
WITHOUT_GRADIENTS = ("occlusion", "shapley")
METHODS = ("integrated_gradients", "gradient", "gradient_x_input", "smoothgrad", *WITHOUT_GRADIENTS)
_SAMPLES, _ORDERS, _FEWEST_ORDERS, _MOST_STEPS = 32, 64, 4, 4096
_UNEVEN_PATH = (
    "The score may jump on the way from the baseline, or hardly change. Try another `baseline`, "
    f"or more `steps` than {methods.STEPS[-1]}."
)


@dataclass
class Settings:
    """The checked options of an attribution."""

    method: str
    steps: int | None
    window: ArrayLike | None
    stride: ArrayLike | None
    noise: float
    norm: bool
    is_grouped: bool

    def __post_init__(self) -> None:
        check_choice(self.method, "method", METHODS)
        self.steps = None if self.steps is None else check_count(self.steps, "steps")
        if self.steps and self.steps > _MOST_STEPS:
            raise ArgumentError(f"`steps` can be at most {_MOST_STEPS}, not {self.steps}.")
        if not (isinstance(self.noise, Real) and 0 <= float(self.noise) < torch.inf):
            raise ArgumentError(f"`noise` must be a number of at least 0, not {self.noise!r}.")
        is_random = self.method in ("smoothgrad", "shapley")
        self.seed: int = int(torch.randint(2**31, ())) if is_random else 0
        self.window = methods.as_sides(self.window, "window")
        self.stride = methods.as_sides(self.stride, "stride")
        if (self.window or self.stride) and (self.is_grouped or self.method == "shapley"):
            raise ArgumentError("Groups are removed whole, so they take no `window` or `stride`.")
        if self.norm and self.method not in SLOPES:
            raise ArgumentError("`norm` is for the methods 'gradient' and 'smoothgrad'.")


class Attributing(Explaining):
    """The job that computes each batch's attributions, and notes what `report` warns of."""

    def __init__(
        self,
        loop: Loop,
        chooser: Chooser,
        score: Score,
        batch_size: int | None,
        settings: Settings,
        grouping: Grouping | None,
        max_bytes: float | None,
    ) -> None:
        super().__init__(loop, chooser, score, batch_size)
        self._settings, self._grouping = settings, grouping
        self._runs_rows_once = settings.method.startswith("gradient") and chooser.baseline is None
        if self._runs_rows_once and grouping is None:
            self.padding = "slower"
        self._baselines = chooser.baseline.count if chooser.baseline else 1
        self.table = KeyedRows[Any](self.source.size, max_bytes, "Explain fewer rows at a time.")
        self.subjects: dict[str, Subject] = {}
        self._misses: dict[int, float] = {}
        self._reached: set[str] = set()
        self._cancels = False

    def _groups(self, batch: Batch, subjects: list[Subject]) -> list[Groups]:
        by = self._grouping
        return [by.of(batch, subject) if by else Groups.singly(subject) for subject in subjects]

    def run(self, batch: Batch) -> None:
        """Run a batch. Where it can, the pass for the slopes also gives the scores of classes."""
        are_classes = all(type(term) is ClassTerm for _, term in self.score.terms)
        if not (self._runs_rows_once and are_classes):
            return super().run(batch)
        batch = self.chooser.measured(batch)
        subjects = self._subjects(batch)
        scorer = self.scorer(batch, subjects)
        scorer.settles = scorer.at_once >= len(batch.rows)
        scores = scorer.latest if scorer.settles else self._scores(batch)
        self._check_room(subjects)
        numbers = self._by_gradients(scorer, subjects, scores)
        self.file(batch, subjects, scorer.latest if scorer.settles else scores, numbers)

    def _check_room(self, subjects: list[Subject]) -> None:
        self.table.check_room(4 * sum(math.prod(subject.shape) for subject in subjects))

    def numbers(self, batch: Batch, subjects: list[Subject], scores: Tensor) -> Numbers:
        self._check_room(subjects)
        if self._settings.method not in WITHOUT_GRADIENTS:
            return self._by_gradients(self.scorer(batch, subjects), subjects, scores)
        self._reached |= {subject.name for subject in subjects}
        if self._grouping or self._settings.method == "shapley":
            return self._by_coalitions(batch, subjects, scores)
        sides = self._settings.window, self._settings.stride
        return {
            (s.name, "cells"): s.marked(
                methods.occlusion(self.scorer(batch, [s]), s, scores, *sides)
            )
            for s in subjects
        }

    def _by_coalitions(self, batch: Batch, subjects: list[Subject], scores: Tensor) -> Numbers:
        groups, settings = self._groups(batch, subjects), self._settings
        game = coalitions.Coalitions(self.scorer(batch, subjects), subjects, groups)
        numbers: Numbers = {}
        if settings.method == "occlusion":
            by_kind = {"cells": coalitions.occlusion(game, scores)}
        else:
            assert self.chooser.baseline is not None
            # Each row of a background has orders of its own, so each needs fewer.
            orders = settings.steps or max(math.ceil(_ORDERS / self._baselines), _FEWEST_ORDERS)
            draws = self.chooser.baseline.draws or [0] * len(scores)
            values, variances, start, numbers["steps"] = coalitions.shapley(
                game, orders, settings.seed, draws, self._baselines
            )
            numbers["baseline_score"] = start.to(scores.dtype)
            by_kind = {"cells": values, "variance": variances}
        for kind, by_subject in by_kind.items():
            for subject, own, found in zip(subjects, groups, by_subject, strict=True):
                shape = (own.size,) if self._grouping else subject.shape
                numbers[subject.name, kind] = own.marked(found).to(scores.dtype).view(-1, *shape)
        return numbers

    def _by_gradients(self, scorer: Scorer, subjects: list[Subject], scores: Tensor) -> Numbers:
        batch, norm = scorer.batch, self._settings.norm
        groups = self._groups(batch, subjects) if self._grouping else []
        for subject, own in zip(subjects, groups, strict=False):
            subject.hold((own.of_cell < 0).view(-1, *subject.shape))
        by_part, numbers = self._by_part(scorer, scores)
        owners = [subject.name for subject in subjects for _ in subject.parts]
        self._reached |= {owners[number] for number in scorer.reached}
        for place, subject in enumerate(subjects):
            terms = [by_part.pop(0) for _ in subject.parts]
            terms = [term.square() for term in terms] if norm else terms
            cells = subject.cells(terms)
            if groups:
                cells = groups[place].sums(cells)
            self._cancels |= bool(cells.abs().sum() < 1e-5 * sum(t.abs().sum() for t in terms))
            cells = (groups[place] if groups else subject).marked(cells)
            numbers[subject.name, "cells"] = cells.sqrt() if norm else cells
        return numbers

    def _by_part(self, scorer: Scorer, scores: Tensor) -> tuple[list[Tensor], Numbers]:
        method, steps = self._settings.method, self._settings.steps
        if method == "gradient":
            return methods.gradient(scorer), {}
        if method == "gradient_x_input":
            return methods.gradient_x_input(scorer), {}
        if method == "smoothgrad":
            noise, seed = float(self._settings.noise), self._settings.seed
            return methods.smoothgrad(scorer, steps or _SAMPLES, noise, seed), {}
        start = scorer.at_baseline()
        by_part, used, gaps = methods.integrated_gradients(
            scorer, steps, scores, start, self.loop.say
        )
        return by_part, {"baseline_score": start, "steps": used, "gap": gaps}

    def file(self, batch: Batch, subjects: list[Subject], scores: Tensor, numbers: Numbers) -> None:
        if (gaps := numbers.pop("gap", None)) is not None:
            shares = (
                (gaps / (scores - numbers["baseline_score"])).abs().where(gaps != 0, 0).tolist()
            )
            by_row = zip(batch.rows, shares, strict=True)
            self._misses |= {row: gap for row, gap in by_row if not gap <= methods.TOLERANCE}
        results = numbers | {"score": scores} | self.score.marks(batch)
        kinds = data_arguments(self.source, batch)
        if picture := next((path for path, kind in kinds.items() if kind == "picture"), None):
            results["image"] = self.source.viewable(picture_in(batch, picture))
        for subject in subjects:
            self.subjects.setdefault(subject.name, replace(subject, parts=[], has_result=None))
            if self._grouping:
                of_cell = self._grouping.of(batch, subject).of_cell.view(-1, *subject.shape)
                results[subject.name, "groups"] = of_cell.float().where(of_cell >= 0, torch.nan)
        self.table.write(batch.rows, results, keep=True)

    def result(self, subject: Subject, columns: list[str] | None) -> Tensor:
        """Return one subject's attributions, with their labels."""
        results, sound, by = self.table.result(), sound_in(self.source), self._grouping
        layer = subject.name if subject.kind == "layer" else None
        has_one_axis = math.prod(subject.shape) == max(subject.shape, default=1)
        is_wave = subject.kind == "sound" and has_one_axis
        baseline, variance = self.chooser.baseline, results.get((subject.name, "variance"))
        classes, labels = self.score.described(len(results["score"]))
        is_single_output = self.score.class_count == 1 and labels is None  # which has no class
        words = [own for _, own in sorted(by.words.items())] if by else []
        columns = columns if subject.kind == "table" else None
        by_row = ("score", "baseline_score", "steps", "box", "region", "read_at")
        result = with_labels(
            results[subject.name, "cells"],
            method=self._settings.method,
            kind=subject.kind,
            layer=layer,
            baseline="; ".join(dict.fromkeys(baseline.words.values())) if baseline else None,
            given=baseline.plain() if baseline else None,
            **{name: results.get(name) for name in by_row},
            se=None if variance is None else (variance / self._baselines).sqrt(),
            norm=self._settings.norm,
            image=results.get("image") if subject.kind in ("picture", "layer") else None,
            rate=sound.rate if sound and is_wave else None,
            target=None if is_single_output else classes,
            label=labels,
            columns=by.labels if by and by.name != "feature" else columns,
            groups=results.get((subject.name, "groups")),
            cell_columns=columns if by else None,
            cell_axes=subject.axes if by else None,
            words=[list(own.values()) for own in words] or None,
            axis_names={layer or ROOT: ("row", by.name) if by else subject.axes},
            row_names=None,
            token_columns=None,
        )
        return labelled(result, [(self.source.labels, range(len(result)))])

    def report(self) -> None:
        if unreached := [name for name in self.subjects if name not in self._reached]:
            warn(
                "no_gradient",
                f"The target has no gradient at {listing(unreached)}, so that gets zeros. "
                '`method = "occlusion"` needs none.',
            )
        if self._cancels:
            warn(
                "cancels",
                "Over an embedding's features or a group, the numbers add up to zero, as slopes do "
                "before a layer norm. So this result is rounding error. Set `norm` for the size of "
                "the slopes, or use the method 'gradient_x_input' or 'integrated_gradients'.",
            )
        if self._misses:
            steps = self._settings.steps
            gaps = (f"{position(row)} ({gap:.1%})" for row, gap in sorted(self._misses.items()))
            advice = "Raise `steps`, or leave it out." if steps else _UNEVEN_PATH
            warn(
                "convergence",
                f"In {counted(len(self._misses), 'row')} the attributions' sum misses the change "
                f"in score by more than {methods.TOLERANCE:.0%}: {listing(gaps, quote='')}. "
                + advice,
            )
