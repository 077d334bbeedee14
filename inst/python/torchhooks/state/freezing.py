"""Freezing parameters, and the running statistics that go with them."""

import weakref
from collections import defaultdict
from typing import Any

from torch import nn

from ..modules.layers import ROOT, Layers, walk
from ..modules.models import accepts_model_keyword, as_module, is_learner, unwrap
from ..utils.errors import check_are_no_layers, listing, warn
from ..utils.private import own_parameters
from ..utils.types import Model
from ..values.selection import whole_layers
from .parameters import kind_of


class StayInEval:
    """A replacement for one layer's `train` method that keeps the layer in eval mode.

    Saved models refer to this class by its name.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, mode: bool = True) -> Any:
        module: Any = self._module()
        return type(module).train(module, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return StayInEval, (self._module(),)


def _covered(paths: dict[str, nn.Module], patterns: Layers) -> set[str]:
    """Return the paths of the matching layers and of everything inside them."""
    matches = [] if patterns is None else whole_layers(paths, patterns)
    return {path for match in matches for path, _ in walk(paths[match], match)}


def _set_requires_grad(
    paths: dict[str, nn.Module], chosen: set[str], kinds: set[str | None], trainable: bool
) -> None:
    """Set the flag on the chosen layers' parameters, and warn of those tied to other layers."""
    # Each parameter's names, with whether the layer that has it under that name is chosen.
    owners: dict[nn.Parameter, dict[str, bool]] = defaultdict(dict)
    for path, module in paths.items():
        for local_name, parameter in own_parameters(unwrap(module)).items():
            name = local_name if path == ROOT else f"{path}.{local_name}"
            if parameter is not None and kind_of(name) in kinds:
                owners[parameter][name] = path in chosen
    for parameter, names in owners.items():
        if not any(names.values()) or not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        if others := [name for name, selected in names.items() if not selected]:
            name = next(name for name, selected in names.items() if selected)
            verb = "unfrozen" if trainable else "frozen"
            warn(
                "tied", f"'{name}' is the same parameter as {listing(others)}, which is {verb} too."
            )
        parameter.requires_grad = trainable
        if not trainable:
            parameter.grad = None  # an optimizer would go on applying an old gradient


def _set_norm_stats(module: nn.Module, root: nn.Module, trainable: bool, every_kind: bool) -> None:
    """Hold a frozen normalisation layer in eval mode, or let it follow the model's mode again."""
    if not getattr(module, "track_running_stats", False):
        return
    requires_grad = [parameter.requires_grad for parameter in module.parameters()]
    if not requires_grad and not every_kind:
        return
    if trainable and isinstance(vars(module).get("train"), StayInEval):
        del vars(module)["train"]
        module.train(root.training)
    elif not trainable and not any(requires_grad):
        vars(module)["train"] = StayInEval(module)
        module.eval()


def _set_trainable(
    model: Model,
    trainable: bool,
    weight: bool,
    bias: bool,
    layers: Layers,
    except_: Layers,
    norm_stats: bool,
) -> Model:
    function = "unfreeze" if trainable else "freeze"
    check_are_no_layers(function, weight=weight, bias=bias)
    root = as_module(model)
    paths = dict(walk(root))
    chosen = (set(paths) if layers is None else _covered(paths, layers)) - _covered(paths, except_)
    every_kind = weight and bias
    if is_learner(model) and every_kind and norm_stats and layers is None and except_ is None:
        if trainable:
            model.unfreeze()
        else:
            model.freeze()
        # fastai keeps training normalisation layers, but those that we froze earlier must thaw.
        norm_stats = trainable
    else:
        flags = {"weight": weight, "bias": bias, None: every_kind}
        _set_requires_grad(paths, chosen, {kind for kind, flag in flags.items() if flag}, trainable)
    if norm_stats and (weight or bias):
        for path in chosen:
            _set_norm_stats(unwrap(paths[path]), root, trainable, every_kind)
    return model


@accepts_model_keyword
def freeze(
    module: Model,
    weight: bool = True,
    bias: bool = True,
    layers: Layers = None,
    except_: Layers = None,
    norm_stats: bool = True,
) -> Model:
    """Stop parameters from training, and return the model.

    Freezing one owner of a tied parameter freezes the others, with a warning. A Learner with no
    other argument is frozen by its own `freeze()`.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        weight: Whether to freeze parameters with "weight" in their own name.
        bias: Whether to freeze those with "bias" in their own name. With both `weight` and `bias`,
            every parameter counts, whatever its name.
        layers: Paths or globs of layers, each with everything inside it. By default, the whole
            model.
        except_: Paths or globs of layers to leave as they are.
        norm_stats: Whether a normalisation layer whose parameters are all frozen stays in eval mode
            until it is unfrozen, so that its running statistics do not change.

    >>> count_params(freeze(model, except_="2"), trainable_only=True)
    27
    """
    return _set_trainable(module, False, weight, bias, layers, except_, norm_stats)


@accepts_model_keyword
def unfreeze(
    module: Model,
    weight: bool = True,
    bias: bool = True,
    layers: Layers = None,
    except_: Layers = None,
    norm_stats: bool = True,
) -> Model:
    """Undo `freeze`, and return the model.

    A Learner with no other argument is unfrozen by its own `unfreeze()`.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        weight: Whether to unfreeze parameters with "weight" in their own name.
        bias: Whether to unfreeze those with "bias" in their own name. With both `weight` and
            `bias`, every parameter counts, whatever its name.
        layers: Paths or globs of layers, each with everything inside it. By default, the whole
            model.
        except_: Paths or globs of layers to leave as they are.
        norm_stats: Whether normalisation layers that `freeze` held in eval mode follow the model's
            mode again.

    >>> count_params(unfreeze(freeze(model)), trainable_only=True)
    67
    """
    return _set_trainable(module, True, weight, bias, layers, except_, norm_stats)
