"""The paths by which pickles of earlier versions name classes that now live elsewhere."""

import importlib
import sys

_MOVED = {
    "record.result": "values.result",
    "record.stats": "stats.statistics",
    "record.moments": "stats.moments",
    "record.diagnose": "stats.diagnose",
}


def register_old_paths() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f".{new}", __package__)
