"""What a reader needs in order to get the same model and software again."""

import platform
import sys
from typing import Any

from ...hooks.lifetime import active_edits
from ...hub.config import timm_config, transformers_config
from ...hub.load import ORIGIN
from ...modules.models import Placement, as_module, type_name, unwrap
from .identity import model_digest, precision_name

_LIBRARIES = ("torch", "numpy", "torchvision", "timm", "transformers", "tokenizers", "fastai")


def _checkpoint(model: Any) -> dict[str, Any]:
    """A model that others loaded is known only by its configuration, whatever its weights."""
    if noted := vars(model).get(ORIGIN):
        weights = "" if noted["pretrained"] else " (with new random weights)"
        return {"Checkpoint": noted["name"] + weights, "Revision": noted["revision"] or "unknown"}
    config = transformers_config(model)
    name = getattr(config, "name_or_path", None) or (timm_config(model) or {}).get("hf_hub_id")
    return {
        "Checkpoint": f"{name} (by its configuration)" if name else "none recorded",
        "Revision": getattr(config, "_commit_hash", None),
    }


def provenance(model: Any) -> dict[str, str]:
    module = unwrap(as_module(model))
    types = {p.dtype for p in module.parameters() if p.is_floating_point()}
    device = Placement(module).device
    edits = (f"{edit._kind} at {', '.join(edit.layers)}" for edit in active_edits(module))
    found = {
        "Model": f"{type_name(module)}, from {type(module).__module__.partition('.')[0]}",
        **_checkpoint(module),
        "Hash of layers and weights": device.type != "meta" and model_digest(module),
        "Precision": ", ".join(sorted(map(precision_name, types))),
        "Device": str(device),
        "Edits": "; ".join(edits),
    }
    return {item: value for item, value in found.items() if value}


def versions() -> dict[str, str]:
    loaded = {name: sys.modules[name] for name in (*_LIBRARIES, "PIL") if name in sys.modules}
    found = {name.replace("PIL", "pillow"): str(own.__version__) for name, own in loaded.items()}
    return {"Python": platform.python_version(), **found}
