"""`load_model`, which tells from its `name` where a model comes from and how to load it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from ..modules.models import given_module, is_learner, unwrap
from ..utils.errors import ArgumentError, ModelError, listing
from ..utils.random_state import kept_random_state
from ..utils.tensors import as_dtype
from ..utils.transfers import available_device
from ..utils.types import FilePath, Model
from . import peft_adapter
from .architecture import Architecture, Args
from .files import HUB_OPTIONS, ModelFiles, download_bars
from .model_file import SUFFIXES, no_such_file, read_file
from .own_model import Recipe, load_own
from .pretrained import load_pretrained

ORIGIN = "torchhooks_origin"  # a plain dictionary on the model, so that a copy or a pickle keeps it


def _stays_on_cpu(device: torch.device | None, device_map: object) -> bool:
    if device is not None:
        return device.type == "cpu"
    if device_map is None:
        return True
    if isinstance(device_map, dict):
        return {str(place) for place in device_map.values()} <= {"cpu", "disk"}
    return str(device_map) == "cpu" or not torch.accelerator.is_available()


def _is_meant_as_a_path(name: str, recipe: Recipe, options: Mapping[str, Any]) -> bool:
    """Return whether a name at which nothing lies is a mistyped path, and none on the hub."""
    if name.startswith((".", "~", "/")) or name.count("/") > 1 or "\\" in name:
        return True
    if any(options.get(key) is not None for key in HUB_OPTIONS):
        return False
    return name.lower().endswith(SUFFIXES) or recipe.source is not None


def _check_folder(folder: Path) -> None:
    """Refuse a folder that is no model's, or whose weights are not all there."""
    if not any((folder / name).exists() for name in ("config.json", peft_adapter.CONFIG)):
        files = sorted(path.name for path in folder.iterdir() if path.name.endswith(SUFFIXES))
        hint = f" To load one of its files, give its path: {listing(files)}." if files else ""
        raise ModelError(
            f"The folder '{folder}' has no config.json or {peft_adapter.CONFIG}.{hint}"
        )


def _is_adapter(files: ModelFiles) -> bool:
    if files.is_local:
        return files.find("config.json") is None
    with suppress(OSError, ValueError):  # which loading it as a whole model reports
        return (
            "/" in files.name
            and not files.find("config.json")
            and bool(files.find(peft_adapter.CONFIG))
        )
    return False


def _from_hub_or_folder(
    name: str, recipe: Recipe, weights: bool, on_cpu: bool, options: dict[str, Any]
) -> tuple[Model, str | None]:
    """Return the model, and the hub's commit that it came from where that is known."""
    files = ModelFiles(name, {key: options.pop(key, None) for key in HUB_OPTIONS})
    if files.is_local:
        _check_folder(Path(name))
    try:
        if _is_adapter(files):
            if not weights:
                raise ArgumentError("An adapter is loaded only with its weights.")
            commit = None if files.is_local else files.fetch(peft_adapter.CONFIG).parent.name
            return peft_adapter.load_adapter(files, recipe, on_cpu, options), commit
        if recipe.source or recipe.architecture is not None or recipe.args or recipe.part:
            if not files.is_local and Path(name).parent.is_dir():
                raise no_such_file(Path(name))
            raise ArgumentError(
                f"`source`, `architecture`, `args` and `part` go with a file, and '{name}' is none."
            )
        return load_pretrained(files, weights, on_cpu, options)
    except (ArgumentError, ModelError, ImportError, MemoryError):
        raise
    except Exception as error:
        for file in Path(name).glob("*model*") if files.is_local and weights else ():
            if file.suffix in (".safetensors", ".bin"):
                read_file(file, False, None, is_copied=True)  # which names the fault, if it is here
        if isinstance(error, TypeError):
            raise ModelError(f"Could not load '{name}' with these options: {error}") from error
        if not isinstance(error, OSError | ValueError):
            raise
        local = "" if files.is_local else f"There is no such file or folder in '{Path.cwd()}'. "
        raise ModelError(
            f"Could not load '{name}' as a Hugging Face model or a folder with a config.json. "
            f"{local}{error}"
        ) from error


def _from_file(
    path: Path | None, recipe: Recipe, pretrained: bool, options: dict[str, Any]
) -> Model:
    if path and path.stem == "adapter_model" and path.with_name(peft_adapter.CONFIG).exists():
        raise ModelError(f"'{path}' is a part of an adapter. Load its folder, '{path.parent}'.")
    dtype = options.pop("dtype", None)
    if unused := [key for key, value in options.items() if value is not None]:
        raise ArgumentError(
            f"{listing(unused)} cannot apply to a file. The architecture's arguments go in `args`."
        )
    dtype = None if dtype in (None, "auto") else as_dtype(dtype)
    model = load_own(path, recipe, pretrained)
    if dtype is not None:
        given_module(model).to(dtype)
    return model


