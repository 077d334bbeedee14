"""`compare_subjects`: RSA against several subjects, with its noise ceiling and intervals."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...modules.layers import Layers
from ...representations.given import representations
from ...representations.representation import Representation
from ...utils.errors import InputError, check_choice, position
from ...values.results import Table
from . import bootstrap as boot
from . import rsa
from .distances import DISTANCES, distances_of
from .matching import align, follow_store

_FEWEST_ROWS = 4


class SubjectSimilarity(NamedTuple):
    """How alike one layer and the subjects are, as `compare_subjects` lists it.

    Attributes:
        layer: The layer's address.
        similarity: The mean of the subjects' Spearman correlations with it.
        lower: The lower end of its confidence interval, or NaN without a bootstrap.
        upper: The upper end likewise.
    """

    layer: str
    similarity: float
    lower: float
    upper: float


def _without_missing_rows(subject: Representation, distance: str) -> Representation:
    """Turn responses of which whole rows are missing into distances of which pairs are."""
    blocks = () if subject.distance else subject.blocks()
    seen = [~block.isnan().flatten(1).all(1) for _, block in blocks]
    if not seen or (is_seen := torch.cat(seen)).all():
        return subject
    if is_seen.sum() < _FEWEST_ROWS:
        raise InputError(f"Nearly all rows of {subject} are missing. Leave that subject out.")
    places, subject.order = is_seen.nonzero(), subject.order[is_seen]
    matrix = torch.full((len(is_seen),) * 2, torch.nan, dtype=torch.float64, device="cpu")
    matrix[places, places.T] = distances_of(subject, distance)
    fetch = partial(matrix.index_select, 0)
    return Representation(subject.name, subject.owner, len(matrix), fetch, distance=distance)


def _ceiling(ranks: Tensor) -> tuple[float, float]:
    """Return the subjects' mean correlation with the others' mean ranks, and with everyone's."""
    present = ranks != rsa.MISSING
    # Shares put the ranks on one scale, whatever is missing.
    shares = ranks.double() / (2 * present.sum(1, keepdim=True))
    total, count = shares.sum(0), present.sum(0)
    ends = []
    for own_ranks, own, is_present in zip(ranks, shares, present, strict=True):
        means = (total - own) / (count - is_present.long()), total / count
        ends.append([rsa.spearman(own_ranks, rsa.ranked(mean)) for mean in means])
    lower, upper = torch.tensor(ends, dtype=torch.float64).mean(0).tolist()
    return lower, upper


def _dual(variances: Iterable[Tensor], subjects: int, rows: int) -> Tensor:
    """Combine the variances of the three bootstraps (Schütt et al. 2023).

    Resampling both at once counts the noise of single measurements three times. The result takes
    the excess away, and stays between the larger of the single bootstraps and the double one.
    """
    both, by_subject, by_row = variances
    of_subjects, of_rows = subjects / (subjects - 1), rows / (rows - 1)
    singles = of_subjects * by_subject, of_rows * by_row
    corrected = sum(singles) - of_subjects * of_rows * (both - by_subject - by_row)
    return corrected.maximum(torch.maximum(*singles)).minimum(both)


