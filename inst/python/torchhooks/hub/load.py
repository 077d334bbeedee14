"""Loading timm and transformers models by name or from a folder, without running their own code."""

import copy
import json
import os
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..utils.errors import ArgumentError, ModelError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.memory import bytes_text, total_memory
from ..utils.packages import require
from ..utils.random_state import kept_random_state
from ..utils.switches import switched
from ..utils.tensors import as_dtype
from ..utils.transfers import available_device
from .files import HUB_OPTIONS, ModelFiles, download_bars, quiet_transformers

ORIGIN = "torchhooks_origin"  # a plain dictionary on the model, so that a copy or a pickle keeps it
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


def _load_transformers(
    files: ModelFiles, weights: bool, on_cpu: bool, options: dict[str, Any]
) -> nn.Module:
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
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        architecture = architecture or transformers.AutoModel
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
    if report["missing_keys"]:
        absent = listing(sorted(report["missing_keys"]))
        warn("missing_weights", f"'{files.name}' has no weights for {absent}, so these are random.")
    model.name_or_path = model.config.name_or_path = files.name
    files.note_on(model)
    return model


def _load(
    name: str, weights: bool, on_cpu: bool, options: dict[str, Any]
) -> tuple[nn.Module, str | None]:
    """Return the model, and the hub's commit that it came from where that is known."""
    files = ModelFiles(name, {key: options.pop(key, None) for key in HUB_OPTIONS})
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
    check_asks_for_no_code(name, config)
    return _load_transformers(files, weights, on_cpu, options), commit


def _stays_on_cpu(device: torch.device | None, device_map: object) -> bool:
    if device is not None:
        return device.type == "cpu"
    if device_map is None:
        return True
    if isinstance(device_map, dict):
        return {str(place) for place in device_map.values()} <= {"cpu", "disk"}
    return str(device_map) == "cpu" or not torch.accelerator.is_available()


def load_model(
    name: str | Path,
    device: torch.device | str | int | None = None,
    progress: bool = False,
    pretrained: bool = True,
    **options: Any,
) -> nn.Module:
    """Load a timm or transformers model in eval mode, by its Hugging Face name or from a folder.

    Code that comes with a model is never run. On the CPU a transformers model is float32, unless
    `dtype` is given or it would not fit.

    Args:
        name: A model's name on the Hugging Face hub or in timm, or a folder that holds a model.
        device: Where to put the model. On "meta" it has no weights, and none are fetched.
        progress: Whether to show the progress of downloads.
        pretrained: Whether to load the weights. Otherwise the model has new random ones.
        **options: Options for timm's `create_model` or transformers' `from_pretrained`, such as
            `num_classes` or `dtype`. `revision`, `token`, `cache_dir` and `local_files_only` work
            for both.

    >>> control = load_model("timm/resnet18.a1_in1k", pretrained=False)
    >>> count_params(control)
    11689512
    """
    if options.pop("trust_remote_code", False):
        raise ArgumentError("load_model() never runs code that comes with a model.")
    if not isinstance(name, str | Path) or not str(name):
        raise ArgumentError(f"`name` must be a model's name or folder, not {name!r}.")
    if options.get("device_map") is not None and not (pretrained and device is None):
        raise ArgumentError("`device_map` needs `pretrained` weights, and goes without `device`.")
    if options.get("cache_dir") is not None:
        options["cache_dir"] = os.path.abspath(os.path.expanduser(options["cache_dir"]))
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else str(name)
    device = None if device is None else available_device(device)
    on_cpu = _stays_on_cpu(device, options.get("device_map"))
    on_meta = device is not None and device.type == "meta"
    try:
        with (
            kept_random_state() if pretrained or on_meta else nullcontext(),
            download_bars(progress),
            torch.device("meta") if on_meta else nullcontext(),
        ):
            model, commit = _load(name, pretrained and not on_meta, on_cpu, options)
        vars(model)[ORIGIN] = {"name": name, "revision": commit, "pretrained": bool(pretrained)}
        return (model if device is None or on_meta else model.to(device)).eval()
    except (ArgumentError, ModelError):
        raise
    except TypeError as error:
        raise ModelError(f"Could not load '{name}' with these options: {error}") from error
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Could not load '{name}' as a Hugging Face model or a folder with a config.json: "
            f"{error}"
        ) from error
