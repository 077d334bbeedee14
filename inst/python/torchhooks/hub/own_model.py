"""Loading a model from the user's own files: weights with their architecture, or a whole model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..modules.models import is_learner, is_model
from ..utils.errors import ArgumentError, ModelError, listing
from ..utils.types import Model
from . import torchvision_models
from .architecture import Architecture, Args, built, defined_in, resolved, with_recorded
from .exported import load_exported
from .model_file import file_format, needs_trust, read_file
from .source_file import imported, without_earlier_sources
from .weights import entries, load_weights, states_in


@dataclass
class Recipe:
    """The arguments of `load_model` that say how to open a file, and what to build."""

    source: Path | None
    architecture: Architecture | None
    args: Args
    trust: bool
    part: str | None

    def importing(self) -> Any:
        """Return a context that provides the module of `source`, or None without one."""
        return without_earlier_sources() if self.source is None else imported(self.source)


def _whole_model(path: Path, recipe: Recipe, source: ModuleType | None) -> Model:
    content = read_file(path, recipe.trust, source, is_copied=False)
    models = {place: entry for place, entry in entries(content) if is_model(entry)}
    if not models and not states_in(content):
        raise ModelError(f"'{path}' holds a {type(content).__name__}, with no model or weights.")
    if not models:
        where = defined_in(source) if source else "Give the file that defines it as `source`."
        raise ModelError(
            f"'{path}' holds only weights, which do not say how the model computes. Name its class "
            'or function as `architecture`, such as "Net" or "torchvision.models.resnet18". '
            f"{where}"
        )
    if recipe.part not in models and (len(models) > 1 or recipe.part is not None):
        raise ModelError(f"'{path}' has the models {listing(models)}. Choose one with `part`.")
    ((place, model),) = models.items() if recipe.part is None else [(None, models[recipe.part])]
    if place and isinstance(model, nn.Module):
        # Some scripts save a new model beside the trained weights, or a loss beside them.
        ends = {key.rpartition(".")[2] for key in model.state_dict()}
        others = [
            other
            for other, state in states_in(content).items()
            if other != place
            and ("." not in other or any(key.rpartition(".")[2] in ends for key in state))
        ]
        if others:
            raise ModelError(
                f"'{path}' has a whole model as '{place}', and weights as {listing(others)}. Take "
                f'the first with part = "{place}", or the others with an `architecture`.'
            )
    if is_learner(model):
        model.dls.cpu()
        return model.to_fp32() if hasattr(model, "to_fp32") else model
    return model


def _with_weights(
    path: Path | None, recipe: Recipe, source: ModuleType | None, pretrained: bool
) -> nn.Module:
    assert recipe.architecture is not None
    builder, args = resolved(recipe.architecture, source), recipe.args
    content = None if path is None else read_file(path, recipe.trust, source, is_copied=True)
    content = content.model if is_learner(content) else content  # type: ignore[union-attr]
    if isinstance(content, Mapping) and isinstance(content.get("hyper_parameters"), Mapping):
        args = with_recorded(
            builder, args, content["hyper_parameters"], content.get("hparams_name")
        )
    if torchvision_models.is_builder(builder):
        file = None if path is None else (path, content)
        model, has_weights = torchvision_models.build(builder, args, file, pretrained)
    elif path is None and pretrained:
        raise ArgumentError("Give the weights' file as `name`, or set `pretrained` to false.")
    elif isinstance(builder, nn.Module) and not pretrained:
        raise ArgumentError("A module that is already built cannot be given new random weights.")
    else:
        model, has_weights = built(builder, args), False
    if pretrained and not has_weights:
        is_lightnings = isinstance(content, Mapping) and "pytorch-lightning_version" in content
        if is_lightnings and hasattr(model, "load_from_checkpoint"):
            model.on_load_checkpoint(content)  # type: ignore[operator]
        load_weights(model, states_in(content, recipe.part), str(path))
    return model


def load_own(path: Path | None, recipe: Recipe, pretrained: bool) -> Model:
    """Load what a file holds. Without one, the architecture must need no weights, or fetch them."""
    is_exported = path is not None and file_format(path) == "exported"
    if recipe.architecture is None and (recipe.args or not pretrained):
        raise ArgumentError("`args`, and new random weights, need an `architecture`.")
    if path is not None and is_exported:
        if recipe.architecture is not None or recipe.part is not None:
            raise ArgumentError(
                "An exported program is a whole model. Drop `architecture` and `part`."
            )
        if not recipe.trust:
            raise needs_trust(path, "is an exported program, which may hold pickled Python objects")
    with recipe.importing() as source:
        if recipe.architecture is not None:
            return _with_weights(path, recipe, source, pretrained)
        assert path is not None
        return load_exported(path) if is_exported else _whole_model(path, recipe, source)
