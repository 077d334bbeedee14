"""`probe_layers`: how well a linear model reads an outcome off each layer."""

from typing import NamedTuple

import numpy as np

from ...modules.layers import Layers
from ...utils.errors import ArgumentError, InputError, check_count, counted, listing, position, warn
from ...utils.types import ArrayLike
from ...values.results import Table
from .cases import Cases, Variable
from .inputs import features_of
from .representation import align, tracked
from .validation import Array, Validation, sklearn

_FEWEST_CASES = 6


class Probe(NamedTuple):
    """The score of one layer's probe, as `probe_layers` lists it.

    Attributes:
        layer: The layer's address.
        metric: "balanced_accuracy" for classes, or "r_squared" for numbers.
        score: The metric of all held-out predictions together. For a matrix, the mean over its
            columns.
        se: The score's jackknife standard error over the folds.
        control: The score of the same procedure on one random permutation of the outcomes.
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


def _as_outcome(values: Array) -> tuple[Array, list[str] | None]:
    """Return class numbers and the classes' names, or numbers as [row, column] and None."""
    if values.dtype == object:  # as it was made to hold None for missing values
        values = np.asarray(values.tolist())
    if values.ndim > 2 or values.dtype.kind not in ("biufU" if values.ndim == 1 else "biuf"):
        raise ArgumentError("`outcome` must be classes, numbers, or a matrix of numbers.")
    if values.ndim == 1 and values.dtype.kind != "f":
        names, classes = np.unique(values, return_inverse=True)
        if len(names) < 2:
            raise InputError(f"`outcome` has only one class, '{names[0]}'.")
        return classes, [str(name) for name in names]
    numbers = values.astype(np.float64).reshape(len(values), -1)
    if not np.isfinite(numbers).all():
        raise InputError("`outcome` has infinite values.")
    constant = np.flatnonzero(np.ptp(numbers, axis=0) == 0)
    if len(constant) == numbers.shape[1]:
        raise InputError("`outcome` is constant, so there is nothing to predict.")
    if len(constant):
        columns = listing((position(int(column)) for column in constant), quote="")
        warn("constant", f"Constant columns of `outcome` are left out of the mean: {columns}.")
    return numbers, None


def _check_enough(cases: Cases, folds: int, has_groups: bool) -> None:
    count, fewest = len(cases.outcome), max(folds, _FEWEST_CASES)
    if count < fewest:
        raise InputError(
            f"A probe in {folds} folds needs at least {fewest} {cases.noun}s, but there are "
            f"{count}."
        )
    if cases.groups is not None and (count := len(set(cases.groups))) < max(folds, 3):
        kind = "group" if has_groups else "text"
        raise InputError(
            f"A {kind}'s {cases.noun}s stay in one fold, so {folds} folds need at least "
            f"{max(folds, 3)} {kind}s, but there are {count}. Use fewer `folds`, or other `groups`."
        )


def _validation(outcome: Array, cases: Cases, folds: int, classes: list[str] | None) -> Validation:
    """Draw folds in which every class can be both learned and tested.

    A class in two groups may land in one fold by chance, so the folds are drawn up to ten times.
    """
    if classes is None:
        return Validation(outcome, cases.groups, folds)
    for _ in range(10):
        validation = Validation(outcome, cases.groups, folds)
        if not (rare := validation.unlearnable()):
            return validation
    sizes = (f"'{classes[c]}' ({counted(int((outcome == c).sum()), cases.noun)})" for c in rare)
    needed = "rows" if cases.groups is None else "groups"
    raise InputError(
        f"All of the class {listing(sizes, quote='')} is in one fold, so no probe can both learn "
        f"it and be tested on it. A class needs two {needed}. Merge it with another, or make its "
        "outcome missing."
    )


def probe_layers(
    x: object,
    outcome: ArrayLike,
    groups: ArrayLike | None = None,
    folds: int = 5,
    layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Table[Probe]:
    """Score how well a linear model reads `outcome` off each layer, in rows that it has not seen.

    Args:
        x: Activations, hooks, a store's path, a mapping of arrays by name, or one array.
        outcome: What to predict, with a value for each row. Strings, flags and integers are
            classes, scored by balanced accuracy. Floats are numbers, and they or an array of [row,
            column] are scored by R squared. Against [row, token, feature] it has a value for each
            token or word, in one sequence or a list for each row. None and NaN leave a case out.
        groups: A value for each row, token or word, such as its speaker. A group stays in one fold.
            By default, a text's tokens or words do.
        folds: The number of folds for cross-validation.
        layers: Addresses or globs of the layers to take. By default, all.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.

    Returns:
        A table with a `Probe` for each layer. Its attributes are `by` (whether a case is a "row",
        "token" or "word"), `fold` (of each case, or None if it was left out) and `classes`.

    >>> probes = probe_layers(extract_activations(model, x), x[:, 0])
    >>> probes[0].layer, probes[0].metric, round(probes[0].score, 2)
    ('0', 'r_squared', 1.0)
    """
    folds = check_count(folds, "folds", 2)
    sklearn("model_selection")
    chosen_layers = features_of(x, layers)
    leader = align(chosen_layers, 1, "A probe")
    cases = Cases(leader, Variable.of(outcome), None if groups is None else Variable.of(groups))
    _check_enough(cases, folds, groups is not None)
    values, classes = _as_outcome(cases.outcome)
    validation = _validation(values, cases, folds, classes)
    permuted = Validation(np.random.permutation(values), cases.groups, folds)

    probes = []
    metric = "r_squared" if classes is None else "balanced_accuracy"
    for layer in tracked(chosen_layers, progress):
        features = cases.features(layer, max_bytes)
        predicted = validation.predictions(features)
        scores = validation.scores(predicted)
        controls = permuted.scores(permuted.predictions(features))
        summary = np.nanmean(scores), validation.standard_error(predicted), np.nanmean(controls)
        score, se, control = map(float, summary)
        probe = Probe(layer.name, metric, score, se, control, None, None)
        if cases.outcome.ndim == 2:
            probe = probe._replace(columns=scores.tolist(), column_controls=controls.tolist())
        probes.append(probe)
    fold = np.full(leader.size if cases.by == "row" else len(cases.kept), None)
    fold[cases.rows[cases.kept] if cases.by == "row" else cases.kept] = validation.fold.tolist()
    return Table(probes, by=cases.noun, classes=classes, fold=fold.tolist())
