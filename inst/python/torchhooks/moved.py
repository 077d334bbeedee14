"""The paths by which pickles of earlier versions name classes that now live elsewhere."""

import importlib
import sys
from types import ModuleType

from .values.results import Activations, Table

_MOVED = {
    "attention.blocks": "analyses.attention.parts",
    "core.errors": "utils.errors",
    "core.layers": "modules.layers",
    "language.sweep": "analyses.circuits.sweep",
    "language.direct": "analyses.language.direct_parts",
    "inputs.shown": "inputs.model_input",
    "record.diagnose": "analyses.training.diagnose",
    "record.moments": "analyses.training.moments",
    "record.recorder": "analyses.activations.recorder",
    "record.result": "values.results",
    "record.rows": "run.row_reader",
    "record.stats": "analyses.training.statistics",
    "run.runner": "analyses.training.runner",
    "values.keyed_rows": "utils.rows",
    "values.masks": "values.positions",
    "values.result": "values.results",
    "values.sinks": "run.results",
    **{
        f"stats.{name}": f"analyses.training.{name}"
        for name in ("diagnose", "moments", "statistics")
    },
    **{
        path: f"analyses.{path}"
        for path in (
            *("attention.maps", "compare.distances", "compare.probe", "compare.top"),
            *("language.generate", "language.lens", "language.surprisal"),
            *("summary.drawing", "summary.graph", "summary.ops", "summary.params", "summary.table"),
        )
    },
}
# Results that once had a class of their own.
_MERGED = {
    **dict.fromkeys(("AttentionMaps", "Distances", "ModelInput"), Activations),
    **dict.fromkeys(("Generated", "Probes", "Sweep", "TopRows"), Table),
}


def register_old_paths() -> None:
    """Put a module under each old path, with the classes that a pickle looks for there."""
    for old, new in _MOVED.items():
        package = f"{__package__}.{old.partition('.')[0]}"
        sys.modules.setdefault(package, ModuleType(package))
        stand_in = ModuleType(f"{__package__}.{old}")
        members = vars(importlib.import_module(f".{new}", __package__))
        vars(stand_in).update({n: v for n, v in members.items() if n[:2] != "__"}, **_MERGED)
        sys.modules[stand_in.__name__] = stand_in
