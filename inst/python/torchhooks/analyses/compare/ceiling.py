"""`noise_ceiling`: how much of repeated measurements any model could predict."""

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError, InputError, counted, warn
from ...utils.types import ArrayLike
from .matching import places_of
from .probes.outcomes import ByCase
from .variables import Array, Variable, coded


def _stimuli(trials: Variable, by: Variable | None) -> Array:
    """Return the number of each trial's stimulus."""
    if by is None and not trials.names:
        raise ArgumentError("Give `by`, or name each row of `y` after its stimulus.")
    labels = np.array(trials.names) if by is None else by.values
    if len(labels) != len(trials.values):
        raise InputError(
            f"`by` has {counted(len(labels), 'value')}, but `y` has "
            f"{counted(len(trials.values), 'row')}."
        )
    if by and by.names and trials.names and not set(by.names).isdisjoint(trials.names):
        labels = labels[places_of(trials.names, by.names, "`y`", "`by`")]
    distinct, stimuli = coded(labels, "by")
    if not 1 < len(distinct) < len(labels):
        raise InputError("A noise ceiling needs at least 2 stimuli, and repeats of some.")
    return stimuli


def _shares_of_signal(trials: Tensor, stimuli: Tensor) -> Tensor:
    """Return [2, column]: the share by the ANOVA, and one that weighs all stimuli the same."""
    present = trials.isfinite()
    centred = (trials - trials.nanmean(0)).nan_to_num_(0)
    zeros = trials.new_zeros(int(stimuli.max()) + 1, trials.shape[1])
    sizes = zeros.index_add(0, stimuli, present.double())
    means = zeros.index_add(0, stimuli, centred) / sizes.clamp(min=1)
    seen = (sizes > 0).sum(0)
    between = (sizes * means.square()).sum(0) / (seen - 1)
    within = ((centred - means[stimuli]) * present).square_().sum(0) / (sizes.sum(0) - seen)
    varies = trials.nan_to_num(-torch.inf).amax(0) > trials.nan_to_num(torch.inf).amin(0)
    plain = ((means - means.sum(0) / seen) * (sizes > 0)).square_().sum(0) / (seen - 1)
    noise = within * ((sizes > 0) / sizes.clamp(min=1)).sum(0) / seen
    shares = 1 - torch.stack([within / between, noise / plain])
    return shares.where(varies & (seen > 1) & (sizes.sum(0) > seen), torch.nan)


def noise_ceiling(y: ArrayLike, by: ArrayLike | None = None) -> Tensor:
    """Estimate the highest R squared that any model could reach on the means of repeated trials.

    It is the share of the variance of those means that is signal: 1 - 1 / F of a one-way analysis
    of variance. It is not clipped, so noise can make it negative. For r, take its square root.

    Args:
        y: The measurements, as [trial, column] or one vector. Missing ones are left out.
        by: The stimulus of each trial. By default, the index of a pandas object.

    Returns:
        A number for each column, which is NaN if that is constant or has no repeats.

    >>> noise_ceiling([1.0, 3.0, 5.0, 7.0], ["a", "a", "b", "b"])
    tensor([0.8750], dtype=torch.float64)
    """
    trials = Variable.of(np.asarray(y) if isinstance(y, list | tuple) else y)
    stimuli = torch.from_numpy(_stimuli(trials, Variable.of_any(by)))
    rows = np.arange(len(stimuli))
    blocks = ByCase(trials.values, rows, rows, len(rows), "y").blocks()
    shares = torch.cat([_shares_of_signal(block, stimuli) for _, block in blocks], 1)
    sizes, (usual, unweighted) = stimuli.bincount(), shares.nanmean(1).tolist()
    if len(sizes) >= 30 and sizes.max() > 4 * sizes.min() and usual - unweighted > 0.05:
        warn(
            "ceiling",
            f"The stimuli have from {int(sizes.min())} to {int(sizes.max())} trials, so the "
            f"ceiling is too high for a score that weighs them alike: {usual:.2f} on average, "
            f"against {unweighted:.2f}. Use stimuli with similar numbers of trials.",
        )
    return shares[0]
