"""Loading timm and transformers models by name or from a folder, without running their own code."""

import copy
import json
import shutil
import tempfile
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..utils.errors import ModelError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.memory import bytes_text, total_memory
from ..utils.packages import require
from ..utils.random_state import kept_random_state
from ..utils.switches import switched
from ..utils.tensors import as_dtype
from .files import ModelFiles, quiet_transformers

_SHARE_FOR_WEIGHTS = 0.75  # of the memory


def check_asks_for_no_code(name: str, config: object) -> None:
    """Refuse a configuration that trusts itself, or that names a kernel on the hub.

    Some versions of transformers would obey it and run that code.
    """
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        names_kernel = "_implementation" in key and "/" in str(value)
        if names_kernel or (key == "trust_remote_code" and value):
            raise ModelError(
                f"The configuration of '{name}' asks for code to be run ({key}: {value}), which "
                "load_model() never does."
            )
        check_asks_for_no_code(name, value)


def _absent(*args: Any, **kwargs: Any) -> None:
    raise OSError("A model's own generate function is not loaded.")


def import_timm() -> ModuleType:
    with kept_random_state():  # a first import may draw random numbers
        return require("timm", "timm", "pillow")


@interruptible
def _load_timm(source: str, weights: bool, options: dict[str, Any]) -> nn.Module:
    dtype = options.pop("dtype", None)
    model: nn.Module = import_timm().create_model(source, pretrained=weights, **options)
    return model if dtype in (None, "auto") else model.to(as_dtype(dtype))


def _load_timm_files(files: ModelFiles, weights: bool, options: dict[str, Any]) -> nn.Module:
    """Load a timm model from its files' folder, as timm takes no token or `local_files_only`."""
    needed = [files.fetch("config.json")]
    file = files.find("model.safetensors") if weights else None
    if file is not None:  # named, as older versions take a folder's safetensors for a pickle
        overlay = {"source": None, "file": str(file), "custom_load": False}
        options["pretrained_cfg_overlay"] = overlay | options.get("pretrained_cfg_overlay", {})
    elif weights:
        needed.append(files.fetch("pytorch_model.bin"))
    if not {"#", "?"} & set(str(needed[0])):
        return _load_timm(f"local-dir:{needed[0].parent}", weights, options)
    with tempfile.TemporaryDirectory() as folder:  # older versions cut a path there, as in a URL
        for path in needed:
            shutil.copy(path, folder)
        return _load_timm(f"local-dir:{folder}", weights, options)


@interruptible
def _build(architecture: Any, config: Any, **options: Any) -> Any:
    """Build a transformers model from its configuration, with random weights."""
    build = getattr(architecture, "_from_config", None) or architecture.from_config
    return build(config, **options)


def _fits_in_float32(name: str, architecture: Any, config: Any) -> bool:
    """Return whether the model's weights fit in memory as float32, and warn if they do not."""
    with torch.device("meta"), kept_random_state():
        size = 4 * sum(p.numel() for p in _build(architecture, copy.deepcopy(config)).parameters())
    fits = size <= _SHARE_FOR_WEIGHTS * total_memory()
    if not fits:
        warn(
            "precision",
            f"In float32 '{name}' would take {bytes_text(size)}, so it keeps the precision of its "
            "files. In half precision, values move by about 1% with `batch_size`.",
        )
    return fits


def load_transformers(
    files: ModelFiles,
    weights: bool,
    on_cpu: bool,
    options: dict[str, Any],
    class_name: str | None = None,
) -> tuple[nn.Module, list[str]]:
    """Return a model, by default of its configuration's class, and the weights that were absent."""
    check_asks_for_no_code(files.name, json.loads(files.fetch("config.json").read_bytes()))
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    with (
        quiet_transformers() as transformers,
        # Version 4 imports a folder's custom_generate/generate.py, unless it seems to be absent.
        switched(transformers.GenerationMixin, "load_custom_generate", _absent),
    ):
        config, kwargs = files.load(
            transformers.AutoConfig, trust_remote_code=False, return_unused_kwargs=True, **options
        )
        kwargs = {key: value for key, value in kwargs.items() if key in options}
        if getattr(config, "use_pretrained_backbone", False):
            config.use_pretrained_backbone = False  # or timm would fetch weights on its own
        class_name = class_name or (config.architectures or ["AutoModel"])[0]
        architecture = getattr(transformers, class_name, None) or transformers.AutoModel
        is_version_4 = transformers.__version__.startswith("4.")
        if on_cpu and dtype is None and not hasattr(config, "quantization_config"):
            dtype = torch.float32 if _fits_in_float32(files.name, architecture, config) else "auto"
        dtype_option = {}
        if dtype is not None and (weights or dtype != "auto"):
            keyword = "torch_dtype" if is_version_4 else "dtype"
            dtype_option[keyword] = dtype if dtype == "auto" else as_dtype(dtype)
        if weights:
            model, report = files.load(
                architecture, config=config, output_loading_info=True, **kwargs, **dtype_option
            )
        else:
            model, report = _build(architecture, config, **dtype_option), {"missing_keys": ()}
    model.name_or_path = model.config.name_or_path = files.name
    files.note_on(model)
    return model, sorted(report["missing_keys"])


def load_pretrained(
    files: ModelFiles, weights: bool, on_cpu: bool, options: dict[str, Any]
) -> tuple[nn.Module, str | None]:
    """Return the model, and the hub's commit that it came from where that is known."""
    name = files.name
    if not files.is_local and "/" not in name and import_timm().is_model(name):
        repository = getattr(import_timm().get_pretrained_cfg(name), "hf_hub_id", None)
        if not (files.options and weights and repository):
            options |= {"cache_dir": files.options.get("cache_dir")}
            return _load_timm(name, weights, options), None
        files = ModelFiles(repository, files.options)
    file = files.fetch("config.json")
    config = json.loads(file.read_bytes())
    commit = None if files.is_local else file.parent.name
    if "architecture" in config and "model_type" not in config:
        return _load_timm_files(files, weights, options), commit
    model, absent = load_transformers(files, weights, on_cpu, options)
    if absent:
        warn(
            "missing_weights",
            f"'{name}' has no weights for {listing(absent)}, so these are random.",
        )
    return model, commit