def _variances(observed: Tensor, samples: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Return the variances of the layers' means, and of their differences as [layer, layer].

    `observed` is [layer, subject], and `samples` has it for each resample of the rows.
    """
    subjects = observed.shape[1]
    counts = boot.resamples(len(samples), subjects)[:, None]
    means = (samples * counts).mean(2), (observed * counts).mean(2), samples.mean(2)
    own = _dual(map(boot.variances, means), subjects, rows)
    return own, _dual(map(boot.difference_variances, means), subjects, rows)


def _subjects_of(y: object) -> list[Representation]:
    if isinstance(y, list | tuple):
        y = {str(position(number)): subject for number, subject in enumerate(y)}
    subjects = representations(y, "y")
    if isinstance(y, Mapping) and len(subjects) > len(y):
        raise InputError("Each subject of `y` must be one matrix, but some have several layers.")
    if len(subjects) < 2:
        raise InputError(
            "`y` must be a list with a matrix for each of at least 2 subjects. For one, use "
            "compare_layers()."
        )
    for subject, name in zip(subjects, y if isinstance(y, Mapping) else (), strict=False):
        subject.name = str(name)
    names = [subject.names for subject in subjects if subject.names]
    if any(len(set(own)) < len(own) and own != names[0] for own in names):
        raise InputError(
            "Some rows of a subject have the same name. If they are trials, average them first, "
            "with rdm() and its `condition`."
        )
    if len({subject.size for subject in subjects}) > 1:
        raise InputError(
            "The subjects have different numbers of rows. Give each a row for every stimulus, "
            "which is missing throughout if they did not see it."
        )
    return subjects


def compare_subjects(
    x: object,
    y: object,
    distance: str = "correlation",
    bootstrap: int = 1000,
    level: float = 0.95,
    layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Table[SubjectSimilarity]:
    """Compare each layer with several subjects by RSA, beside the best that any model could do.

    The intervals resample subjects and rows together, so they generalise to new subjects who see
    new stimuli from the same population. They are conservative.

    Args:
        x: Activations, hooks, a store's path, a mapping of those or of arrays, or one array.
        y: A list or mapping with each subject's responses [row, unit], or distances [row, row].
            Missing distances, and rows that are missing as a whole, are left out for that subject.
        distance: The distance between rows of features: "correlation", "cosine" or "euclidean".
        bootstrap: The number of resamples for intervals, from 20 to 10,000. With 0 there are none.
        level: The intervals' confidence level.
        layers: Addresses or globs of the layers of `x` to take. By default, all.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.

    Returns:
        A table with a `SubjectSimilarity` for each layer. Its attribute `subjects` has the
        correlations [layer, subject]. `ceiling` has the subjects' mean correlation with the mean of
        the others' ranks, and with that of everyone's.

    >>> people = [x + 0.1 * torch.randn(x.shape) for _ in range(5)]
    >>> result = compare_subjects(extract_activations(model, x), people, bootstrap=100)
    >>> result.subjects.shape, result.ceiling[0] < result.ceiling[1]
    (torch.Size([3, 5]), True)
    """
    check_choice(distance, "distance", DISTANCES)
    bootstrap = boot.checked(bootstrap, level)
    left, subjects = representations(x, "x", layers), _subjects_of(y)
    rows, count = len(align(left + subjects, _FEWEST_ROWS, "RSA")), len(left)
    boot.check_pairs_fit(rows, count + len(subjects), bootstrap, max_bytes)
    follow_store(left + subjects)
    subjects = [_without_missing_rows(subject, distance) for subject in subjects]
    ranks = rsa.ranks_of(left + subjects, distance, progress)
    pairs = list(product(range(count), range(count, len(ranks))))
    observed = rsa.correlations(ranks, pairs, rows)[:count, count:].clamp(-1, 1)
    means = observed.mean(1)

    margins = torch.full_like(means, torch.nan)
    inference: dict[str, Any] = {"difference_variances": None, "level": None}
    if bootstrap:
        samples = rsa.resampled(ranks, pairs, boot.resamples(bootstrap, rows), progress)
        variances, of_differences = _variances(observed, samples[:, :count, count:], rows)
        margins = boot.margins(variances.sqrt(), min(len(subjects), rows) - 1, level)
        inference = {"difference_variances": of_differences, "level": level}
    ends = (means - margins).clamp(min=-1).tolist(), (means + margins).clamp(max=1).tolist()
    names = [layer.name for layer in left]
    return Table(
        map(SubjectSimilarity, names, means.tolist(), *ends),
        layers=names,
        subjects=observed,
        subject_names=[subject.name for subject in subjects],
        ceiling=_ceiling(ranks[count:]),
        rows=rows,
        missing_pairs=int((ranks == rsa.MISSING).sum()),
        **inference,
    )
