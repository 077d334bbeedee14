"""`attribution`: how much each cell of the input, or each unit of a layer, adds to a score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...hooks.ablation import MeanAblation
from ...hooks.lifetime import active_edits, unobserved
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.facts import is_said_to_mix_rows
from ...inspection.infer_axes import infer_axes
from ...modules.layers import ROOT
from ...modules.models import as_module
from ...run.loop import Loop, forward
from ...run.output import outputs_of
from ...run.score import Score, ScoringJob
from ...run.targets import Target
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
from ...utils.types import ArrayLike, Input, Model, Nested
from ...values.results import labelled, with_labels
from ...values.selection import select_layers
from . import methods
from .arguments import data_arguments, picture_in, sound_in
from .baselines import Baseline
from .choose_subjects import Chooser, learner_table
from .methods import as_sides, occlusion
from .subject import Scorer, Subject, as_scores, rows_per_pass

METHODS = ("integrated_gradients", "gradient", "gradient_x_input", "smoothgrad", "occlusion")
_SAMPLES, _MOST_STEPS = 32, 4096
_ROWS, _TABLE_ROWS = 32, 1024  # how many rows are prepared together
_UNEVEN_PATH = (
    "The score may jump on the way from the baseline, or hardly change. Try another `baseline`, "
    f"or more `steps` than {methods.STEPS[-1]}."
)


@dataclass
class _Settings:
    """The checked options of an attribution. `at_once` is the number of rows in a pass."""

    method: str
    steps: int | None
    window: ArrayLike | None
    stride: ArrayLike | None
    noise: float
    at_once: int | None

    def __post_init__(self) -> None:
        check_choice(self.method, "method", METHODS)
        self.steps = None if self.steps is None else check_count(self.steps, "steps")
        if self.steps and self.steps > _MOST_STEPS:
            raise ArgumentError(f"`steps` can be at most {_MOST_STEPS}, not {self.steps}.")
        if not (isinstance(self.noise, Real) and 0 <= float(self.noise) < torch.inf):
            raise ArgumentError(f"`noise` must be a number of at least 0, not {self.noise!r}.")
        self.at_once = None if self.at_once is None else check_count(self.at_once, "batch_size")
        self.seed: int = int(torch.randint(2**31, ())) if self.method == "smoothgrad" else 0
        self.window, self.stride = as_sides(self.window, "window"), as_sides(self.stride, "stride")


def _check_rows_are_apart(output: Nested, batch: Batch) -> None:
    """Refuse a model whose output compares the rows of its inputs with each other.

    Only a model with several inputs, such as CLIP, is checked.
    """
    if len(batch.layout.inputs) < 2:
        return
    first = outputs_of(output, batch)[:1]
    if any(
        value.tensor.shape == (len(batch.rows),) * 2 and infer_axes(value).pairs_rows
        for value in first
    ):
        raise ArgumentError(
            "The model compares the rows of its inputs with each other, so a row has no score of "
            "its own. Explain a module that takes one input and holds the other fixed."
        )


class _Attributing(ScoringJob):
    """The job that computes each batch's attributions, and notes what `report` warns of."""

    any_order = True
    padding = "never"
    keeps_rows = False
    takes_rows_apart = True

    def __init__(
        self, chooser: Chooser, score: Score, settings: _Settings, max_bytes: float | None
    ) -> None:
        self._source, self._chooser, self.score = chooser.source, chooser, score
        self._settings = settings
        self.table = KeyedRows[Any](self._source.size, max_bytes, "Explain fewer rows at a time.")
        self.subjects: dict[str, Subject] = {}
        self.misses: dict[int, float] = {}
        self.reached: set[str] = set()
        self._cancels = False

    def run(self, batch: Batch) -> None:
        batch = self._chooser.measured(batch)
        with torch.no_grad():
            subjects, output = self._chooser.subjects(batch)
            scores = self._settled_scores(output, batch)
        _check_rows_are_apart(output, batch)
        del output
        results: dict[Any, Tensor] = {"score": scores}
        kinds = data_arguments(self._source, batch)
        if picture := next((path for path, kind in kinds.items() if kind == "picture"), None):
            results["image"] = self._source.viewable(picture_in(batch, picture))
        self.table.check_room(4 * sum(math.prod(subject.shape) for subject in subjects))
        cells = self._cells(batch, subjects, results)
        for subject, subject_cells in zip(subjects, cells, strict=True):
            results[subject.name, "cells"] = subject.marked(subject_cells)
            self.subjects.setdefault(subject.name, replace(subject, parts=[], has_result=None))
        self.table.write(batch.rows, results, keep=True)

    def _settled_scores(self, output: Nested, batch: Batch) -> Tensor:
        """Return the rows' own scores. `output` serves for every term that appends nothing."""
        scores = []
        for sign, term in self.score.terms:
            own = term.begin(batch)
            of_term = output if own is batch else forward(own.model, own.copy())
            scores.append(sign * as_scores(term.per_row(of_term, own)))
        return sum(scores[1:], scores[0])

    def _scorer(self, batch: Batch, subjects: list[Subject]) -> Scorer:
        parts = [part for subject in subjects for part in subject.parts]
        at_once = self._settings.at_once or rows_per_pass(batch, parts)
        at_once = 1 if is_said_to_mix_rows(batch.model) else at_once
        return Scorer(batch, parts, self._chooser.varied, self.score, at_once)

    def _cells(
        self, batch: Batch, subjects: list[Subject], results: dict[Any, Tensor]
    ) -> list[Tensor]:
        settings, scores = self._settings, results["score"]
        if settings.method == "occlusion":
            self.reached |= {subject.name for subject in subjects}
            return [
                occlusion(self._scorer(batch, [s]), s, scores, settings.window, settings.stride)
                for s in subjects
            ]
        scorer = self._scorer(batch, subjects)
        by_part = iter(self._by_part(scorer, results))
        owners = [subject.name for subject in subjects for _ in subject.parts]
        self.reached |= {owners[number] for number in scorer.reached}
        cells = []
        for subject in subjects:
            terms = [next(by_part) for _ in subject.parts]
            cells.append(subject.cells(terms))
            self._cancels |= bool(cells[-1].abs().sum() < 1e-5 * sum(t.abs().sum() for t in terms))
        return cells

    def _by_part(self, scorer: Scorer, results: dict[Any, Tensor]) -> list[Tensor]:
        method, steps = self._settings.method, self._settings.steps
        if method == "gradient":
            return methods.gradient(scorer)
        if method == "gradient_x_input":
            return methods.gradient_x_input(scorer)
        if method == "smoothgrad":
            noise, seed = float(self._settings.noise), self._settings.seed
            return methods.smoothgrad(scorer, steps or _SAMPLES, noise, seed)
        start = scorer.at_baseline()
        by_part, used, misses = methods.integrated_gradients(scorer, steps, results["score"], start)
        results |= {"baseline_score": start, "steps": used}
        self.misses |= misses
        return by_part

    def result(self, subject: Subject, columns: list[str] | None) -> Tensor:
        """Return one subject's attributions, with their labels."""
        results, sound = self.table.result(), sound_in(self._source)
        layer = subject.name if subject.kind == "layer" else None
        has_one_axis = math.prod(subject.shape) == max(subject.shape, default=1)
        is_wave = subject.kind == "sound" and has_one_axis
        baseline = self._chooser.baseline
        classes, labels = self.score.described(len(results["score"]))
        is_single_output = self.score.class_count == 1 and labels is None  # which has no class
        result = with_labels(
            results[subject.name, "cells"],
            method=self._settings.method,
            kind=subject.kind,
            layer=layer,
            baseline="; ".join(dict.fromkeys(baseline.words.values())) if baseline else None,
            **{name: results.get(name) for name in ("score", "baseline_score", "steps")},
            image=results.get("image") if subject.kind in ("picture", "layer") else None,
            rate=sound.rate if sound and is_wave else None,
            target=None if is_single_output else classes,
            label=labels,
            columns=columns if subject.kind == "table" else None,
            axis_names={layer or ROOT: subject.axes},
            row_names=None,
            token_columns=None,
        )
        return labelled(result, [(self._source.labels, range(len(result)))])

    def report(self) -> None:
        if unreached := [name for name in self.subjects if name not in self.reached]:
            warn(
                "no_gradient",
                f"The target has no gradient at {listing(unreached)}, so that gets zeros. "
                '`method = "occlusion"` needs none.',
            )
        if self._cancels:
            warn(
                "cancels",
                "Over an embedding's features the numbers add up to zero, as slopes do before a "
                "layer norm, so this result is rounding error. Use the method 'gradient_x_input' "
                "or 'integrated_gradients', or keep the features by naming a `layer`.",
            )
        if self.misses:
            steps = self._settings.steps
            gaps = (f"{position(row)} ({gap:.1%})" for row, gap in sorted(self.misses.items()))
            advice = "Raise `steps`, or leave it out." if steps else _UNEVEN_PATH
            warn(
                "convergence",
                f"In {counted(len(self.misses), 'row')} the attributions' sum misses the change in "
                f"score by more than {methods.TOLERANCE:.0%}: {listing(gaps, quote='')}. {advice}",
            )


