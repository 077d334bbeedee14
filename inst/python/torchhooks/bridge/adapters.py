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
from ..analyses.attention import rollout
from ..analyses.explain.attribution import attribution as attribution_of
from ..analyses.summary import graph, info, params
from ..analyses.summary.drawing import Box
from ..analyses.training import runner
from ..hooks import lifetime, patching, reading
from ..hooks.edits import Edit
from ..hooks.hook import Hook, Hooks
from ..hooks.watcher import Watcher, state_of
from ..hub import config
from ..inputs import described, files
from ..inputs import model_input as prepared_input
from ..run import output
from ..state import parameters, snapshot
from ..store import io
from ..utils.errors import ArgumentError
from ..utils.nested import children, map_leaves, tensor_paths
from ..utils.packages import require
from ..utils.tensors import shape_of
from ..utils.types import Input, Model, Nested
from ..values import selection
from ..values.address import parse
from ..values.results import Activations, Table, with_labels
from . import arithmetic, comparing, factors
from .arrays import with_padding
from .encode import Column
from .functions import RFunction
from .results import as_vectors, axes_for_r, columns_for_r, for_r, from_r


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
    return getattr(obj, name)(*args)


def data_frame(frame: dict[str, Any]) -> Any:
    """Make a pandas data frame for a Learner, which prepares a table by its columns' names."""
    return require("pandas").DataFrame(frame)


factor = factors.factor
provenance, versions = origins.provenance, origins.versions
compare_layers, rdm, probe_layers = comparing.compare_layers, comparing.rdm, comparing.probe_layers
top_rows, thumbnails = comparing.top_rows, comparing.thumbnails
tensor_function, operand = arithmetic.tensor_function, arithmetic.operand
check_operands, shape = arithmetic.check_operands, arithmetic.shape


def list_files(paths: list[str], names: list[str] | None, kind: str) -> dict[str, Column]:
    file_paths, file_names = files.listed_files(paths, names, kind)
    return {"paths": Column(file_paths), "names": Column(file_names)}


def described_input(kind: str, x: Input, names: list[str] | None, **settings: Any) -> Any:
    """Call `as_images`, `as_sounds` or `as_texts`, and then name the rows.

    R's names need not be unique, so they cannot come as a mapping's keys.
    """
    rows = getattr(described, f"as_{kind}")(x, **settings)
    rows.names = names or None
    return rows


def model_input(**options: Any) -> dict[str, Any]:
    arguments = prepared_input.model_input(**options)
    arguments.axis_names = map_leaves(labels.rows_first_in, dict(arguments))
    return for_r(arguments)


def first_rows(**options: Any) -> dict[str, Any]:
    preview = prepared_input.first_rows(**options)
    return preview | {"steps": Column(preview["steps"])}


def _edges(pairs: Sequence[tuple[int | str, int | str]]) -> dict[str, Column]:
    return {
        "from": Column([source for source, _ in pairs]),
        "to": Column([target for _, target in pairs]),
    }


def model_graph(**options: Any) -> dict[str, Any]:
    result = graph.model_graph(**options)
    boxes, links, depth = result.drawing
    return {
        "nodes": columns_for_r(result.nodes),
        "edges": _edges(result.edges),
        "drawing": {
            "boxes": columns_for_r(Table(boxes, Box)),
            "links": _edges(links),
            "depth": depth,
        },
    }


def attention_rollout(patterns: dict[str, np.ndarray], sides: dict[str, Any] | None) -> Tensor:
    maps = Activations({name: with_padding(pattern) for name, pattern in patterns.items()})
    return rollout.attention_rollout(with_labels(maps, sides=sides))


def model_heading(model: Model) -> str:
    return params.heading(model)


def status(hook: Watcher | Hooks) -> dict[str, Any]:
    return {"layers": Column(hook.layers), "state": state_of(hook)}


