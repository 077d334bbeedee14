"""The calls whose arguments or results need another shape for R. Others go straight through."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analyses.activations import labels as about
from ..analyses.activations import provenance as origins
from ..analyses.attention import rollout
from ..analyses.explain.attribution import attribution as attribution_of
from ..analyses.summary import graph, info, params
from ..analyses.summary.drawing import Box
from ..analyses.training import runner
from ..hooks import lifetime, patching, reading
from ..hooks.hook import Hook, Hooks
from ..hooks.watcher import state_of
from ..hub import config
from ..inputs import described, files
from ..inputs import model_input as shown
from ..run import output
from ..state import parameters, snapshot
from ..store import io
from ..utils.errors import ArgumentError
from ..utils.nested import children, map_leaves, tensor_paths
from ..utils.packages import require
from ..utils.tensors import shape_of
from ..values import selection
from ..values.address import parse
from ..values.results import Activations, Table, with_labels
from . import arithmetic, comparing, factors
from .arrays import with_padding
from .encode import Column
from .functions import RFunction
from .results import as_vectors, axes_for_r, columns_for_r, for_r, from_r


def as_data(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray) and children(value) is None:
        raise ArgumentError(f"Expected a tensor, not {type(value).__name__}.")
    return value


def wrap_function(guarded: Any, parameters: list[str]) -> RFunction:
    return RFunction(guarded, parameters)


def attribute(obj: Any, name: str) -> Any:
    return getattr(obj, name)


def method(obj: Any, name: str, args: Sequence[Any] = ()) -> Any:
    return getattr(obj, name)(*args)


def data_frame(frame: dict[str, Any]) -> Any:
    """For a Learner, which prepares a table itself by its columns' names."""
    return require("pandas").DataFrame(frame)


factor = factors.factor
provenance, versions = origins.provenance, origins.versions
compare_layers, rdm, probe_layers = comparing.compare_layers, comparing.rdm, comparing.probe_layers
top_rows, thumbnails = comparing.top_rows, comparing.thumbnails
tensor_function, operand = arithmetic.tensor_function, arithmetic.operand
check_operands, shape = arithmetic.check_operands, arithmetic.shape


def list_files(paths: list[str], names: list[str] | None, kind: str) -> dict[str, Column]:
    found, found_names = files.listed_files(paths, names, kind)
    return {"paths": Column(found), "names": Column(found_names)}


def described_input(kind: str, x: Any, names: list[str] | None, **settings: Any) -> Any:
    """R's names need not be unique, so they cannot come as a mapping's keys."""
    found = getattr(described, f"as_{kind}")(x, **settings)
    found.names = names or None
    return found


def model_input(**options: Any) -> dict[str, Any]:
    found = shown.model_input(**options)
    found.axis_names = map_leaves(about.rows_first_in, dict(found))
    return for_r(found)


def first_rows(**options: Any) -> dict[str, Any]:
    found = shown.first_rows(**options)
    return found | {"steps": Column(found["steps"])}


def _edges(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Column]:
    return {"from": Column([a for a, _ in pairs]), "to": Column([b for _, b in pairs])}


def model_graph(**options: Any) -> dict[str, Any]:
    found = graph.model_graph(**options)
    boxes, links, depth = found.drawing
    return {
        "nodes": columns_for_r(found.nodes),
        "edges": _edges(found.edges),
        "drawing": {
            "boxes": columns_for_r(Table(boxes, Box)),
            "links": _edges(links),
            "depth": depth,
        },
    }


def attention_rollout(patterns: dict[str, np.ndarray], sides: dict[str, Any] | None) -> Tensor:
    maps = Activations({name: with_padding(pattern) for name, pattern in patterns.items()})
    return rollout.attention_rollout(with_labels(maps, sides=sides))


def model_heading(model: Any) -> str:
    return params.heading(model)


def status(hook: Any) -> dict[str, Any]:
    return {"layers": Column(hook.layers), "state": state_of(hook)}


