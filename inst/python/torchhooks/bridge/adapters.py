"""The calls whose arguments or results need another shape for R. Others go straight through."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ArgumentError, require
from ..core.layers import find_layers as _find_layers
from ..core.nested import children, tensor_paths
from ..core.tensors import shape_of
from ..gradients import cam, per_sample
from ..hooks import lifetime
from ..hooks.hook import Hook, Hooks
from ..hooks.reading import latest_calls
from ..hooks.watcher import state_of
from ..hub import load
from ..record import extract, store_io
from ..record.diagnose import Finding
from ..record.result import Activations
from ..run import losses, runner
from ..state import parameters, snapshot
from ..summary import info
from ..summary.table import COUNTS
from .arrays import with_padding
from .encode import Column, columns
from .functions import RFunction


def as_data(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray) and children(value) is None:
        raise ArgumentError(f"Expected a tensor, not {type(value).__name__}.")
    return value


def wrap_function(guarded: Any, parameters: list[str]) -> RFunction:
    return RFunction(guarded, parameters)


def attribute(obj: Any, name: str) -> Any:
    return getattr(obj, name)


def method(obj: Any, name: str, *args: Any) -> Any:
    return getattr(obj, name)(*args)


def data_frame(frame: dict[str, Any]) -> Any:
    """For a Learner, which prepares a table itself by its columns' names."""
    return require("pandas").DataFrame(frame)


factor = losses.Factor


def status(hook: Any) -> dict[str, Any]:
    return {"layers": Column(hook.layers), "state": state_of(hook)}


def held_shapes(hooks: Hook | Hooks) -> dict[str, Any]:
    """The shapes of the tensors that each call left."""
    results = latest_calls(hooks)
    return {n: [torch.Size(shape_of(t)) for _, t in tensor_paths(v)] for n, v in results.items()}


def find_layers(*args: Any, **kwargs: Any) -> Column:
    return Column(_find_layers(*args, **kwargs))


def class_names(model: Any) -> Column | None:
    labels = load.class_names(model)
    return None if labels is None else Column(labels)


check_usable = lifetime.check_usable


def list_hooks(model: Any) -> dict[str, Any]:
    return columns(lifetime.list_hooks(model), lifetime.HookInfo._fields)


def layer_info(model: Any, args: list[Any], inputs: Any, input_size: Any) -> dict[str, Any]:
    table = info.layer_info(model, *args, input_size=input_size, **(inputs or {}))
    rows = columns(table, ("layer", "call", "type", "depth", "leaf", *COUNTS, "output_bytes"))
    for name in ("input_shape", "output_shape"):
        shapes = [getattr(row, name) for row in table]
        rows[name] = [None if shape is None else torch.Size(shape) for shape in shapes]
    return {"rows": rows, "totals": table.totals}


def _labelled(result: Activations) -> dict[str, Any]:
    return {
        "values": result,
        "row_names": result.row_names and Column(result.row_names),
        "tokens": result.tokens and [Column(tokens) for tokens in result.tokens],
    }


def extract_activations(*args: Any, **kwargs: Any) -> dict[str, Any] | None:
    result = extract.extract_activations(*args, **kwargs)
    return _labelled(result) if isinstance(result, Activations) else None


def read_activations(*args: Any) -> dict[str, Any]:
    return _labelled(store_io.read_activations(*args))


def write_activations(x: dict[str, np.ndarray], path: str, row_names: Any) -> None:
    store_io.write_activations({n: with_padding(value) for n, value in x.items()}, path, row_names)


def _statistics(hook: Any) -> Any:
    return getattr(hook, "statistics", hook)


def stats_table(hook: Any) -> dict[str, Any]:
    stats = _statistics(hook)
    rows = stats.rows()
    names = ["step", "layer", "mean", "sd", "near_zero", "nonfinite"] + ["grad_norm"] * stats.grad
    edges = stats.hist_edges
    counts = edges and np.array([row.hist for row in rows]).reshape(len(rows), len(edges) - 1)
    return {"rows": columns(rows, names), "edges": edges and Column(edges), "counts": counts}


def stats_findings(hook: Any) -> dict[str, Any]:
    return columns(_statistics(hook).summary(), Finding._fields)


def run_batches(*args: Any) -> dict[str, Column]:
    history = runner.run_batches(*args)
    names = dict.fromkeys(name for row in history for name in row)
    return {name: Column([row.get(name) for row in history]) for name in names}


def grad_cam(*args: Any) -> dict[str, Any]:
    maps: Any = cam.grad_cam(*args)
    target, label = (value and Column(value) for value in (maps.target, maps.label))
    return {"maps": maps, "image": maps.image, "target": target, "label": label}


def per_sample_norms(*args: Any) -> dict[str, Any]:
    norms: Any = per_sample.per_sample_norms(*args)
    return {"norms": norms, "params": Column(norms.params)}


def named_parameters(*args: Any) -> dict[str, Tensor]:
    return dict(parameters.named_parameters(*args))


def snapshot_rows(held: snapshot.Snapshot) -> dict[str, Any]:
    return columns(held.rows(), snapshot.SnapshotRow._fields)


def snapshot_diff(*args: Any) -> dict[str, Any]:
    return columns(snapshot.snapshot_diff(*args), snapshot.Change._fields)
