"""The calls whose arguments or results need another shape for R. Others go straight through."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analyses.activations import extract
from ..analyses.activations import labels as about
from ..analyses.activations import provenance as origins
from ..analyses.attention import maps, parts, rollout
from ..analyses.explain import class_maps as cam
from ..analyses.explain.attribution import attribution as attribution_of
from ..analyses.gradients import layer
from ..analyses.gradients import per_sample as grads
from ..analyses.language import direct_parts as direct
from ..analyses.language import generate, lens, sweep
from ..analyses.language.surprisal import Surprisal
from ..analyses.language.surprisal import surprisal as surprisal_of
from ..analyses.summary import graph, info, ops, params
from ..analyses.summary.drawing import Box
from ..analyses.summary.model_facts import model_facts as facts_of
from ..analyses.summary.table import COUNTS
from ..analyses.training import runner
from ..analyses.training.diagnose import Finding
from ..hooks import lifetime, patching, reading
from ..hooks.hook import Hook, Hooks
from ..hooks.watcher import state_of
from ..hub import config
from ..inputs import described, files
from ..inputs import model_input as shown
from ..inspection.facts import Fact
from ..modules.layers import ROOT
from ..run import output
from ..state import parameters, snapshot
from ..store import io
from ..utils.errors import ArgumentError
from ..utils.nested import children, map_leaves, tensor_paths
from ..utils.packages import require
from ..utils.tensors import shape_of
from ..values import selection
from ..values.address import parse
from ..values.results import Activations
from . import arithmetic, comparing, factors, labels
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
    return labels.for_r(found) | {"steps": Column(found.steps), "previews": found.previews}


def first_rows(**options: Any) -> dict[str, Any]:
    found = shown.first_rows(**options)
    return found | {"steps": Column(found["steps"])}


def _table(rows: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    shapes = [None if row.shape is None else torch.Size(row.shape) for row in rows]
    return columns(rows, names) | {"shape": shapes}


def find_ops(**options: Any) -> dict[str, Any]:
    return _table(ops.find_ops(**options), ("layer", "op"))


def transformer_parts(**options: Any) -> dict[str, Any]:
    return columns(parts.transformer_parts(**options), parts.Part._fields)


def _edges(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Column]:
    return {"from": Column([a for a, _ in pairs]), "to": Column([b for _, b in pairs])}


def model_graph(**options: Any) -> dict[str, Any]:
    found = graph.model_graph(**options)
    boxes, links, depth = found.drawing
    return {
        "nodes": _table(found.nodes, ("layer", "kind", "type", "depth")),
        "edges": _edges(found.edges),
        "drawing": {"boxes": columns(boxes, Box._fields), "links": _edges(links), "depth": depth},
    }


def attention_maps(**options: Any) -> dict[str, Any]:
    found = maps.attention_maps(**options)
    about: dict[str, Any] = {
        "sides": {name: Column(own) for name, own in found.sides.items()},
        "patches": found.patches,
        "images": found.images,
        "decoder_tokens": [Column(own) for own in found.decoder_tokens or ()] or None,
    }
    return labels.for_r(found) | about


def attention_rollout(patterns: dict[str, np.ndarray], sides: dict[str, Any] | None) -> Tensor:
    given = maps.AttentionMaps({name: with_padding(own) for name, own in patterns.items()})
    given.sides = sides or {}
    return rollout.attention_rollout(given)


def surprisal(**options: Any) -> dict[str, Any]:
    found = surprisal_of(**options)
    return columns(found, Surprisal._fields) | {"scoring": found.scoring}


def model_facts(**options: Any) -> dict[str, Any]:
    return columns(facts_of(**options), Fact._fields)


def logit_lens(**options: Any) -> dict[str, Any]:
    return columns(lens.logit_lens(**options), lens.Prediction._fields)


def logit_attribution(**options: Any) -> dict[str, Any]:
    return columns(direct.logit_attribution(**options), direct.Contribution._fields)


def patch_sweep(**options: Any) -> dict[str, Any]:
    found = sweep.patch_sweep(**options)
    return {
        "rows": {name: Column([line[name] for line in found]) for name in found[0]},
        "score": found.score,
        "source_score": found.source_score,
        "tokens": found.tokens and Column(found.tokens),
    }


def generate_text(**options: Any) -> dict[str, Any]:
    found = generate.generate_text(**options)
    return {"texts": Column(found), "names": found.row_names and Column(found.row_names)}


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


def list_hooks(model: Any) -> dict[str, Any]:
    return columns(lifetime.list_hooks(model), lifetime.HookInfo._fields)


def layer_info(model: Any, args: list[Any], inputs: Any, input_size: Any) -> dict[str, Any]:
    table = info.layer_info(model, *args, input_size=input_size, **(inputs or {}))
    rows = columns(table, ("layer", "call", "type", "depth", "leaf", *COUNTS, "output_bytes"))
    for name in ("input_shape", "output_shape"):
        shapes = [getattr(row, name) for row in table]
        rows[name] = [None if shape is None else torch.Size(shape) for shape in shapes]
    rows["other_shapes"] = [list(map(torch.Size, row.other_shapes)) for row in table]
    return {"rows": rows, "totals": table.totals}


def activations(x: Any) -> dict[str, Any]:
    """A `Hook` whose layer ran once is `lone`."""
    if not isinstance(x, Hook):
        found = reading.activations(x)
        if isinstance(x, Hooks):
            found.patch_grids = reading.patch_grids(x)
        return labels.for_r(found)
    held = reading.captured(x)
    if x.name in held and not held.row_names:  # then nothing needs its axes
        return {"values": held, "lone": True}
    return labels.for_r(held) | {"lone": x.name in held}


def run_model(**options: Any) -> dict[str, Any]:
    return labels.for_r(output.model_output(**options))


def extract_activations(**options: Any) -> dict[str, Any] | None:
    result = extract.extract_activations(**options)
    return labels.for_r(result) if isinstance(result, Activations) else None


def read_activations(**options: Any) -> dict[str, Any]:
    return labels.for_r(io.read_activations(**options))


def layer_gradients(**options: Any) -> dict[str, Any]:
    return labels.for_r(layer.layer_gradients(**options))


def per_sample_grads(**options: Any) -> dict[str, Any]:
    return labels.for_r(grads.per_sample_grads(**options))


def write_activations(x: dict[str, np.ndarray], labelled: Any, **options: Any) -> None:
    values = {name: with_padding(value) for name, value in x.items()}
    io.write_activations(labels.from_r(values, labelled), **options)


def hook_patch(values: Any, labelled: Any, **options: Any) -> Any:
    return patching.hook_patch(
        values=labels.from_r(values, labelled) if labelled else values, **options
    )


def axes(x: Any) -> Any:
    return labels.axes_for_r(about.axes(x))


def token_table(x: Any) -> dict[str, Any]:
    found, names = about.named_token_columns(x)
    return {"tokens": labels.tokens_for_r(found), "row_names": names and Column(names)}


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


def run_batches(**options: Any) -> dict[str, Column]:
    history = runner.run_batches(**options)
    names = dict.fromkeys(name for row in history for name in row)
    return {name: Column([row.get(name) for row in history]) for name in names}


def grad_cam(**options: Any) -> dict[str, Any]:
    heat: Any = cam.grad_cam(**options)
    listed = {name: getattr(heat, name) for name in ("target", "label", "negative", "row_names")}
    return {"maps": heat, "image": heat.image} | {n: v and Column(v) for n, v in listed.items()}


def _attribution(found: Any) -> dict[str, Any]:
    about = dict(vars(found))
    for name in ("target", "label", "row_names", "columns"):
        about[name] = about[name] and Column(about[name])
    tokens, axes = about.pop("token_columns"), labels.axes_for_r(about.pop("axis_names"))
    return about | {"values": found, "axes": axes, "tokens": tokens and labels.tokens_for_r(tokens)}


def attribution(**options: Any) -> dict[str, Any]:
    found = attribution_of(**options)
    by_argument = found if isinstance(found, dict) else {"x": found}
    return {name: _attribution(own) for name, own in by_argument.items()}


def per_sample_norms(**options: Any) -> dict[str, Any]:
    norms: Any = grads.per_sample_norms(**options)
    found = Activations({ROOT: norms})
    vars(found).update({n: getattr(norms, n, None) for n in ("row_names", "token_columns")})
    found.axis_names = norms.axis_names
    return labels.for_r(found) | {"params": Column(norms.params)}


def named_parameters(**options: Any) -> dict[str, Tensor]:
    return dict(parameters.named_parameters(**options))


def snapshot_rows(held: snapshot.Snapshot) -> dict[str, Any]:
    return columns(held.rows(), snapshot.SnapshotRow._fields)


def snapshot_diff(held: snapshot.Snapshot, **options: Any) -> dict[str, Any]:
    return columns(held.diff(**options), snapshot.Change._fields)
