"""The adapters of comparisons and probes, which take R's arrays and give R's shapes."""

from typing import Any

import numpy as np

from ..analyses.compare import distances, probe, similarity, top
from ..analyses.compare.cases import Variable
from ..analyses.compare.inputs import Named
from ..analyses.compare.pairs import above_diagonal
from ..inputs.model_input import thumbnail
from ..inputs.read_image import read_image
from ..values.results import Activations
from .arrays import with_padding
from .results import for_r, from_r


def _arrays(given: Any) -> Any:
    """A path and hooks come as they are."""
    if not isinstance(given, dict):
        return given
    values = {
        name: Named(with_padding(own["values"]), own["names"], own["distance"])
        for name, own in given["layers"].items()
    }
    found: Activations = from_r(values, given["labelled"])
    found.skipped = dict.fromkeys(given["skipped"], "")
    return found


def _variable(given: dict[str, Any] | None) -> Variable | None:
    if given is None:
        return None
    values = given["values"]
    if given["levels"] is not None:
        codes = np.nan_to_num(values).astype(np.int64)
        values = np.array([None, *given["levels"]], dtype=object)[codes]
    return Variable(values, given["names"], given["lengths"])


def compare_layers(x: Any, y: Any, **options: Any) -> dict[str, Any]:
    return for_r(similarity.compare_layers(_arrays(x), _arrays(y), **options))


def rdm(x: Any, **options: Any) -> dict[str, Any]:
    """Send only the cells above each diagonal, which is what R's `dist` holds."""
    matrices = distances.rdm(_arrays(x), **options)
    size = len(next(iter(matrices.values())))
    mask = above_diagonal(size)
    for name in matrices:
        matrices[name] = matrices[name][mask]
    return for_r(matrices) | {"size": size}


def probe_layers(x: Any, outcome: Any, groups: Any, **options: Any) -> dict[str, Any]:
    return for_r(probe.probe_layers(_arrays(x), _variable(outcome), _variable(groups), **options))


def top_rows(x: Any, **options: Any) -> dict[str, Any]:
    return for_r(top.top_rows(_arrays(x), **options))


def thumbnails(images: Any) -> list[np.ndarray]:
    return [thumbnail(read_image(item)) for item in images.items]
