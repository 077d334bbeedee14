"""The adapters of comparisons, probes and dictionaries, which take and give R's arrays."""

from typing import Any

import numpy as np

from ..analyses.compare import ceiling, differences, probe, similarity, subjects, top
from ..analyses.compare import rdm as distances
from ..analyses.compare.pairs import above_diagonal
from ..analyses.compare.probes.fits import ProbeFit
from ..analyses.compare.variables import Variable
from ..analyses.dictionaries import fit
from ..hub.framing import WHOLE
from ..inputs.choose import source_for
from ..inputs.described import Images
from ..inputs.model_input import thumbnail
from ..inputs.read_image import read_image
from ..representations.given import Named
from ..utils.tensors import borrow
from ..utils.types import Model
from ..values.results import Activations, Table, with_labels
from .arrays import with_padding
from .results import from_r, with_its_labels

Fields = dict[str, Any]


def _arrays(x: object) -> object:
    """Rebuild what R's `as_representations()` took apart. A store's path and hooks stay."""
    if not isinstance(x, dict):
        return x
    if "members" in x:
        return {name: _arrays(member) for name, member in x["members"].items()}
    if "values" in x:
        return Named(with_padding(x["values"]), x["names"], x["distance"], x["columns"])
    values = {name: _arrays(layer) for name, layer in x["layers"].items()}
    result: Activations = from_r({".values": values, ".labels": x["labelled"]})
    result.skipped = dict.fromkeys(x["skipped"], "")
    return result


def _variable(fields: Any) -> Any:
    """Rebuild what R's `as_variable()` took apart. A factor comes as levels and codes from 1."""
    if not isinstance(fields, dict):
        return fields
    values, levels = fields["values"], fields["levels"]
    if levels is not None:
        values = np.array([None, *levels], dtype=object)[np.nan_to_num(values).astype(np.int64)]
    return Variable(values, fields["names"], fields["lengths"], fields["columns"], levels)


def _with_variables(options: Fields) -> Fields:
    return {name: _variable(value) for name, value in options.items()}


def _with_tensors(fields: Fields) -> Fields:
    return {name: borrow(v) if isinstance(v, np.ndarray) else v for name, v in fields.items()}


def compare_layers(x: object, y: object, **options: Any) -> Fields:
    return with_its_labels(similarity.compare_layers(_arrays(x), _arrays(y), **options))


def compare_subjects(x: object, y: object, **options: Any) -> Fields:
    return with_its_labels(subjects.compare_subjects(_arrays(x), _arrays(y), **options))


def noise_ceiling(**options: Any) -> object:
    return ceiling.noise_ceiling(**_with_variables(options))


def rdm(x: object, **options: Any) -> Fields:
    """Send only the cells above each diagonal, which is what R's `dist` holds."""
    matrices = distances.rdm(_arrays(x), **_with_variables(options))
    size = len(next(iter(matrices.values())))
    mask = above_diagonal(size)
    for name in matrices:
        matrices[name] = matrices[name][mask]
    return with_its_labels(matrices) | {"size": size}


def probe_layers(x: object, **options: Any) -> Fields:
    probes = probe.probe_layers(_arrays(x), **_with_variables(options))
    fits = vars(probes)["fits"] or {}
    return with_its_labels(with_labels(probes, fits={n: vars(fit) for n, fit in fits.items()}))


def probe_predictions(fit: Fields, new: object, covariates: Fields | None) -> Fields:
    predicted = ProbeFit(**_with_tensors(fit)).predict(_arrays(new), _variable(covariates))
    return with_its_labels(predicted)


def layer_differences(kind: str, values: Any, labels: Fields, **options: Any) -> Fields:
    """Rebuild the result of that `kind` from R's plain data, and test it."""
    result: object
    if kind == "similarity":
        result = with_labels(borrow(values), **_with_tensors(labels))
    elif kind == "subjects":
        result = Table(map(subjects.SubjectSimilarity._make, values), **_with_tensors(labels))
    else:
        fits = {name: ProbeFit(**_with_tensors(fit)) for name, fit in labels["fits"].items()}
        folds = [None if fold < 0 else fold - 1 for fold in labels["fold"]]
        lines = (probe.Probe._make([*line, None, None]) for line in values)
        observed, groups = borrow(labels["observed"]), labels["groups"]
        result = Table(
            lines, fits=fits, fold=folds, observed=observed, groups=groups, cases=labels["cases"]
        )
    return with_its_labels(differences.layer_differences(result, **options))


def top_rows(x: object, **options: Any) -> Fields:
    return with_its_labels(top.top_rows(_arrays(x), **options))


def fit_dictionary(x: object, **options: Any) -> Fields:
    return vars(fit.fit_dictionary(_arrays(x), **options))


def thumbnails(images: Images, model: Model | None) -> list[np.ndarray]:
    """Return small pictures, which with a `model` are cut to the part that it sees."""
    pictures = None if model is None else source_for(model, images).pictures
    small = []
    for image in map(read_image, images.items):
        left, top, right, bottom = (pictures and pictures.box(image.size)) or WHOLE
        width, height = image.size
        small.append(
            thumbnail(image.crop((left * width, top * height, right * width, bottom * height)))
        )
    return small
