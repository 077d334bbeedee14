"""Look inside PyTorch and fastai models.

What you get back is what the layer computed, and your model is as you left it. The public
interface is `__all__`, plus `HookCallback` and `ActivationStats`, which import fastai when they
are first used. The subpackages are internal.
"""

import importlib
from typing import Any

from .core.errors import TorchhooksError, TorchhooksWarning
from .core.layers import find_layers
from .core.tensors import to_array, to_tensor
from .gradients.cam import grad_cam
from .gradients.layer import layer_gradients
from .gradients.per_sample import per_sample_grads, per_sample_norms
from .gradients.rules import register_per_sample_rule
from .hooks.edits import hook_ablate, hook_edit, hook_patch
from .hooks.events import register_hook
from .hooks.hook import Hook, Hooks, hook_output, hook_outputs
from .hooks.lifetime import (
    list_hooks,
    pause_hooks,
    remove_hooks,
    reset_hooks,
    resume_hooks,
)
from .hooks.reading import activations
from .hub.load import class_names, load_model
from .record.extract import extract_activations
from .record.recorder import Recorder, n_samples
from .record.stats import hook_stats
from .record.store_io import read_activations, write_activations
from .run.loop import run_model
from .run.runner import Runner, run_batches
from .state.devices import device, switch_device
from .state.freezing import freeze, unfreeze
from .state.parameters import bias_parameters, named_parameters, weight_parameters
from .state.snapshot import (
    Snapshot,
    snapshot_add,
    snapshot_diff,
    snapshot_load,
    snapshot_pop,
    snapshot_restore,
    snapshot_save,
)
from .summary.info import count_activations, count_macs, layer_info
from .summary.params import count_params, has_params, total_params
from .summary.sizes import dummy_eval, model_sizes, num_features_model

__version__ = "0.1.1"

__all__ = [
    "Hook",
    "Hooks",
    "Recorder",
    "Runner",
    "Snapshot",
    "TorchhooksError",
    "TorchhooksWarning",
    "activations",
    "bias_parameters",
    "class_names",
    "count_activations",
    "count_macs",
    "count_params",
    "device",
    "dummy_eval",
    "extract_activations",
    "find_layers",
    "freeze",
    "grad_cam",
    "has_params",
    "hook_ablate",
    "hook_edit",
    "hook_output",
    "hook_outputs",
    "hook_patch",
    "hook_stats",
    "layer_gradients",
    "layer_info",
    "list_hooks",
    "load_model",
    "model_sizes",
    "n_samples",
    "named_parameters",
    "num_features_model",
    "pause_hooks",
    "per_sample_grads",
    "per_sample_norms",
    "read_activations",
    "register_hook",
    "register_per_sample_rule",
    "remove_hooks",
    "reset_hooks",
    "resume_hooks",
    "run_batches",
    "run_model",
    "snapshot_add",
    "snapshot_diff",
    "snapshot_load",
    "snapshot_pop",
    "snapshot_restore",
    "snapshot_save",
    "switch_device",
    "to_array",
    "to_tensor",
    "total_params",
    "unfreeze",
    "weight_parameters",
    "write_activations",
]


def __getattr__(name: str) -> Any:
    if name in ("HookCallback", "ActivationStats"):
        return getattr(importlib.import_module(".callbacks", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
