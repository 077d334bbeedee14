"""What the bootstraps share: their limits, their draws, and tests from their standard errors."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import ArgumentError, SizeError, check_count
from ...utils.memory import check_fits
from ...utils.packages import require

MOST_ROWS_FOR_RSA, MOST_ROWS_TO_RESAMPLE, MOST_RESAMPLES = 5000, 2000, 10_000


def checked(bootstrap: int, level: float) -> int:
    """Return the number of resamples, having checked it and the confidence level."""
    bootstrap = check_count(bootstrap, "bootstrap", 0)
    if bootstrap > MOST_RESAMPLES or 0 < bootstrap < 20:
        raise ArgumentError(f"`bootstrap` must be 0, or from 20 to {MOST_RESAMPLES:,} resamples.")
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(f"`level` must be between 0 and 1, not {level!r}.")
    return bootstrap


def check_pairs_fit(rows: int, layers: int, resamples: int, limit: float | None) -> None:
    """Refuse more rows or layers than RSA or a bootstrap can hold."""
    most = MOST_ROWS_TO_RESAMPLE if resamples else MOST_ROWS_FOR_RSA
    if rows > most:
        raise SizeError(
            f"{'A bootstrap' if resamples else 'RSA'} holds every pair of rows, and takes at most "
            f"{most:,} rows, not {rows:,}. Take a sample of them, or use CKA without a bootstrap."
        )
    held_bytes = layers * rows**2 * (8 if resamples else 2) + 8 * resamples * layers**2
    check_fits(held_bytes, limit, "Take fewer layers or rows.")


def resamples(count: int, rows: int) -> Tensor:
    """Draw bootstrap samples, and return how often each has each row, as [sample, row]."""
    drawn = torch.randint(rows, (count, rows), device="cpu")
    ones = torch.ones(count, rows, dtype=torch.float64, device="cpu")
    return torch.zeros_like(ones).scatter_add_(1, drawn, ones)


def variances(samples: Tensor) -> Tensor:
    """Return the variance over the first axis, without the samples that are undefined."""
    squares = (samples - samples.nanmean(0)).square_().nansum(0)
    return squares / (samples.isfinite().sum(0) - 1).clamp(min=0)


def difference_variances(samples: Tensor) -> Tensor:
    """Return the variance of each pair's difference as [layer, layer], from [sample, layer]."""
    return torch.stack([variances(samples - own[:, None]) for own in samples.T])


def students_t() -> Any:
    return require("scipy.stats", "scipy").t


def margins(errors: Tensor, degrees_of_freedom: float, level: float) -> Tensor:
    """Return half the width of the confidence intervals that have these standard errors."""
    return errors * float(students_t().ppf((1 + level) / 2, degrees_of_freedom))
