"""The adapters of comparisons and probes, which take R's arrays and give R's shapes."""

from typing import Any

import numpy as np

from ..analyses.compare import distances, probe, similarity, top
from ..analyses.compare.cases import Variable
from ..analyses.compare.inputs import Named
from ..analyses.compare.pairs import above_diagonal
from ..inputs.described import Images
from ..inputs.model_input import thumbnail
from ..inputs.read_image import read_image
from ..values.results import Activations
from .arrays import with_padding
from .results import from_r, with_its_labels


def _arrays(x: object) -> object:
    """Rebuild `Activations` from R's arrays. A store's path and hooks are passed on unchanged."""
    if not isinstance(x, dict):
        return x
    values = {
        name: Named(with_padding(layer["values"]), layer["names"], layer["distance"])
        for name, layer in x["layers"].items()
    }
    result: Activations = from_r({".values": values, ".labels": x["labelled"]})
    result.skipped = dict.fromkeys(x["skipped"], "")
    return result


def _variable(fields: dict[str, Any] | None) -> Variable | None:
    """Rebuild a probe's outcome or groups. A factor comes as its levels and codes from 1."""
    if fields is None:
        return None
    values = fields["values"]
    if fields["levels"] is not None:
        codes = np.nan_to_num(values).astype(np.int64)
        values = np.array([None, *fields["levels"]], dtype=object)[codes]
    return Variable(values, fields["names"], fields["lengths"])


def compare_layers(x: object, y: object, **options: Any) -> dict[str, Any]:
    return with_its_labels(similarity.compare_layers(_arrays(x), _arrays(y), **options))


def rdm(x: object, **options: Any) -> dict[str, Any]:
    """Send only the cells above each diagonal, which is what R's `dist` holds."""
    matrices = distances.rdm(_arrays(x), **options)
    size = len(next(iter(matrices.values())))
    mask = above_diagonal(size)
    for name in matrices:
        matrices[name] = matrices[name][mask]
    return with_its_labels(matrices) | {"size": size}


def probe_layers(
    x: object, outcome: dict[str, Any], groups: dict[str, Any] | None, **options: Any
) -> dict[str, Any]:
    return with_its_labels(
        probe.probe_layers(_arrays(x), _variable(outcome), _variable(groups), **options)
    )


def top_rows(x: object, **options: Any) -> dict[str, Any]:
    return with_its_labels(top.top_rows(_arrays(x), **options))


def thumbnails(images: Images) -> list[np.ndarray]:
    return [thumbnail(read_image(item)) for item in images.items]
