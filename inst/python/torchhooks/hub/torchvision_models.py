"""torchvision's models, with the preprocessing and the class names that go with their weights."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch import nn

from ..modules.models import unwrap
from ..utils.errors import ArgumentError, ModelError, listing, warn
from ..utils.packages import require
from ..utils.switches import switched
from .architecture import Args, built

_ATTRIBUTE = "torchhooks_weights"  # a plain dictionary, so that a copy or a pickle keeps it
_CHUNK = 2**20


def is_builder(function: object) -> bool:
    if not str(getattr(function, "__module__", "")).startswith("torchvision.models"):
        return False
    return getattr(function, "__name__", None) in require("torchvision.models").list_models()


def _published_as(path: Path, choices: list[Any]) -> Any:
    """Return the published weights that a file is, by its name or its hash, or else None."""
    names = {PurePosixPath(weights.url).name: weights for weights in choices}
    if path.name in names:
        return names[path.name]
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    hashes = {PurePosixPath(name).stem.rpartition("-")[2]: w for name, w in names.items()}
    return next((w for start, w in hashes.items() if digest.hexdigest().startswith(start)), None)


def _outputs(model: nn.Module) -> list[int]:
    """Return the size of the model's last weights, which changes with a new head."""
    return [len(parameter) for parameter in list(model.parameters())[-1:] if parameter.ndim]


def _named_weights(kinds: Any, named: object) -> Any:
    try:
        return kinds.verify(named)
    except (KeyError, TypeError):
        choices = listing(kinds.__members__)
        raise ArgumentError(f"`weights` must be one of {choices}, not {named!r}.") from None


def build(
    builder: Callable[..., Any],
    args: Args,
    file: tuple[Path, Any] | None,
    pretrained: bool,
) -> tuple[nn.Module, bool]:
    """Build a model, and return it and whether it has its weights already.

    Without a file, torchvision downloads them. Published weights go through the builder too, since
    it builds some models differently for them.
    """
    if not isinstance(args, Mapping):
        raise ArgumentError("torchvision's models take their `args` by name.")
    args = dict(args)
    kinds = require("torchvision.models").get_model_weights(builder)
    named = _named_weights(kinds, args.pop("weights", None))
    published = _published_as(file[0], list(kinds)) if file else None
    weights = named or published or kinds.__members__.get("DEFAULT")
    if "weights_backbone" in inspect.signature(builder).parameters:
        args.setdefault("weights_backbone", None)
    has_weights = pretrained and (file is None or published is not None)
    if has_weights and file is not None:
        with switched(kinds, "get_state_dict", lambda *_, **__: file[1]):
            model = built(builder, {**args, "weights": published})
    elif has_weights:
        try:
            model = built(builder, {**args, "weights": weights, "progress": False})
        except OSError as error:
            raise ModelError(
                f"Could not download {weights.url} ({error}). Fetch it in another way, and give "
                "the file as `name`."
            ) from error
    else:
        model = built(builder, {**args, "weights": None})
    if weights is None:
        return model, has_weights
    if file and not published:
        _mention_guesses(model, args, kinds, None if named else weights)
    classes = weights.meta.get("categories", ())
    has_its_classes = args.get("num_classes", len(classes)) == len(classes)
    outputs = _outputs(model) if has_its_classes else None
    vars(model)[_ATTRIBUTE] = {"name": str(weights), "outputs": outputs}
    return model, has_weights


def _mention_guesses(model: nn.Module, args: Mapping[str, Any], kinds: Any, assumed: Any) -> None:
    if assumed is not None and len({repr(weights.transforms()) for weights in kinds}) > 1:
        warn(
            "preprocessing",
            f"The file is none of torchvision's own weights, {listing(w.name for w in kinds)}, "
            f"which prepare pictures differently. They are prepared as for '{assumed.name}'. To "
            "choose, name one as `weights` in `args`.",
        )
    if hasattr(model, "transform_input") and "transform_input" not in args:
        warn(
            "preprocessing",
            "This model was built without `transform_input`. If it was trained from torchvision's "
            "weights, it needs that to be true in `args`.",
        )


def weights_of(model: nn.Module) -> Any:
    """Return torchvision's description of the weights that a model was loaded for, or None."""
    noted = vars(unwrap(model)).get(_ATTRIBUTE)
    return noted and require("torchvision.models").get_weight(noted["name"])


def categories(model: nn.Module) -> list[str] | None:
    """Return the weights' class names, unless the model has a head of another size."""
    weights = weights_of(model)
    if weights is None or vars(unwrap(model))[_ATTRIBUTE]["outputs"] != _outputs(model):
        return None
    return list(weights.meta.get("categories", ())) or None
