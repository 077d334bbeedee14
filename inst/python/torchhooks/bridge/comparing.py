"""The adapters of comparisons and probes, which take R's arrays and give R's shapes."""

from typing import Any

import numpy as np
import torch

from ..analyses.compare import distances, probe, similarity, top
from ..analyses.compare.cases import Variable
from ..analyses.compare.inputs import Named
from ..analyses.compare.pairs import above_diagonal
from ..inputs.model_input import thumbnail
from ..inputs.read_image import read_image
from ..values.results import Activations
from . import labels
from .arrays import with_padding
from .encode import Column, columns


def _arrays(given: Any) -> Any:
    """A path and hooks come as they are."""
    if not isinstance(given, dict):
        return given
    values = {
        name: Named(with_padding(own["values"]), own["names"], own["distance"])
        for name, own in given["layers"].items()
    }
    found: Activations = labels.from_r(values, given["labelled"])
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
    found = similarity.compare_layers(_arrays(x), _arrays(y), **options)
    about = vars(found)
    return about | {"values": found} | {n: Column(about[n]) for n in ("x_layers", "y_layers")}


def rdm(x: Any, **options: Any) -> dict[str, Any]:
    found = distances.rdm(_arrays(x), **options)
    size = len(next(iter(found.values())))
    mask = above_diagonal(size)
    cells = {name: found.pop(name)[mask] for name in list(found)}
    return {"cells": cells, "size": size, "names": found.row_names and Column(found.row_names)}


def probe_layers(x: Any, outcome: Any, groups: Any, **options: Any) -> dict[str, Any]:
    found = probe.probe_layers(_arrays(x), _variable(outcome), _variable(groups), **options)
    each = [(own.columns, own.column_controls) for own in found]
    return {
        "rows": columns(found, probe.Probe._fields[:5]),
        "columns": torch.tensor(each, dtype=torch.float64) if found[0].columns else None,
        "by": found.by,
        "fold": Column(found.fold),
        "classes": found.classes and Column(found.classes),
    }


def top_rows(x: Any, **options: Any) -> dict[str, Any]:
    found = top.top_rows(_arrays(x), **options)
    tokens = found.token_columns and labels.tokens_for_r(found.token_columns)
    about: dict[str, Any] = {
        "layer": found.layer,
        "size": found.rows,
        "by": found.by,
        "tokens": tokens,
    }
    if found.files:
        about["files"] = {"row": Column(list(found.files)), "file": Column([*found.files.values()])}
    return about | {"rows": columns(found, top.TopRow._fields)}


def thumbnails(images: Any) -> list[np.ndarray]:
    return [thumbnail(read_image(item)) for item in images.items]
