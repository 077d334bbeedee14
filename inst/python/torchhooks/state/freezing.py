"""Freezing parameters, and the running statistics that go with them."""

import weakref
from collections import defaultdict
from typing import Any

from torch import nn

from ..modules.layers import ROOT, Layers, walk
from ..modules.models import accepts_model_keyword, as_module, is_learner, unwrap
from ..utils.errors import listing, warn
from ..utils.private import own_parameters
from ..values.selection import whole_layers
from .parameters import kind_of


class StayInEval:
    """Takes the place of one layer's `train` method. Saved models refer to it by this name."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self, mode: bool = True) -> Any:
        module: Any = self._module()
        return type(module).train(module, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return StayInEval, (self._module(),)


def _covered(paths: dict[str, nn.Module], patterns: Layers) -> set[str]:
    """The matching layers and everything inside them."""
    tops = [] if patterns is None else whole_layers(paths, patterns)
    return {path for top in tops for path, _ in walk(paths[top], top)}


def _set_requires_grad(
    paths: dict[str, nn.Module], chosen: set[str], kinds: set[Any], on: bool
) -> None:
    owners: dict[nn.Parameter, dict[str, bool]] = defaultdict(dict)
    for path, module in paths.items():
        for own, parameter in own_parameters(unwrap(module)).items():
            name = own if path == ROOT else f"{path}.{own}"
            if parameter is not None and kind_of(name) in kinds:
                owners[parameter][name] = path in chosen
    for parameter, names in owners.items():
        if not any(names.values()) or not (parameter.is_floating_point() or parameter.is_complex()):
            continue
        if others := [name for name, selected in names.items() if not selected]:
            name = next(name for name, selected in names.items() if selected)
            verb = "unfrozen" if on else "frozen"
            warn(
                "tied", f"'{name}' is the same parameter as {listing(others)}, which is {verb} too."
            )
        parameter.requires_grad = on
        if not on:
            parameter.grad = None  # an optimizer would go on applying an old gradient


def _set_norm_stats(module: nn.Module, root: nn.Module, on: bool, every_kind: bool) -> None:
    if not getattr(module, "track_running_stats", False):
        return
    flags = [parameter.requires_grad for parameter in module.parameters()]
    if not flags and not every_kind:
        return
    if on and isinstance(vars(module).get("train"), StayInEval):
        del vars(module)["train"]
        module.train(root.training)
    elif not on and not any(flags):
        vars(module)["train"] = StayInEval(module)
        module.eval()


def _set_trainable(
    model: Any,
    on: bool,
    weight: bool,
    bias: bool,
    layers: Layers,
    except_: Layers,
    norm_stats: bool,
) -> Any:
    root = as_module(model)
    paths = dict(walk(root))
    chosen = (set(paths) if layers is None else _covered(paths, layers)) - _covered(paths, except_)
    every_kind = weight and bias
    if is_learner(model) and every_kind and norm_stats and layers is None and except_ is None:
        model.unfreeze() if on else model.freeze()
        norm_stats = on  # fastai keeps training these layers, but ones frozen earlier must thaw
    else:
        flags = {"weight": weight, "bias": bias, None: every_kind}
        _set_requires_grad(paths, chosen, {kind for kind, flag in flags.items() if flag}, on)
    for path in chosen if norm_stats and (weight or bias) else ():
        _set_norm_stats(unwrap(paths[path]), root, on, every_kind)
    return model


@accepts_model_keyword
def freeze(
    module: Any,
    weight: bool = True,
    bias: bool = True,
    layers: Layers = None,
    except_: Layers = None,
    norm_stats: bool = True,
) -> Any:
    """Stop parameters from training, and return the model.

    >>> count_params(freeze(model, except_="2"), trainable_only=True)
    27

    With `norm_stats`, a normalisation layer whose parameters are all frozen stays in eval mode
    until it is unfrozen. A Learner with no other argument is frozen by its own `freeze()`.
    """
    return _set_trainable(module, False, weight, bias, layers, except_, norm_stats)


@accepts_model_keyword
def unfreeze(
    module: Any,
    weight: bool = True,
    bias: bool = True,
    layers: Layers = None,
    except_: Layers = None,
    norm_stats: bool = True,
) -> Any:
    """Undo `freeze`, and return the model.

    >>> count_params(unfreeze(freeze(model)), trainable_only=True)
    67
    """
    return _set_trainable(module, True, weight, bias, layers, except_, norm_stats)
