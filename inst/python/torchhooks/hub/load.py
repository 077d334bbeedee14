"""Loading timm and transformers models by name or from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..core.errors import ArgumentError, ModelError, listing, require, warn
from ..core.guard import kept_random_state
from ..core.models import given_module, unwrap

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")


def import_timm() -> ModuleType:
    return require("timm", "timm", "pillow")


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """transformers without its log lines and its bar for weights, which would flood a report."""
    transformers = require("transformers")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    own_bars, logging._tqdm_active = logging._tqdm_active, False
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        logging._tqdm_active = own_bars


@contextmanager
def download_bars(show: bool) -> Iterator[None]:
    hub = require("huggingface_hub.utils", "huggingface_hub")
    hide = not show and not hub.are_progress_bars_disabled()
    if hide:
        hub.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            hub.enable_progress_bars()


def _read_config(name: str, revision: str | None) -> dict[str, Any]:
    if Path(name).is_dir():
        file = Path(name, "config.json")
    else:
        hub = require("huggingface_hub")
        file = Path(hub.hf_hub_download(name, "config.json", revision=revision))
    return dict(json.loads(file.read_bytes()))


def _load_timm(source: str, weights: bool, options: dict[str, Any]) -> nn.Module:
    if revision := options.pop("revision", None):
        source = f"{source}@{revision}"
    model: nn.Module = import_timm().create_model(source, pretrained=weights, **options)
    return model


def _load_transformers(name: str, weights: bool, options: dict[str, Any]) -> nn.Module:
    with quiet_transformers() as transformers:
        config, rest = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False, return_unused_kwargs=True, **options
        )
        architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        architecture = architecture or transformers.AutoModel
        if not weights:
            build = getattr(architecture, "_from_config", None) or architecture.from_config
            return build(config)
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        rest.pop("name_or_path", None)
        model, report = architecture.from_pretrained(
            name, config=config, output_loading_info=True, **{**rest, **hub_options}
        )
    if report["missing_keys"]:
        missing = listing(sorted(report["missing_keys"]))
        warn("missing_weights", f"'{name}' has no weights for {missing}, so these are random.")
    return model


def _load(name: str, weights: bool, options: dict[str, Any]) -> nn.Module:
    local = Path(name).is_dir()
    if not local and "/" not in name and import_timm().is_model(name):
        return _load_timm(name, weights, options)
    config = _read_config(name, options.get("revision"))
    if "architecture" in config and "model_type" not in config:
        return _load_timm(f"{'local-dir' if local else 'hf-hub'}:{name}", weights, options)
    return _load_transformers(name, weights, options)


def load_model(
    name: str | Path, device: Any = None, progress: bool = False, **options: Any
) -> nn.Module:
    """A timm or transformers model in eval mode, by its Hugging Face name or from a folder.

    On the "meta" device it is built from its configuration and no weights are fetched. `options`
    go to the library's own loader, and `progress` shows downloads. Code that comes with a model
    is never run.
    """
    if options.pop("trust_remote_code", False):
        raise ArgumentError("load_model() never runs code that comes with a model.")
    if not isinstance(name, str | Path) or not str(name):
        raise ArgumentError(f"`name` must be a model's name or folder, not {name!r}.")
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else str(name)
    on_meta = device is not None and torch.device(device).type == "meta"
    try:
        with kept_random_state(), download_bars(progress):
            if not on_meta:
                return _load(name, True, options).to(device).eval()
            with torch.device("meta"):
                return _load(name, False, options).eval()
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"Could not load '{name}' as a Hugging Face model or a folder with a config.json: "
            f"{error}"
        ) from error


def timm_config(model: nn.Module) -> dict[str, Any] | None:
    config = getattr(unwrap(model), "pretrained_cfg", None)
    return config if isinstance(config, dict) else None


def transformers_config(model: nn.Module) -> Any:
    config = getattr(unwrap(model), "config", None)
    return config if hasattr(config, "model_type") else None


def configured_image_size(model: nn.Module, fixed_only: bool) -> tuple[int, ...] | None:
    """The height and width that the model was trained on, or with `fixed_only` insists on."""
    if timm := timm_config(model):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        wanted = timm.get("fixed_input_size") or not fixed_only
        return tuple(size or timm.get("input_size", (3, 224, 224))[1:]) if wanted else None
    size = getattr(transformers_config(model) or model, "image_size", None)
    return (size, size) if isinstance(size, int) else tuple(size) if size else None


def class_names(model: Any) -> list[str] | None:
    """The names of a classifier's classes in output order, or None if it has none."""
    if (vocab := getattr(getattr(model, "dls", None), "vocab", None)) is not None:
        labels = (
            vocab if isinstance(vocab[-1], str) or not hasattr(vocab[-1], "__len__") else vocab[-1]
        )
        return [str(label) for label in labels]
    module = unwrap(given_module(model))
    if config := transformers_config(module):
        classifies = "Classification" in type(module).__name__
        return [config.id2label[i] for i in sorted(config.id2label)] if classifies else None
    timm = timm_config(module)
    if not timm or timm.get("num_classes") != getattr(module, "num_classes", None):
        return None
    if timm.get("label_names"):
        return list(timm["label_names"])
    data = require("timm.data")
    subset = data.infer_imagenet_subset(timm)
    if subset is None:
        return None
    info = data.ImageNetInfo(subset)
    return [info.index_to_description(i) for i in range(info.num_classes())]