def held_shapes(hooks: Hook | Hooks) -> dict[str, Any]:
    """Return the shapes of the tensors that each call left, and the hooks that hold nothing."""
    results = reading.latest_calls(hooks)
    shapes = {
        n: [torch.Size(shape_of(t)) for _, t in tensor_paths(r.value)] for n, r in results.items()
    }
    hooked = dict.fromkeys(hooks.layers)
    called = {*results, *(str(parse(name, hooked.__contains__).site) for name in results)}
    return {"shapes": shapes, "silent": Column([name for name in hooked if name not in called])}


def find_layers(**options: Any) -> Column:
    return Column(selection.find_layers(**options))


def class_names(model: Model) -> Column | None:
    names = config.class_names(model)
    return None if names is None else Column(names)


check_usable, remove_quietly = lifetime.check_usable, lifetime.remove_quietly


def layer_info(
    model: Model, args: list[Input], inputs: dict[str, Input] | None, input_size: info.InputSize
) -> dict[str, Any]:
    table = info.layer_info(model, *args, input_size=input_size, **(inputs or {}))
    return for_r(table) | {"totals": table.totals}


def activations(x: Watcher | Hooks) -> dict[str, Any]:
    """Return what hooks have captured, with `lone` true for a `Hook` whose layer ran once."""
    if not isinstance(x, Hook):
        result = reading.activations(x)
        if isinstance(x, Hooks):
            result.patch_grids = reading.patch_grids(x) or None
        return for_r(result)
    captured = reading.captured(x)
    if x.name in captured and not captured.row_names:  # then nothing needs its axes
        return {"values": captured, "lone": True}
    return for_r(captured) | {"lone": x.name in captured}


def run_model(**options: Any) -> dict[str, Any]:
    return for_r(output.model_output(**options))


def write_activations(
    x: dict[str, np.ndarray], labelled: dict[str, Any] | None, **options: Any
) -> None:
    values = {name: with_padding(value) for name, value in x.items()}
    io.write_activations(from_r(values, labelled), **options)


def hook_patch(values: Nested, labelled: dict[str, Any] | None, **options: Any) -> Edit:
    return patching.hook_patch(values=from_r(values, labelled) if labelled else values, **options)


def axes(x: object) -> Any:
    return axes_for_r(labels.axes(x))


def token_table(x: object) -> dict[str, Any]:
    columns, names = labels.named_token_columns(x)
    return as_vectors({"token_columns": columns, "row_names": names})


def _statistics(hook: object) -> Any:
    """Return the `Statistics` that a fastai callback holds, or else the hook itself."""
    return getattr(hook, "statistics", hook)


def stats_table(hook: object) -> dict[str, Any]:
    stats = _statistics(hook)
    rows = stats.rows()
    names = ["step", "layer", "mean", "sd", "near_zero", "nonfinite"]
    if stats.grad:
        names.append("grad_norm")
    edges, counts = stats.hist_edges, None
    if edges:
        counts = np.array([row.hist for row in rows]).reshape(len(rows), len(edges) - 1)
    columns = {name: Column([getattr(row, name) for row in rows]) for name in names}
    return {"values": columns, "edges": as_vectors(edges), "counts": counts}


def stats_findings(hook: object) -> dict[str, Any]:
    return for_r(_statistics(hook).summary())


def run_batches(**options: Any) -> dict[str, Column]:
    history = runner.run_batches(**options)
    names = dict.fromkeys(name for row in history for name in row)
    return {name: Column([row.get(name) for row in history]) for name in names}


def attribution(**options: Any) -> dict[str, Any]:
    result = attribution_of(**options)
    by_argument = result if isinstance(result, dict) else {"x": result}
    return {name: for_r(cells) for name, cells in by_argument.items()}


def named_parameters(**options: Any) -> dict[str, Tensor]:
    return dict(parameters.named_parameters(**options))


def snapshot_rows(held: snapshot.Snapshot) -> dict[str, Any]:
    return for_r(held.rows())


def snapshot_diff(held: snapshot.Snapshot, **options: Any) -> dict[str, Any]:
    return for_r(held.diff(**options))