def held_shapes(hooks: Hook | Hooks) -> dict[str, Any]:
    """The shapes of the tensors that each call left, and the hooks that hold nothing."""
    results = reading.latest_calls(hooks)
    shapes = {
        n: [torch.Size(shape_of(t)) for _, t in tensor_paths(r.value)] for n, r in results.items()
    }
    hooked = dict.fromkeys(hooks.layers)
    heard = {*results, *(str(parse(name, hooked.__contains__).site) for name in results)}
    return {"shapes": shapes, "silent": Column([name for name in hooked if name not in heard])}


def find_layers(**options: Any) -> Column:
    return Column(selection.find_layers(**options))


def class_names(model: Any) -> Column | None:
    labels = config.class_names(model)
    return None if labels is None else Column(labels)


check_usable, remove_quietly = lifetime.check_usable, lifetime.remove_quietly


def layer_info(model: Any, args: list[Any], inputs: Any, input_size: Any) -> dict[str, Any]:
    table = info.layer_info(model, *args, input_size=input_size, **(inputs or {}))
    return for_r(table) | {"totals": table.totals}


def activations(x: Any) -> dict[str, Any]:
    """A `Hook` whose layer ran once is `lone`."""
    if not isinstance(x, Hook):
        found = reading.activations(x)
        if isinstance(x, Hooks):
            found.patch_grids = reading.patch_grids(x) or None
        return for_r(found)
    held = reading.captured(x)
    if x.name in held and not held.row_names:  # then nothing needs its axes
        return {"values": held, "lone": True}
    return for_r(held) | {"lone": x.name in held}


def run_model(**options: Any) -> dict[str, Any]:
    return for_r(output.model_output(**options))


def write_activations(x: dict[str, np.ndarray], labelled: Any, **options: Any) -> None:
    values = {name: with_padding(value) for name, value in x.items()}
    io.write_activations(from_r(values, labelled), **options)


def hook_patch(values: Any, labelled: Any, **options: Any) -> Any:
    return patching.hook_patch(values=from_r(values, labelled) if labelled else values, **options)


def axes(x: Any) -> Any:
    return axes_for_r(about.axes(x))


def token_table(x: Any) -> dict[str, Any]:
    found, names = about.named_token_columns(x)
    return as_vectors({"token_columns": found, "row_names": names})


def _statistics(hook: Any) -> Any:
    return getattr(hook, "statistics", hook)


def stats_table(hook: Any) -> dict[str, Any]:
    stats = _statistics(hook)
    rows = stats.rows()
    names = ["step", "layer", "mean", "sd", "near_zero", "nonfinite"] + ["grad_norm"] * stats.grad
    edges = stats.hist_edges
    counts = edges and np.array([row.hist for row in rows]).reshape(len(rows), len(edges) - 1)
    columns = {name: Column([getattr(row, name) for row in rows]) for name in names}
    return {"values": columns, "edges": as_vectors(edges), "counts": counts}


def stats_findings(hook: Any) -> dict[str, Any]:
    return for_r(_statistics(hook).summary())


def run_batches(**options: Any) -> dict[str, Column]:
    history = runner.run_batches(**options)
    names = dict.fromkeys(name for row in history for name in row)
    return {name: Column([row.get(name) for row in history]) for name in names}


def attribution(**options: Any) -> dict[str, Any]:
    found = attribution_of(**options)
    by_argument = found if isinstance(found, dict) else {"x": found}
    return {name: for_r(own) for name, own in by_argument.items()}


def named_parameters(**options: Any) -> dict[str, Tensor]:
    return dict(parameters.named_parameters(**options))


def snapshot_rows(held: snapshot.Snapshot) -> dict[str, Any]:
    return for_r(held.rows())


def snapshot_diff(held: snapshot.Snapshot, **options: Any) -> dict[str, Any]:
    return for_r(held.diff(**options))
