"""`probe_layers`: how well a linear model reads an outcome off each layer."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...modules.layers import Layers
from ...representations.given import features_of
from ...representations.representation import Representation, tracked
from ...utils.errors import ArgumentError, SizeError, check_count, listing, warn
from ...utils.memory import check_fits
from ...utils.packages import require
from ...utils.types import ArrayLike
from ...values.results import Table
from .matching import align
from .probes.design import Design
from .probes.equal_rows import equal_rows
from .probes.fits import ProbeFit
from .probes.sample import Sample
from .probes.scores import FOR_CLASSES, FOR_NUMBERS, standard_error
from .probes.validation import ClassValidation, Evaluation, Kept, NumberValidation
from .variables import Array, Variable

MOST_PERMUTATIONS = 100_000


class Probe(NamedTuple):
    """The score of one layer's probe, as `probe_layers` lists it.

    Attributes:
        layer: The layer's address.
        metric: "balanced_accuracy" for classes, and "r_squared" or "r" for numbers.
        score: The metric of all held-out predictions together. For a matrix, the mean over its
            columns.
        se: The score's jackknife standard error over the folds.
        control: The score of the same procedure on permuted outcomes, or NaN without any. Of
            several permutations, it is the mean.
        columns: The score of each column if the outcome is a matrix, and otherwise None.
        column_controls: The control of each column, or None likewise.
    """

    layer: str
    metric: str
    score: float
    se: float
    control: float
    columns: list[float] | None
    column_controls: list[float] | None


class ProbeTest(NamedTuple):
    """The score of one layer's probe, where there are covariates or several permutations.

    Attributes:
        layer: The layer's address. It and the next six are as in a `Probe`.
        metric: The kind of score.
        score: The score of the layer and the covariates together.
        se: Its standard error.
        control: Its mean over the permutations.
        columns: The score of each column of a matrix.
        column_controls: The control of each.
        baseline: The score of the covariates alone, or None without any.
        gain: The score less the baseline, or None likewise.
        p: The share of the permutations, and the real outcome, that score at least as high. With
            covariates it compares the gains. It is None with fewer than two permutations.
        column_baselines: The baseline of each column of a matrix, or None.
        column_p: The p-value of each, which is not corrected for their number, or None.
    """

    layer: str
    metric: str
    score: float
    se: float
    control: float
    columns: list[float] | None
    column_controls: list[float] | None
    baseline: float | None = None
    gain: float | None = None
    p: float | None = None
    column_baselines: list[float] | None = None
    column_p: list[float] | None = None


def _metric_for(metric: str | None, sample: Sample) -> str:
    kind, choices = ("numbers", FOR_NUMBERS) if sample.classes is None else ("classes", FOR_CLASSES)
    if metric not in (None, *choices):
        raise ArgumentError(
            f"`outcome` is {kind}, whose `metric` is one of {listing(choices)}, not {metric!r}."
        )
    return metric or choices[0]


def _p_values(real: Tensor, null: Tensor) -> Tensor:
    as_high = ~(null < real - 1e-12)  # a tie counts, and so does a score that is undefined
    return ((1 + as_high.sum(0).double()) / (1 + len(null))).where(real.isfinite(), torch.nan)


def _line(
    layer: str, metric: str, own: Evaluation, baseline: Evaluation | None, is_matrix: bool
) -> Probe | ProbeTest:
    def by_column(values: Tensor) -> list[float] | None:
        return values.tolist() if is_matrix else None

    real = own.real[0]
    null = own.null.where(real.isfinite(), torch.nan)
    score, controls = float(real.nanmean()), null.nanmean(0)
    probe = Probe(
        layer,
        metric,
        score,
        se=standard_error(own.real[1:]),
        control=float(controls.nanmean()),
        columns=by_column(real),
        column_controls=by_column(controls),
    )
    added: dict[str, Any] = {}
    if baseline is not None:
        alone = float(baseline.real[0].nanmean())
        added = {"baseline": alone, "gain": score - alone}
        added["column_baselines"] = by_column(baseline.real[0])
        real, null = real - baseline.real[0], null - baseline.null
    if len(null) > 1:
        added["p"] = float(_p_values(real.nanmean(), null.nanmean(1)))
        added["column_p"] = by_column(_p_values(real, null))
    return ProbeTest(*probe, **added) if added else probe


def _fit(layer: Representation, sample: Sample, kept: Kept) -> ProbeFit:
    places, weights = sample.cases.places, kept.weights
    return ProbeFit(
        layer=layer.name,
        fitted=sample.cases.spread(kept.fitted),
        coef=weights.features,
        intercept=weights.intercept,
        covariate_coef=weights.covariates,
        limits=torch.stack(kept.limits, 2),
        parts=kept.parts,
        by=places.by,
        shape=tuple(places.shape_in(layer)),
        are_classes=sample.classes is not None,
        feature_names=layer.columns,
        covariate_names=sample.covariate_names,
    )


def _numbers(sample: Sample, values: Array) -> list[int | None]:
    """Return a number for each row, token or word, with None where it has none or -1."""
    spread = sample.cases.spread(torch.from_numpy(values)).tolist()
    return [int(value) if value >= 0 else None for value in spread]


def _labels(design: Design, leader: Representation, keep: bool) -> dict[str, Any]:
    sample, orders = design.sample, design.permutations
    labels: dict[str, Any] = {"by": sample.cases.noun, "classes": sample.class_names}
    labels |= {"fold": _numbers(sample, design.folds.fold), "cases": len(sample)}
    labels["trials"] = len(sample.outcome.picks) if sample.outcome.has_trials else None
    ways = sorted({"groups" if swap else "within groups" for swap in design.swaps})
    how = "all" if orders.groups is None else " or ".join(ways)
    labels["permuted"] = how if len(orders) > 1 else None
    if keep:
        classes = sample.classes
        truth = sample.outcome.numbers() if classes is None else torch.from_numpy(classes)[:, None]
        labels["observed"] = sample.cases.spread(truth)
        labels["groups"] = None if design.groups is None else _numbers(sample, design.groups)
        labels["case_names"] = leader.names if sample.cases.places.by == "row" else None
    return labels


def _check_size(
    sample: Sample, layers: list[Representation], permutations: int, keep: bool, limit: float | None
) -> None:
    outputs = len(sample.class_names) if sample.class_names else sample.outcome.width
    check_fits(permutations * (16 * outputs + 4 * len(sample)), limit, "Take fewer `permutations`.")
    if keep:
        features = sum(sample.cases.places.shape_in(layer).numel() for layer in layers)
        held = 8 * outputs * (features + len(sample) * (len(layers) + 1))
        check_fits(held, limit, "Take fewer `layers` or columns, or do without `keep`.")


def probe_layers(
    x: object,
    outcome: ArrayLike,
    groups: ArrayLike | None = None,
    folds: int | ArrayLike = 5,
    layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
    *,
    covariates: ArrayLike | None = None,
    metric: str | None = None,
    permutations: int = 1,
    keep: bool = False,
) -> Table[Any]:
    """Score how well a linear model reads `outcome` off each layer, in rows that it has not seen.

    A pandas object whose index has the names of the rows of `x` is matched to them by name.

    Args:
        x: Activations, hooks, a store's path, a mapping of those or of arrays, or one array.
        outcome: What to predict, with a value for each row. Strings, flags and integers are
            classes, scored by balanced accuracy. Floats are numbers, and they or an array of [row,
            column] are scored by R squared. Against [row, token, feature] it has a value for each
            token or word, in one sequence or a list for each row. None and NaN leave a case out of
            their column. Numbers that have the name of one row are its trials, and are averaged.
        groups: A value for each row, token or word, such as its speaker. A group stays in one fold.
            By default, a text's tokens or words do, and so do rows that repeat one another.
        folds: The number of folds for cross-validation, or each case's fold. A case whose fold is
            None or NaN is only trained on.
        layers: Addresses or globs of the layers to take. By default, all.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.
        covariates: Numbers [case, column] that every model gets besides, without a penalty.
        metric: "r" to score numbers by Pearson's correlation.
        permutations: How many permuted outcomes make the control. More than one give a p-value, and
            respect the groups.
        keep: Whether to keep the models and their held-out predictions.

    Returns:
        A table with a `Probe` for each layer, or a `ProbeTest` if there are covariates or several
        permutations. Its attributes are `by` (whether a case is a "row", "token" or "word"), `fold`
        (of each case, or None if it was not held out) and `classes`. With `keep`, `fits` has each
        layer's `ProbeFit`, and `observed` the outcome that was predicted.

    >>> probes = probe_layers(extract_activations(model, x), x[:, 0], keep=True)
    >>> probes[0].layer, probes[0].metric, round(probes[0].score, 2)
    ('0', 'r_squared', 1.0)
    >>> probes.fits["0"].predict(extract_activations(model, x[:3])).shape
    torch.Size([3, 1])
    """
    is_count = not isinstance(folds, Variable | list | tuple) and np.ndim(folds) == 0
    chosen_folds = check_count(folds, "folds", 2) if is_count else Variable.of(folds)
    if (permutations := check_count(permutations, "permutations", 0)) > MOST_PERMUTATIONS:
        raise SizeError(f"`permutations` can be at most {MOST_PERMUTATIONS:,}.")
    require("sklearn.model_selection", "scikit-learn")
    chosen_layers = features_of(x, layers)
    leader = align(chosen_layers, 1, "A probe")
    sample = Sample(chosen_layers, leader, Variable.of(outcome), Variable.of_any(covariates))
    metric = _metric_for(metric, sample)
    _check_size(sample, chosen_layers, permutations, keep, max_bytes)

    def features(layer: Representation) -> Tensor:
        return sample.cases.places.features(layer, sample.cases.kept, max_bytes)

    equal = cache(lambda: equal_rows(chosen_layers, features))
    design = Design(sample, Variable.of_any(groups), chosen_folds, permutations, equal)
    evaluate = (NumberValidation if sample.classes is None else ClassValidation)(design, metric)
    baseline = None if covariates is None else evaluate(sample.covariates[:, :0], False)
    if baseline and metric == "r" and baseline.real[0].nanmean() < 0:
        warn(
            "baseline",
            "The covariates predict nothing, so their held-out r is below zero and `gain` is too "
            "high. Judge it by `p`, or score by R squared.",
        )

    lines, fits = [], {}
    for layer in tracked(chosen_layers, progress):
        own = evaluate(features(layer), keep)
        lines.append(_line(layer.name, metric, own, baseline, sample.outcome.values.ndim == 2))
        if own.kept:
            fits[layer.name] = _fit(layer, sample, own.kept)
    return Table(lines, fits=fits or None, **_labels(design, leader, keep))
