"""`compare_layers`: how alike two sets of layers are."""

import numbers
from itertools import product

import torch
from torch import Tensor

from ...modules.layers import Layers
from ...utils.errors import ArgumentError, SizeError, check_choice, check_count
from ...utils.memory import check_fits
from ...values.results import with_labels
from .cka import cka
from .distances import DISTANCES
from .inputs import representations
from .representation import align, follow_store
from .rsa import rsa

MOST_ROWS_FOR_RSA, MOST_ROWS_TO_RESAMPLE, MOST_RESAMPLES = 5000, 2000, 10_000


def _check_size(rows: int, layers: int, method: str, resamples: int, limit: float | None) -> None:
    if not resamples and method != "rsa":
        return
    most = MOST_ROWS_TO_RESAMPLE if resamples else MOST_ROWS_FOR_RSA
    if rows > most:
        raise SizeError(
            f"{'A bootstrap' if resamples else 'RSA'} holds every pair of rows, and takes at most "
            f"{most:,} rows, not {rows:,}. Take a sample of them, or use CKA without a bootstrap."
        )
    held_bytes = layers * rows**2 * (8 if resamples else 2) + 8 * resamples * layers**2
    check_fits(held_bytes, limit, "Take fewer layers or rows.")


def _resamples(count: int, rows: int) -> Tensor:
    """Draw bootstrap samples, and return how often each has each row, as [sample, row]."""
    drawn = torch.randint(rows, (count, rows), device="cpu")
    ones = torch.ones(count, rows, dtype=torch.float64, device="cpu")
    return torch.zeros_like(ones).scatter_add_(1, drawn, ones)


def compare_layers(
    x: object,
    y: object = None,
    method: str = "cka",
    distance: str = "correlation",
    bootstrap: int = 0,
    level: float = 0.95,
    layers: Layers = None,
    y_layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
) -> Tensor:
    """Measure how alike each layer of `x` is to each layer of `y`, by CKA or by RSA.

    A symmetric matrix with a zero diagonal is taken as distances. Rows are matched by name where
    both sides have names, and otherwise by order.

    Args:
        x: Activations, hooks, a store's path, a mapping of arrays by name, or one array.
        y: The other side, in any of those forms. By default, `x`.
        method: "cka" for unbiased linear centred kernel alignment, or "rsa" for Spearman's
            correlation between the layers' distances among rows.
        distance: The distance for RSA: "correlation" (1 - r), "cosine" or "euclidean".
        bootstrap: The number of resamples for intervals, from 20 to 10,000. With 0 there are none.
        level: The intervals' confidence level.
        layers: Addresses or globs of the layers of `x` to take. By default, all.
        y_layers: The same for `y`. Without `y`, the default is `layers`.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.

    Returns:
        A tensor of [layer of x, layer of y]. Its attributes are `x_layers`, `y_layers`, `method`
        and `rows` (their number), and after a bootstrap the intervals' ends, `lower` and `upper`.

    >>> features = extract_activations(model, x)
    >>> compare_layers(features, {"input": x}).shape
    torch.Size([3, 1])
    """
    check_choice(method, "method", ("cka", "rsa"))
    check_choice(distance, "distance", DISTANCES)
    bootstrap = check_count(bootstrap, "bootstrap", 0)
    if bootstrap > MOST_RESAMPLES or 0 < bootstrap < 20:
        raise ArgumentError(f"`bootstrap` must be 0, or from 20 to {MOST_RESAMPLES:,} resamples.")
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(f"`level` must be between 0 and 1, not {level!r}.")
    left = representations(x, "x", layers)
    is_itself = (y is None and y_layers is None) or (y is x and y_layers == layers)
    right = left if is_itself else representations(x if y is None else y, "y", y_layers)
    all_layers = left if is_itself else left + right
    rows = len(align(all_layers, 4 if method == "cka" else 3, method.upper()))
    _check_size(rows, len(all_layers), method, bootstrap, max_bytes)
    follow_store(all_layers)

    down, across = range(len(left)), range(len(all_layers) - len(right), len(all_layers))
    pairs = {(i, j) for i, j in product(down, across) if i < j} | {(i, i) for i in (*down, *across)}
    counts = _resamples(bootstrap, rows)
    if method == "cka":
        similarities, samples = cka(all_layers, sorted(pairs), counts, progress)
    else:
        similarities, samples = rsa(all_layers, distance, counts, progress)

    def x_by_y(all_pairs: Tensor) -> Tensor:
        return all_pairs[..., : len(left), across.start :].clamp(-1, 1)

    lower = upper = None
    if samples is not None:
        tails = torch.tensor([1 - level, 1 + level], dtype=torch.float64, device="cpu") / 2
        ends = [of_layer.nanquantile(tails, 0) for of_layer in x_by_y(samples).unbind(1)]
        lower, upper = torch.stack(ends, 1)
    return with_labels(
        x_by_y(similarities),
        x_layers=[layer.name for layer in left],
        y_layers=[layer.name for layer in right],
        method=method,
        rows=rows,
        lower=lower,
        upper=upper,
    )
