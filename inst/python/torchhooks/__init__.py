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

from .analyses.activations.extract import extract_activations
from .analyses.activations.labels import axes, token_table
from .analyses.activations.recorder import Recorder, n_samples
from .analyses.attention.maps import attention_maps
from .analyses.attention.parts import Part, transformer_parts
from .analyses.attention.rollout import attention_rollout
from .analyses.circuits.ablate import hook_ablate
from .analyses.circuits.circuit import CircuitScore, circuit_score
from .analyses.circuits.edges import edge_attribution
from .analyses.circuits.sweep import patch_sweep
from .analyses.compare.ceiling import noise_ceiling
from .analyses.compare.differences import LayerDifference, layer_differences
from .analyses.compare.probe import Probe, ProbeTest, probe_layers
from .analyses.compare.probes.fits import ProbeFit
from .analyses.compare.rdm import rdm
from .analyses.compare.similarity import compare_layers
from .analyses.compare.subjects import SubjectSimilarity, compare_subjects
from .analyses.compare.top import TopRow, top_rows
from .analyses.dictionaries.files import read_dictionary, write_dictionary
from .analyses.dictionaries.fit import fit_dictionary
from .analyses.explain.attribution import attribution
from .analyses.explain.class_maps import grad_cam
from .analyses.explain.deletion import Deletion, check_attribution
from .analyses.gradients.layer import layer_gradients
from .analyses.gradients.per_sample import per_sample_grads, per_sample_norms
from .analyses.gradients.rules import register_per_sample_rule
from .analyses.language.direct_parts import Contribution, logit_attribution
from .analyses.language.generate import generate_text
from .analyses.language.lens import Prediction, logit_lens
from .analyses.language.score_rows import score_rows
from .analyses.language.surprisal import Surprisal, TextSurprisal, surprisal
from .analyses.summary.find_layers import find_layers
from .analyses.summary.graph import GraphNode, ModelGraph, model_graph
from .analyses.summary.info import count_activations, count_macs, layer_info
from .analyses.summary.model_facts import model_facts, set_model_facts
from .analyses.summary.ops import Op, find_ops
from .analyses.summary.params import TotalParams, count_params, has_params, total_params
from .analyses.summary.sizes import dummy_eval, model_sizes, num_features_model
from .analyses.summary.table import LayerRow, LayerTable
from .analyses.training.diagnose import Finding, StatsRow
from .analyses.training.runner import Runner, run_batches
from .analyses.training.statistics import Statistics, hook_stats
from .hooks.dictionary import hook_dictionary
from .hooks.edits import Edit, hook_edit
from .hooks.events import EventHook, register_hook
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
from .inputs.chats import Chats, as_chat
from .inputs.described import Images, Sounds, Texts, as_images, as_sounds, as_texts
from .inputs.model_input import model_input
from .inputs.row_array import RowArray, as_rows
from .inputs.words import Words, as_words
from .inspection.facts import Fact
from .modules.layers import ByLayer
from .moved import register_old_paths
from .run.output import run_model
from .run.sized_pools import GridPool, RandomPool, pool_grid, pool_random
from .run.targets import (
    Box,
    Divergence,
    LogProb,
    Region,
    Unit,
    Versus,
    target_box,
    target_kl,
    target_log_prob,
    target_region,
    target_unit,
    versus,
)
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
from .store.io import read_activations, write_activations
from .utils.errors import (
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
from .utils.random_state import set_seed
from .utils.tensors import to_array, to_tensor
from .values.dictionary import Dictionary
from .values.results import Activations, Table
from .values.tokens import MarkedToken, Token

__version__ = "0.5.0"

register_old_paths()

__all__ = [
    "Activations",
    "ArgumentError",
    "Box",
    "ByLayer",
    "CaptureError",
    "Change",
    "Chats",
    "CircuitScore",
    "Contribution",
    "Deletion",
    "Dictionary",
    "Divergence",
    "Edit",
    "EventHook",
    "Fact",
    "Finding",
    "GraphNode",
    "GridPool",
    "Hook",
    "HookInfo",
    "Hooks",
    "Images",
    "InputError",
    "LayerDifference",
    "LayerError",
    "LayerRow",
    "LayerTable",
    "LogProb",
    "MarkedToken",
    "MissingPackageError",
    "ModelError",
    "ModelGraph",
    "Op",
    "Part",
    "Prediction",
    "Probe",
    "ProbeFit",
    "ProbeTest",
    "RandomPool",
    "Recorder",
    "Region",
    "RowArray",
    "Runner",
    "ShapeError",
    "SizeError",
    "Snapshot",
    "SnapshotRow",
    "Sounds",
    "StateError",
    "Statistics",
    "StatsRow",
    "StoreError",
    "SubjectSimilarity",
    "Surprisal",
    "Table",
    "TextSurprisal",
    "Texts",
    "Token",
    "TopRow",
    "TorchhooksError",
    "TorchhooksWarning",
    "TotalParams",
    "Unit",
    "Versus",
    "Words",
    "activations",
    "as_chat",
    "as_images",
    "as_rows",
    "as_sounds",
    "as_texts",
    "as_words",
    "attention_maps",
    "attention_rollout",
    "attribution",
    "axes",
    "bias_parameters",
    "check_attribution",
    "circuit_score",
    "class_names",
    "compare_layers",
    "compare_subjects",
    "count_activations",
    "count_macs",
    "count_params",
    "device",
    "dummy_eval",
    "edge_attribution",
    "extract_activations",
    "find_layers",
    "find_ops",
    "fit_dictionary",
    "freeze",
    "generate_text",
    "grad_cam",
    "has_params",
    "hook_ablate",
    "hook_dictionary",
    "hook_edit",
    "hook_output",
    "hook_outputs",
    "hook_patch",
    "hook_stats",
    "hook_steer",
    "layer_differences",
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
    "noise_ceiling",
    "num_features_model",
    "patch_sweep",
    "pause_hooks",
    "per_sample_grads",
    "per_sample_norms",
    "pool_grid",
    "pool_random",
    "probe_layers",
    "rdm",
    "read_activations",
    "read_dictionary",
    "register_hook",
    "register_per_sample_rule",
    "remove_hooks",
    "reset_hooks",
    "resume_hooks",
    "run_batches",
    "run_model",
    "score_rows",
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
    "target_box",
    "target_kl",
    "target_log_prob",
    "target_region",
    "target_unit",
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
    "write_dictionary",
]


def __getattr__(name: str) -> Any:
    if name in ("HookCallback", "ActivationStats"):
        return getattr(importlib.import_module(".callbacks", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