def _recipe(source: object, architecture: Any, args: object, trust: object, part: object) -> Recipe:
    if not isinstance(source, str | os.PathLike | None):
        raise ArgumentError(f"`source` must be the path of a Python file, not {source!r}.")
    if not isinstance(args, Mapping | Sequence | None) or isinstance(args, str):
        raise ArgumentError(f"`args` must be a mapping or a list of arguments, not {args!r}.")
    if not isinstance(trust, bool):
        raise ArgumentError(f"`trust` must be true or false, not {trust!r}.")
    if not isinstance(part, str | None):
        raise ArgumentError(f"`part` must be the name of a checkpoint's entry, not {part!r}.")
    path = None if source is None else Path(source).expanduser()
    return Recipe(path, architecture, args or {}, trust, part)


def load_model(
    name: FilePath | None = None,
    device: torch.device | str | int | None = None,
    progress: bool = False,
    pretrained: bool = True,
    *,
    source: FilePath | None = None,
    architecture: Architecture | None = None,
    args: Args | None = None,
    trust: bool = False,
    part: str | None = None,
    **options: Any,
) -> Model:
    """Load a model in eval mode: a pretrained one by its name, or your own from its files.

    No code is run but `source` and, with `trust`, what a file holds. A file's weights are loaded
    whole or not at all. On the CPU a transformers model is float32, unless `dtype` is given or it
    would not fit.

    Args:
        name: A model's name on the Hugging Face hub or in timm; a folder with such a model or a
            PEFT adapter; or a file with weights, a pickled model, a fastai Learner or an exported
            program. Without it, torchvision downloads the weights of its `architecture`.
        device: Where to put the model. On "meta" it has no weights, and none are fetched.
        progress: Whether to show the progress of downloads.
        pretrained: Whether to load the weights. Otherwise the model has new random ones.
        source: A Python file that defines the model. It is run, and may import its neighbours.
        architecture: What to put a file's weights into: the name of a class or function in
            `source`, a full name such as "torchvision.models.alexnet", a class, or a module that is
            already built, which is copied. For an adapter, its base model.
        args: The arguments of `architecture`, by name or in order.
        trust: Whether to open a file that holds more than weights, which runs any code in it.
        part: Which of a checkpoint's entries or prefixes to load, such as "ema", if several fit.
        **options: Options for timm's `create_model` or transformers' `from_pretrained`, such as
            `num_classes`. `revision`, `token`, `cache_dir` and `local_files_only` work for both,
            and `dtype` for files too.

    Returns:
        The module, or for fastai's export the Learner.

    >>> control = load_model("timm/resnet18.a1_in1k", pretrained=False)
    >>> count_params(control)
    11689512
    >>> torch.save(nn.Linear(4, 3).state_dict(), "weights.pt")
    >>> load_model("weights.pt", architecture=nn.Linear, args=[4, 3])
    Linear(in_features=4, out_features=3, bias=True)
    """
    if options.pop("trust_remote_code", False):
        raise ArgumentError("load_model() never runs code that comes with a model on the hub.")
    is_named = isinstance(name, str | os.PathLike) and os.fspath(name)
    if not is_named and (name is not None or architecture is None):
        raise ArgumentError(f"`name` must be a model's name, folder or file, not {name!r}.")
    if options.get("device_map") is not None and not (pretrained and device is None):
        raise ArgumentError("`device_map` needs `pretrained` weights, and goes without `device`.")
    if options.get("cache_dir") is not None:
        options["cache_dir"] = os.path.abspath(os.path.expanduser(options["cache_dir"]))
    recipe = _recipe(source, architecture, args, trust, part)
    path = None if name is None else Path(os.path.expanduser(name))
    if path is None or path.exists():
        name = str(
            getattr(architecture, "__name__", architecture) if path is None else path.resolve()
        )
    elif _is_meant_as_a_path(name := os.fspath(name or ""), recipe, options):
        raise no_such_file(path)
    device = None if device is None else available_device(device)
    on_meta, commit = device is not None and device.type == "meta", None
    with kept_random_state() if pretrained or on_meta else nullcontext():
        if path is None or path.is_file():
            model = _from_file(
                path, recipe, pretrained and (path is not None or not on_meta), options
            )
        else:
            on_cpu = _stays_on_cpu(device, options.get("device_map"))
            with download_bars(progress), torch.device("meta") if on_meta else nullcontext():
                weights = pretrained and not on_meta
                model, commit = _from_hub_or_folder(name, recipe, weights, on_cpu, options)
    module = given_module(model)
    vars(unwrap(module))[ORIGIN] = {
        "name": name,
        "revision": commit,
        "pretrained": bool(pretrained),
    }
    if device is not None:
        module.to(device)
        if is_learner(model):
            model.dls.to(device)
    module.eval()
    return model
