"""Look inside PyTorch and fastai models.

What you get back is what the layer computed, and your model is as you left it. The public
interface is `__all__`, plus `HookCallback` and `ActivationStats`, which import fastai when they
are first used. The subpackages are internal.

The examples take `torch`, `nn` and this package's names as imported, and these as given:

    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    x, y = torch.randn(20, 4), torch.randint(3, (20,))
    resnet, gpt2 = load_model("timm/resnet18.a1_in1k"), load_model("distilbert/distilgpt2")
    photos = ["cat.png", "coffee.png", "rocket.jpg", "astronaut.png"]
"""

import importlib
from typing import Any

from .attention.blocks import transformer_parts
from .attention.maps import attention_maps
from .attention.rollout import attention_rollout
from .compare.distances import rdm
from .compare.probe import probe_layers
from .compare.similarity import compare_layers
from .compare.top import top_rows
from .core.errors import (
    ArgumentError,
    CaptureError,
    InputError,
    LayerError,
    MissingPackageError,
    ModelError,
    ShapeError,
    SizeError,
    StateError,
    StoreError,
    TorchhooksError,
    TorchhooksWarning,
)
from .core.layers import ByLayer
from .core.seed import set_seed
from .core.tensors import to_array, to_tensor
from .explain.attribution import attribution
from .explain.cam import grad_cam
from .gradients.layer import layer_gradients
from .hooks.ablation import hook_ablate
from .hooks.edits import hook_edit
from .hooks.events import register_hook
from .hooks.hook import Hook, Hooks, hook_output, hook_outputs
from .hooks.lifetime import (
    HookInfo,
    list_hooks,
    pause_hooks,
    remove_hooks,
    reset_hooks,
    resume_hooks,
)
from .hooks.patching import hook_patch
from .hooks.reading import activations
from .hooks.steering import hook_steer
from .hub.config import class_names
from .hub.load import load_model
from .inputs.described import as_images, as_sounds, as_texts
from .inputs.shown import model_input
from .language.direct import logit_attribution
from .language.generate import generate_text
from .language.lens import logit_lens
from .language.model_facts import model_facts, set_model_facts
from .language.surprisal import surprisal
from .language.sweep import patch_sweep
from .moved import register_old_paths
from .per_sample.grads import per_sample_grads, per_sample_norms
from .per_sample.rules import register_per_sample_rule
from .record.about import axes, token_table
from .record.extract import extract_activations
from .record.recorder import Recorder, n_samples
from .run.output import run_model
from .run.runner import Runner, run_batches
from .run.targets import versus
from .state.devices import device, switch_device
from .state.freezing import freeze, unfreeze
from .state.parameters import bias_parameters, named_parameters, weight_parameters
from .state.snapshot import (
    Change,
    Snapshot,
    SnapshotRow,
    snapshot_add,
    snapshot_diff,
    snapshot_load,
    snapshot_pop,
    snapshot_restore,
    snapshot_save,
)
from .stats.diagnose import Finding, StatsRow
from .stats.statistics import hook_stats
from .store.io import read_activations, write_activations
from .summary.graph import model_graph
from .summary.info import count_activations, count_macs, layer_info
from .summary.ops import find_ops
from .summary.params import TotalParams, count_params, has_params, total_params
from .summary.sizes import dummy_eval, model_sizes, num_features_model
from .summary.table import LayerRow, LayerTable
from .values.facts import Fact
from .values.result import Activations
from .values.selection import find_layers
from .values.tokens import Token

__version__ = "0.5.0"

register_old_paths()

__all__ = [
    "Activations",
    "ArgumentError",
    "ByLayer",
    "CaptureError",
    "Change",
    "Fact",
    "Finding",
    "Hook",
    "HookInfo",
    "Hooks",
    "InputError",
    "LayerError",
    "LayerRow",
    "LayerTable",
    "MissingPackageError",
    "ModelError",
    "Recorder",
    "Runner",
    "ShapeError",
    "SizeError",
    "Snapshot",
    "SnapshotRow",
    "StateError",
    "StatsRow",
    "StoreError",
    "Token",
    "TorchhooksError",
    "TorchhooksWarning",
    "TotalParams",
    "activations",
    "as_images",
    "as_sounds",
    "as_texts",
    "attention_maps",
    "attention_rollout",
    "attribution",
    "axes",
    "bias_parameters",
    "class_names",
    "compare_layers",
    "count_activations",
    "count_macs",
    "count_params",
    "device",
    "dummy_eval",
    "extract_activations",
    "find_layers",
    "find_ops",
    "freeze",
    "generate_text",
    "grad_cam",
    "has_params",
    "hook_ablate",
    "hook_edit",
    "hook_output",
    "hook_outputs",
    "hook_patch",
    "hook_stats",
    "hook_steer",
    "layer_gradients",
    "layer_info",
    "list_hooks",
    "load_model",
    "logit_attribution",
    "logit_lens",
    "model_facts",
    "model_graph",
    "model_input",
    "model_sizes",
    "n_samples",
    "named_parameters",
    "num_features_model",
    "patch_sweep",
    "pause_hooks",
    "per_sample_grads",
    "per_sample_norms",
    "probe_layers",
    "rdm",
    "read_activations",
    "register_hook",
    "register_per_sample_rule",
    "remove_hooks",
    "reset_hooks",
    "resume_hooks",
    "run_batches",
    "run_model",
    "set_model_facts",
    "set_seed",
    "snapshot_add",
    "snapshot_diff",
    "snapshot_load",
    "snapshot_pop",
    "snapshot_restore",
    "snapshot_save",
    "surprisal",
    "switch_device",
    "to_array",
    "to_tensor",
    "token_table",
    "top_rows",
    "total_params",
    "transformer_parts",
    "unfreeze",
    "versus",
    "weight_parameters",
    "write_activations",
]


def __getattr__(name: str) -> Any:
    if name in ("HookCallback", "ActivationStats"):
        return getattr(importlib.import_module(".callbacks", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
