"""`compare_layers`."""

import numbers
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...modules.layers import Layers
from ...utils.errors import ArgumentError, SizeError, check_choice, check_count
from ...utils.memory import check_fits
from ...values.results import with_labels
from .cka import cka
from .distances import DISTANCES
from .inputs import representations
from .matching import align, follow_store
from .rsa import rsa

MOST_ROWS_FOR_RSA, MOST_ROWS_TO_RESAMPLE, MOST_RESAMPLES = 5000, 2000, 10_000


def _check_size(rows: int, layers: int, method: str, resamples: int, limit: float | None) -> None:
    most = MOST_ROWS_TO_RESAMPLE if resamples else MOST_ROWS_FOR_RSA if method == "rsa" else None
    if most is None:
        return
    if rows > most:
        raise SizeError(
            f"{'A bootstrap' if resamples else 'RSA'} holds every pair of rows, and takes at most "
            f"{most:,} rows, not {rows:,}. Take a sample of them, or use CKA without a bootstrap."
        )
    held = layers * rows**2 * (8 if resamples else 2) + 8 * resamples * layers**2
    check_fits(held, limit, "Take fewer layers or rows.")


def _resamples(count: int, rows: int) -> Tensor:
    """[sample, row]: how often each row is drawn."""
    drawn = torch.randint(rows, (count, rows), device="cpu")
    ones = torch.ones(count, rows, dtype=torch.float64, device="cpu")
    return torch.zeros_like(ones).scatter_add_(1, drawn, ones)


def compare_layers(
    x: Any,
    y: Any = None,
    method: str = "cka",
    distance: str = "correlation",
    bootstrap: int = 0,
    level: float = 0.95,
    layers: Layers = None,
    y_layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Tensor:
    """How alike each layer of `x` is to each layer of `y`, by unbiased linear CKA or by RSA.

    >>> features = extract_activations(model, x)
    >>> compare_layers(features, {"input": x}).shape
    torch.Size([3, 1])

    Each is activations, a store's path, a mapping of arrays or one array; `y` is `x` by default.
    A symmetric matrix with a zero diagonal is taken as distances. Rows are matched by name where
    both have names. The result has the attributes `x_layers`, `y_layers` and `rows`, and after a
    `bootstrap` of so many resamples, `lower` and `upper`.
    """
    check_choice(method, "method", ("cka", "rsa"))
    check_choice(distance, "distance", DISTANCES)
    if (bootstrap := check_count(bootstrap, "bootstrap", 0)) > MOST_RESAMPLES or 0 < bootstrap < 20:
        raise ArgumentError(f"`bootstrap` must be 0, or from 20 to {MOST_RESAMPLES:,} resamples.")
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(f"`level` must be between 0 and 1, not {level!r}.")
    left = representations(x, "x", layers)
    is_itself = (y is None and y_layers is None) or (y is x and y_layers == layers)
    right = left if is_itself else representations(x if y is None else y, "y", y_layers)
    given = left if is_itself else left + right
    rows = len(align(given, 4 if method == "cka" else 3, method.upper()))
    _check_size(rows, len(given), method, bootstrap, max_bytes)
    follow_store(given)

    down, across = range(len(left)), range(len(given) - len(right), len(given))
    pairs = {(i, j) for i, j in product(down, across) if i < j} | {(i, i) for i in (*down, *across)}
    counts = _resamples(bootstrap, rows)
    if method == "cka":
        found, samples = cka(given, sorted(pairs), counts, progress)
    else:
        found, samples = rsa(given, distance, counts, progress)

    def wanted(all_pairs: Tensor) -> Tensor:
        return all_pairs[..., : len(left), across.start :].clamp(-1, 1)

    lower = upper = None
    if samples is not None:
        tails = torch.tensor([1 - level, 1 + level], dtype=torch.float64, device="cpu") / 2
        ends = [own.nanquantile(tails, 0) for own in wanted(samples).unbind(1)]
        lower, upper = torch.stack(ends, 1)
    return with_labels(
        wanted(found),
        x_layers=[layer.name for layer in left],
        y_layers=[layer.name for layer in right],
        method=method,
        rows=rows,
        lower=lower,
        upper=upper,
    )
