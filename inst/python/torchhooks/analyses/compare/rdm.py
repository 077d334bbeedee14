"""`rdm`: the distances between rows, or between the conditions that they repeat."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...modules.layers import Layers
from ...representations.given import features_of
from ...representations.representation import Representation, tracked
from ...utils.errors import ArgumentError, InputError, check_choice, counted, position, warn
from ...utils.memory import check_fits
from ...utils.types import ArrayLike
from ...values.results import Activations, with_labels
from .crossnobis import FEWEST_RUNS_TO_WHITEN, crossnobis
from .distances import DISTANCES, distances_of
from .matching import align
from .variables import Variable, coded


def _numbered(values: ArrayLike, argument: str, leader: Representation) -> tuple[list[str], Tensor]:
    """Return the distinct labels, and the number of each row's.

    Numbers are in ascending order, and texts in the order of their levels or first rows.
    """
    variable = Variable.of(values)
    labels = variable.values[variable.order_for(leader, argument)][leader.order.numpy()]
    distinct, numbers = coded(labels, argument)
    names = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in distinct.tolist()]
    if len(names) < 2:
        raise InputError(f"`{argument}` must have at least two different values.")
    order = np.arange(len(names))
    if isinstance(distinct[0], str):
        places = {name: n for n, name in enumerate(variable.levels or dict.fromkeys(labels))}
        order = np.argsort([places[name] for name in names])
    return [names[n] for n in order], torch.from_numpy(order.argsort()[numbers])


def _averaged(layer: Representation, names: list[str], conditions: Tensor) -> Representation:
    sums = torch.zeros(len(names), layer.width, dtype=torch.float64, device="cpu")
    for rows, block in layer.blocks():
        layer.check_block(rows, block)
        sums.index_add_(0, conditions[rows], block.flatten(1).double())
    fetch = partial(sums.div_(conditions.bincount()[:, None]).index_select, 0)
    return Representation(layer.name, layer.owner, len(names), fetch, names)


def _crossnobis(layer: Representation, conditions: Tensor, runs: Tensor) -> Tensor:
    layer.check_numbers()
    distances, noiseless = crossnobis(layer.matrix(slice(None)), conditions, runs)
    if noiseless:
        warn(
            "constant",
            f"In {layer}, {counted(noiseless, 'unit')} of {layer.width:,} are the same in every "
            "repeat of a condition. They have no noise to be whitened by, and are left out.",
        )
    if missing := int(distances.isnan().sum()) // 2:
        warn(
            "skipped",
            f"The crossnobis distance is missing for {counted(missing, 'pair')} of conditions, "
            "which do not occur together in two runs.",
        )
    return distances


def rdm(
    x: object,
    distance: str = "correlation",
    layers: Layers = None,
    progress: bool = False,
    max_bytes: float | None = None,
    *,
    condition: ArrayLike | None = None,
    run: ArrayLike | None = None,
) -> Activations:
    """Return each layer's representational dissimilarity matrix, as [row, row].

    Args:
        x: Activations, hooks, a store's path, a mapping of those or of arrays, or one array.
        distance: "correlation" (1 - r), "cosine", "euclidean", or "crossnobis". That is the squared
            Mahalanobis distance for each unit, cross-validated between runs, and may be negative.
        layers: Addresses or globs of the layers to take. By default, all.
        progress: Whether to show a progress bar.
        max_bytes: The size above which the work is refused. By default, a quarter of the memory.
        condition: The condition of each row. Repeats are averaged, and the result has a row for
            each condition, which its `row_names` list.
        run: The run of each row, for "crossnobis". With fewer than four runs the noise is not
            whitened, and the result's attribute `whitened` is false.

    >>> rdm(extract_activations(model, x), "euclidean")["1"].shape
    torch.Size([20, 20])
    >>> rdm(x, "crossnobis", condition=list("abcde") * 4, run=sorted([1, 2, 3, 4] * 5)).row_names
    ['a', 'b', 'c', 'd', 'e']
    """
    check_choice(distance, "distance", (*DISTANCES, "crossnobis"))
    if (distance == "crossnobis") != (run is not None) or (run is not None and condition is None):
        raise ArgumentError(
            "The distance 'crossnobis' needs `condition` and `run`; others no `run`."
        )
    chosen_layers = features_of(x, layers)
    leader = align(chosen_layers, 2, "A matrix of distances")
    matrices = with_labels(Activations(), distance=distance)
    conditions = runs = None
    if condition is not None:
        matrices.row_names, conditions = _numbered(condition, "condition", leader)
    elif leader.names or len(leader) < leader.size:
        rows = leader.order.tolist()
        matrices.row_names = [leader.names[i] if leader.names else str(position(i)) for i in rows]
    names = matrices.row_names or []
    held = 8 * len(chosen_layers) * (len(names) or len(leader)) ** 2
    if run is not None:
        run_names, runs = _numbered(run, "run", leader)
        with_labels(matrices, whitened=len(run_names) >= FEWEST_RUNS_TO_WHITEN)
        held += 32 * len(leader) * max(layer.width for layer in chosen_layers)
    check_fits(held, max_bytes, "Take fewer `layers` or rows.")
    for layer in tracked(chosen_layers, progress):
        if conditions is None:
            square = distances_of(layer, distance)
        elif runs is None:
            square = distances_of(_averaged(layer, names, conditions), distance)
        else:
            square = _crossnobis(layer, conditions, runs)
        matrices[layer.name] = square.triu_(1) + square.T
    return matrices
