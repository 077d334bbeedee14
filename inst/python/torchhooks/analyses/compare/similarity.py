"""`compare_layers`: how alike two sets of layers are."""

from itertools import product

import torch
from torch import Tensor

from ...modules.layers import Layers
from ...representations.given import representations
from ...utils.errors import check_choice
from ...values.results import with_labels
from . import bootstrap as boot
from . import rsa
from .cka import cka
from .distances import DISTANCES
from .matching import align, follow_store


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
    both sides have names, and otherwise by order. RSA leaves out missing distances.

    Args:
        x: Activations, hooks, a store's path, a mapping of those or of arrays, or one array.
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
    bootstrap = boot.checked(bootstrap, level)
    left = representations(x, "x", layers)
    is_itself = (y is None and y_layers is None) or (y is x and y_layers == layers)
    right = left if is_itself else representations(x if y is None else y, "y", y_layers)
    all_layers = left if is_itself else left + right
    rows = len(align(all_layers, 4 if method == "cka" else 3, method.upper()))
    if bootstrap or method == "rsa":
        boot.check_pairs_fit(rows, len(all_layers), bootstrap, max_bytes)
    follow_store(all_layers)

    down, across = range(len(left)), range(len(all_layers) - len(right), len(all_layers))
    pairs = {(i, j) for i, j in product(down, across) if i < j} | {(i, i) for i in (*down, *across)}
    counts = boot.resamples(bootstrap, rows)
    missing_pairs = 0
    if method == "cka":
        similarities, samples = cka(all_layers, sorted(pairs), counts, progress)
    else:
        ranks = rsa.ranks_of(all_layers, distance, progress)
        similarities = rsa.correlations(ranks, sorted(pairs), rows)
        samples = rsa.resampled(ranks, sorted(pairs), counts, progress) if bootstrap else None
        missing_pairs = int((ranks == rsa.MISSING).sum())

    def x_by_y(all_pairs: Tensor) -> Tensor:
        return all_pairs[..., : len(left), across.start :].clamp(-1, 1)

    lower = upper = variances = None
    if samples is not None:
        tails = torch.tensor([1 - level, 1 + level], dtype=torch.float64, device="cpu") / 2
        ends = [of_layer.nanquantile(tails, 0) for of_layer in x_by_y(samples).unbind(1)]
        lower, upper = torch.stack(ends, 1)
        variances = torch.stack([boot.difference_variances(y) for y in x_by_y(samples).unbind(2)])
    return with_labels(
        x_by_y(similarities),
        x_layers=[layer.name for layer in left],
        y_layers=[layer.name for layer in right],
        method=method,
        rows=rows,
        lower=lower,
        upper=upper,
        level=level if bootstrap else None,
        difference_variances=variances,
        missing_pairs=missing_pairs,
    )