def _rows_together(source: Source) -> int | None:
    if not source.can_be_split:
        return None
    kinds = set(data_arguments(source, next(source.batches(1))).values())
    return _TABLE_ROWS if kinds == {"table"} else _ROWS


def attribution(
    model: Model,
    x: Input,
    target: Target | None = None,
    method: str = "integrated_gradients",
    layer: str | None = None,
    baseline: Input | None = None,
    steps: int | None = None,
    window: int | Sequence[int] | None = None,
    positions: ArrayLike | None = None,
    stride: int | Sequence[int] | None = None,
    noise: float = 0.15,
    batch_size: int | None = None,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Any:
    """Return what each cell of `x`, or each unit of `layer`, does for each row's target score.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        target: What is scored: a class or token, by its label or its index from 0, for all rows or
            for each; `target_log_prob`, `target_kl` or `versus`; or a function from the model's
            output to one number for each row. By default, each row's predicted class.
        method: "integrated_gradients", "gradient", "gradient_x_input", "smoothgrad" or "occlusion".
        layer: The address of one layer, whose units are explained instead of the input.
        baseline: What the rows are compared with: a number, a token, or an input with one row or as
            many as `x`. By default, the padding token for texts, the column means for a table,
            silence for sounds, and otherwise zero. "gradient_x_input" has no default, and
            "gradient" and "smoothgrad" use none.
        steps: For integrated gradients, the number of points on the way: by default 32, doubled up
            to 512 for the rows that need it. For SmoothGrad, the number of noisy copies, by default
            32.
        window: For occlusion, the window's side, as one number or one for each axis. By default one
            token, column or unit, or a share of each side of a signal, picture or volume.
        positions: Where a score for each token is read, among each row's real tokens from 0, or
            back from -1. One list serves all rows, and a list of lists has one for each row.
            Several scores are added. By default, at the mask of a masked language model, and
            otherwise at the last real token.
        stride: For occlusion, how far the window moves. By default, its side.
        noise: For SmoothGrad, the noise's standard deviation, as a share of the range of a row's
            values.
        batch_size: The rows in each pass, which are mostly altered copies of a few rows. By
            default, as many as have about a million numbers between them.
        progress: Whether to show a progress bar.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.

    Returns:
        A tensor shaped as the input or the layer, or [row, token] for texts; for a model with
        several inputs, a dictionary of those. A tensor's attributes are `method`, `baseline` (in
        words), `score`, `target`, `label`, `row_names` and `columns`, and for integrated gradients
        `baseline_score` and `steps`.

    >>> found = attribution(gpt2, "Rome is the capital of", versus(" Italy", " Spain"))
    >>> found.shape, found.method
    (torch.Size([1, 6]), 'integrated_gradients')
    """
    settings = _Settings(method, steps, window, stride, noise, batch_size)
    if not isinstance(layer, str | None):
        raise ArgumentError("`layer` must be the address of one layer.")
    selected = None if layer is None else select_layers(as_module(model), layer)
    if any(isinstance(edit, MeanAblation) for edit in active_edits(as_module(model))):
        raise ArgumentError(
            "A mean ablation mixes the rows of a pass, which here are copies of one row. Remove "
            "it, or patch in fixed values with hook_patch()."
        )
    source = source_for(model, x, row_names)
    uses_baseline = method in ("integrated_gradients", "occlusion") or (
        method == "gradient_x_input" and baseline is not None
    )
    needs_gradients = method != "occlusion"
    loop = Loop(source, None, grad=needs_gradients)
    reference = Baseline(baseline, model, x, loop) if uses_baseline else None
    table = learner_table(model, x)
    chooser = Chooser(source, selected, reference, needs_gradients, table)
    score = Score(target, model, source, positions)
    if method.startswith("gradient") or (method == "smoothgrad" and not noise):
        score.check_has_gradient()
    job = _Attributing(chooser, score, settings, max_bytes)
    with loop, unobserved(source.model):
        loop.batch_size = _rows_together(source)
        loop.run(job, progress=progress)
    job.report()
    columns = table.names if table else list(map(str, getattr(x, "columns", ()))) or None
    by_subject = {name: job.result(subject, columns) for name, subject in job.subjects.items()}
    return by_subject if len(by_subject) > 1 else next(iter(by_subject.values()))
