"""`layer_differences`: tests between the layers of one result, on the same resamples."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...representations.representation import slices, tracked
from ...utils.errors import ArgumentError, InputError
from ...values.results import Table
from . import bootstrap as boot
from .probes.outcomes import CELLS_AT_ONCE
from .probes.scores import FOR_CLASSES, scores


class LayerDifference(NamedTuple):
    """The test of two layers against each other, as `layer_differences` lists it.

    Attributes:
        first: One layer's address.
        second: The other's.
        difference: The first one's score or similarity, less the second one's.
        lower: The lower end of its confidence interval, which is not adjusted.
        upper: The upper end likewise.
        p: The two-sided p-value.
        p_adjusted: The same with Holm's correction for all tests in the table.
        y: The layer of `y` that both were compared with by `compare_layers`, and otherwise None.
    """

    first: str
    second: str
    difference: float
    lower: float
    upper: float
    p: float
    p_adjusted: float
    y: str | None


class Estimates(NamedTuple):
    """The layers' values, with the variances [layer, layer] of their differences."""

    layers: list[str]
    values: list[float]
    variances: Tensor
    units: int  # the fewest of anything that was resampled
    y: str | None = None


def _of_similarities(result: Any) -> Iterator[Estimates]:
    by_y = zip(result.y_layers, result.T.tolist(), result.difference_variances, strict=True)
    for y, values, variances in by_y:
        yield Estimates(result.x_layers, values, variances, result.rows, y)


def _of_subjects(result: Any) -> Estimates:
    places = [result.layers.index(line.layer) for line in result]
    return Estimates(
        [line.layer for line in result],
        [line.similarity for line in result],
        result.difference_variances[places][:, places],
        min(result.rows, result.subjects.shape[1]),
    )


def _of_probes(result: Any, bootstrap: int, progress: bool) -> Estimates:
    """Resample the held-out cases or their groups, and score each layer's predictions anew."""
    tested = [case for case, fold in enumerate(result.fold) if fold is not None]
    labels = tested if result.groups is None else [result.groups[case] for case in tested]
    distinct, units = np.unique(labels, return_inverse=True)
    if (count := len(distinct)) < 3:
        raise InputError(
            f"A test resamples the held-out groups, and needs at least 3, but there are {count}. "
            "Give the probes smaller `groups`, such as the passages of a text."
        )
    counts, metric = boot.resamples(bootstrap, count), result[0].metric
    step = max(1, CELLS_AT_ONCE // len(tested))
    width = result.observed.shape[1]
    blocks = [slice(None)] if metric in FOR_CLASSES else slices(width, min(step, 4000))
    samples = []
    for line in tracked(result, progress):
        sums, scored = counts.new_zeros(2, bootstrap)
        for columns in blocks:
            truth, fitted = result.observed[tested, columns], result.fits[line.layer].fitted
            for part in slices(bootstrap, step):
                own = scores(metric, truth, fitted[tested, columns], counts[part][:, units])
                sums[part] += own.nansum(1)
                scored[part] += own.isfinite().sum(1)
        samples.append(sums / scored)
    # The models vary with their training sets too (Nadeau and Bengio 2003).
    training = result.cases - len(tested) / (1 + max(result.fold[case] for case in tested))
    correction = (1 + len(tested) / training) * count / (count - 1)
    variances = correction * boot.difference_variances(torch.stack(samples, 1))
    return Estimates([line.layer for line in result], [p.score for p in result], variances, count)


def _estimates(result: object, bootstrap: int, progress: bool) -> list[Estimates]:
    if getattr(result, "difference_variances", None) is not None:
        return list(_of_similarities(result)) if torch.is_tensor(result) else [_of_subjects(result)]
    if getattr(result, "fits", None) and bootstrap:
        return [_of_probes(result, bootstrap, progress)]
    raise ArgumentError(
        "A test needs a `bootstrap`, and the result of compare_subjects() or compare_layers() made "
        "with one, or of probe_layers() made with `keep`."
    )


def _holm(p: np.ndarray) -> np.ndarray:
    order = p.argsort()[: np.isfinite(p).sum()]
    adjusted = np.full_like(p, np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def layer_differences(
    result: object, bootstrap: int = 1000, level: float | None = None, progress: bool = False
) -> Table[LayerDifference]:
    """Test each pair of layers for a difference in their similarity or score.

    The p-value is that of the difference over its bootstrap standard error, in a t distribution.
    For probes, that error is widened to allow for other training sets.

    Args:
        result: What `compare_subjects` or `compare_layers` gave with a bootstrap, whose resamples
            are used again, or what `probe_layers` gave with `keep`.
        bootstrap: For probes, how often to resample the held-out cases, or their groups.
        level: The intervals' confidence level. By default that of `result`, or else 0.95.
        progress: Whether to show a progress bar.

    Returns:
        A table with a `LayerDifference` for each pair, and for `compare_layers` each layer of `y`.

    >>> probes = probe_layers(extract_activations(model, x), x[:, 0], keep=True)
    >>> [line[:2] for line in layer_differences(probes)]
    [('0', '1'), ('0', '2'), ('1', '2')]
    """
    level = (getattr(result, "level", None) or 0.95) if level is None else level
    sets = _estimates(result, boot.checked(bootstrap, level), progress)
    if len(sets[0].layers) < 2:
        raise InputError("`result` has fewer than two layers, so there is nothing to test.")
    tests = [(own, i, j) for own in sets for i, j in combinations(range(len(own.layers)), 2)]
    differences = np.array([own.values[i] - own.values[j] for own, i, j in tests])
    errors = torch.stack([own.variances[i, j] for own, i, j in tests]).sqrt()
    freedom = sets[0].units - 1
    margins = boot.margins(errors, freedom, level).numpy()
    # Layers that differ only by rounding have errors that are rounding too.
    p = 2 * boot.students_t().sf(np.abs(differences) / errors.numpy().clip(min=1e-6), freedom)
    numbers = np.stack([differences, differences - margins, differences + margins, p, _holm(p)], 1)
    lines = (
        LayerDifference._make((own.layers[i], own.layers[j], *cells, own.y))
        for (own, i, j), cells in zip(tests, numbers.tolist(), strict=True)
    )
    return Table(lines, level=level, degrees_of_freedom=freedom)
