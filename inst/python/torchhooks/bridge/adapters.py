"""Adapters for the calls whose arguments or results need another shape for R.

R calls these by name, and passes their arguments by name. A name in this module, even an imported
one, takes the place of the public function of that name. Other calls go straight through.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analyses.activations import labels
from ..analyses.activations import provenance as origins
from ..analyses.explain import deletion
from ..analyses.summary import info, params
from ..analyses.training import runner
from ..hooks import lifetime, reading
from ..hooks.hook import Hook, Hooks
from ..hooks.watcher import Watcher, state_of
from ..inputs import chats, described, files, words
from ..inputs import model_input as prepared_input
from ..inputs.row_array import RowArray
from ..run import output
from ..utils.errors import ArgumentError
from ..utils.nested import children, map_leaves, tensor_paths
from ..utils.packages import require
from ..utils.tensors import shape_of, to_tensor
from ..utils.types import Input, Model
from ..values.address import parse
from ..values.results import with_labels
from . import arithmetic, comparing, factors
from .encode import Column
from .functions import RFunction
from .results import as_vectors, axes_for_r, for_r, with_its_labels


def as_data(value: object) -> object:
    """Check that a value has tensors, and return it for the call to convert into R's data."""
    if not isinstance(value, Tensor | np.ndarray) and children(value) is None:
        raise ArgumentError(f"Expected a tensor, not {type(value).__name__}.")
    return value


def wrap_function(guarded: Callable[..., Any], parameters: list[str]) -> RFunction:
    return RFunction(guarded, parameters)


def attribute(obj: object, name: str) -> Any:
    return getattr(obj, name)


def method(obj: object, name: str, args: Sequence[Any] = ()) -> Any:
    return for_r(getattr(obj, name)(*args))


def data_frame(frame: dict[str, Any]) -> Any:
    """Make a pandas data frame for a Learner, which prepares a table by its columns' names."""
    return require("pandas").DataFrame(frame)


factor = factors.factor
listed_files, heading, first_rows = files.listed_files, params.heading, prepared_input.first_rows
check_usable, remove_quietly = lifetime.check_usable, lifetime.remove_quietly
provenance, versions = origins.provenance, origins.versions
compare_layers, rdm, probe_layers = comparing.compare_layers, comparing.rdm, comparing.probe_layers
compare_subjects, noise_ceiling = comparing.compare_subjects, comparing.noise_ceiling
layer_differences, probe_predictions = comparing.layer_differences, comparing.probe_predictions
top_rows, thumbnails = comparing.top_rows, comparing.thumbnails
fit_dictionary = comparing.fit_dictionary
tensor_function, operand = arithmetic.tensor_function, arithmetic.operand
check_operands, shape = arithmetic.check_operands, arithmetic.shape


def described_input(kind: str, x: Input, names: list[str] | None, **settings: Any) -> Any:
    """Call `as_images` or one of its kin, and then name the rows.

    R's names need not be unique, so they cannot come as a mapping's keys.
    """
    others: dict[str, Any] = {"words": words.as_words, "chats": chats.as_chat}
    rows = (others.get(kind) or getattr(described, f"as_{kind}"))(x, **settings)
    rows.names = names or None
    return rows


def described_rows(rows_last: np.ndarray, dim: int, names: list[str] | None) -> RowArray:
    return RowArray(np.moveaxis(rows_last, -1, 0), dim, names or None)


def model_input(**options: Any) -> dict[str, Any]:
    arguments = prepared_input.model_input(**options)
    usual = map_leaves(labels.rows_first_in, dict(arguments))
    arguments.axis_names = usual | (arguments.axis_names or {})
    return with_its_labels(arguments)


def _as_map(given: dict[str, Any]) -> Any:
    if "members" in given:
        return {name: _as_map(member) for name, member in given["members"].items()}
    labels = {
        n: to_tensor(v) if isinstance(v, np.ndarray) else v for n, v in given["labels"].items()
    }
    return with_labels(to_tensor(given["values"]), **labels)


def check_attribution(maps: dict[str, Any], **options: Any) -> dict[str, Any]:
    curves = deletion.check_attribution(maps={n: _as_map(m) for n, m in maps.items()}, **options)
    return with_its_labels(with_labels(curves, areas=None))  # which R works out from the table


def status(hook: Watcher | Hooks) -> dict[str, Any]:
    return {"layers": hook.layers, "state": state_of(hook)}


def held_shapes(hooks: Hook | Hooks) -> dict[str, Any]:
    """Return the shapes of the tensors that each call left, and the hooks that hold nothing."""
    results = reading.latest_calls(hooks)
    shapes = {
        n: [torch.Size(shape_of(t)) for _, t in tensor_paths(r.value)] for n, r in results.items()
    }
    hooked = dict.fromkeys(hooks.layers)
    called = {*results, *(str(parse(name, hooked.__contains__).site) for name in results)}
    return {"shapes": shapes, "silent": Column([name for name in hooked if name not in called])}


def layer_info(
    model: Model, args: list[Input], inputs: dict[str, Input] | None, input_size: info.InputSize
) -> dict[str, Any]:
    table = info.layer_info(model, *args, input_size=input_size, **(inputs or {}))
    return with_its_labels(table) | {"totals": table.totals}


def activations(x: Watcher | Hooks) -> dict[str, Any]:
    """Return what hooks have captured, with `lone` true for a `Hook` whose layer ran once."""
    if not isinstance(x, Hook):
        result = reading.activations(x)
        if isinstance(x, Hooks):
            result.patch_grids = reading.patch_grids(x) or None
        return with_its_labels(result)
    captured = reading.captured(x)
    if x.name in captured and not captured.row_names:  # then nothing needs its axes
        return {"values": captured, "lone": True}
    return with_its_labels(captured) | {"lone": x.name in captured}


def model_name(model: Model) -> str | None:
    return origins.model_name(model)


def outcome_names(model: Any) -> list[str]:
    """Return the columns that a tabular Learner predicts, in the order of its outputs."""
    return list(getattr(model.dls.train_ds, "y_names", ()))


def run_model(**options: Any) -> dict[str, Any]:
    return with_its_labels(output.model_output(**options))


def axes(x: object) -> Any:
    return axes_for_r(labels.axes(x))


def token_table(x: object) -> dict[str, Any]:
    columns, names = labels.named_token_columns(x)
    return as_vectors({"token_columns": columns, "row_names": names})


def stats_table(hook: object) -> dict[str, Any]:
    stats: Any = getattr(hook, "statistics", hook)  # a fastai callback holds its own
    rows = stats.rows()
    names = ["step", "layer", "mean", "sd", "near_zero", "nonfinite"]
    if stats.grad:
        names.append("grad_norm")
    edges, counts = stats.hist_edges, None
    if edges:
        counts = np.array([row.hist for row in rows]).reshape(len(rows), len(edges) - 1)
    columns = {name: Column([getattr(row, name) for row in rows]) for name in names}
    return {"values": columns, "edges": as_vectors(edges), "counts": counts}


def run_batches(**options: Any) -> dict[str, Column]:
    history = runner.run_batches(**options)
    names = dict.fromkeys(name for row in history for name in row)
    return {name: Column([row.get(name) for row in history]) for name in names}
