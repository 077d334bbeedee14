"""The facts that a reader needs in order to get the same model and software again."""

import platform
import sys
from pathlib import PurePath
from typing import Any

from torch import nn

from ...hooks.lifetime import active_edits
from ...hub.config import timm_config, transformers_config
from ...hub.load import ORIGIN
from ...modules.models import Placement, as_module, type_name, unwrap
from ...utils.types import Model
from .identity import model_digest, precision_name

_LIBRARIES = ("torch", "numpy", "torchvision", "timm", "transformers", "tokenizers", "fastai")


def _checkpoint(model: nn.Module) -> dict[str, Any]:
    """Return the name and the revision of the checkpoint that a model came from.

    One that `load_model` did not load is known only by its configuration, whatever its weights.
    """
    if origin := vars(model).get(ORIGIN):
        weights = "" if origin["pretrained"] else " (with new random weights)"
        return {"Checkpoint": origin["name"] + weights, "Revision": origin["revision"] or "unknown"}
    config = transformers_config(model)
    name = getattr(config, "name_or_path", None) or (timm_config(model) or {}).get("hf_hub_id")
    return {
        "Checkpoint": f"{name} (by its configuration)" if name else "none recorded",
        "Revision": getattr(config, "_commit_hash", None),
    }


def model_name(model: Model) -> str | None:
    """Return a short name for a plot, if `load_model` loaded the model."""
    if not (origin := vars(unwrap(as_module(model))).get(ORIGIN)):
        return None
    return PurePath(origin["name"]).name + ("" if origin["pretrained"] else ", untrained")


def provenance(model: Model) -> dict[str, str]:
    """Describe a model's origin, weights, device and edits, leaving out what does not apply."""
    module = unwrap(as_module(model))
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()}
    device = Placement(module).device
    edits = (f"{edit._kind} at {', '.join(edit.layers)}" for edit in active_edits(module))
    items = {
        "Model": f"{type_name(module)}, from {type(module).__module__.partition('.')[0]}",
        **_checkpoint(module),
        "Hash of layers and weights": None if device.type == "meta" else model_digest(module),
        "Precision": ", ".join(sorted(map(precision_name, dtypes))),
        "Device": str(device),
        "Edits": "; ".join(edits),
    }
    return {item: value for item, value in items.items() if value}


def versions() -> dict[str, str]:
    """Return the versions of Python and of the relevant libraries that have been imported."""
    loaded = {name: sys.modules[name] for name in (*_LIBRARIES, "PIL") if name in sys.modules}
    libraries = {name.replace("PIL", "pillow"): str(loaded[name].__version__) for name in loaded}
    return {"Python": platform.python_version(), **libraries}
