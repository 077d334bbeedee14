"""The search for rows that repeat one stimulus, which a probe could learn by heart."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ....representations.representation import Representation
from ..variables import Array

_WIDE = 32  # with fewer features, different stimuli may well be equal
_ROUNDING = 1e-4  # of the rows' spread, as equal rows from different batches differ a little


def _labels(features: Tensor) -> Array:
    """Number the rows so that equal ones share a number, by sorting a few random projections."""
    sds = features.std(0)
    directions = torch.from_numpy(np.random.RandomState(0).standard_normal((len(sds), 4)))
    sketch = features @ (directions / (sds + 1e-3 * sds.mean() + 1e-300)[:, None])
    labels = np.zeros(len(sketch), np.int64)
    for values in sketch.T.numpy():
        order = np.lexsort((values, labels))
        is_new = (np.diff(values[order]) > _ROUNDING * values.std()) | (np.diff(labels[order]) > 0)
        labels[order] = np.concatenate([[0], is_new.cumsum()])
    return labels


def equal_rows(
    layers: Sequence[Representation], features: Callable[[Representation], Tensor]
) -> Array | None:
    """Return a number for each row, shared by those that are equal in every layer.

    The result is None unless a layer is wide, and over a tenth of the rows have an equal.
    """
    if all(layer.width < _WIDE for layer in layers):
        return None
    labels = None
    for layer in layers:
        own = _labels(features(layer))
        joint = own if labels is None else labels * len(own) + own
        _, labels, sizes = np.unique(joint, return_inverse=True, return_counts=True)
        if sizes[sizes > 1].sum() <= len(own) / 10:
            return None
    return labels
