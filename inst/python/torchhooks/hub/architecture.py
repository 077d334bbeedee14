"""Building the model that `architecture` names, before it gets any weights."""

import copy
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..utils.errors import ArgumentError, ModelError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.packages import floors, require

Architecture = str | Callable[..., Any] | nn.Module
Args = Mapping[str, Any] | Sequence[Any]


def defined_in(source: ModuleType) -> str:
    """Return a sentence that lists the models' classes and the functions in a source file."""
    own = {n: v for n, v in vars(source).items() if getattr(v, "__module__", "") == source.__name__}
    classes = [n for n, v in own.items() if isinstance(v, type) and issubclass(v, nn.Module)]
    names = classes + [name for name, value in own.items() if inspect.isfunction(value)]
    return f"`source` defines {listing(names, 12) or 'no model and no function'}."


def resolved(architecture: Architecture, source: ModuleType | None) -> Callable[..., Any]:
    """Return the class, function or module that `architecture` stands for."""
    found: Any = architecture
    if isinstance(architecture, str) and source is not None:
        try:
            found = attrgetter(architecture)(source)
        except AttributeError:
            raise ArgumentError(f"There is no '{architecture}'. {defined_in(source)}") from None
    elif isinstance(architecture, str):
        if (package := architecture.partition(".")[0]) in floors():
            require(package)
        try:
            found = pkgutil.resolve_name(architecture)
            if isinstance(found, ModuleType):  # as alexnet() is defined in alexnet.py
                found = getattr(found, architecture.rpartition(".")[2], found)
        except (ImportError, AttributeError, ValueError) as error:
            raise ArgumentError(
                f"Python knows no '{architecture}' ({error}). Give the file that defines it as "
                '`source`, or a full name such as "torchvision.models.resnet18".'
            ) from error
    if not callable(found):
        raise ArgumentError(
            "`architecture` must be a class, a function that builds the model, or a module, but "
            f"{architecture!r} is of type {type(found).__name__}."
        )
    return found


def _parameters(builder: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(builder).parameters
    except (TypeError, ValueError):
        return {}


def _as_declared(value: object, parameter: inspect.Parameter | None) -> object:
    """Make a whole number a float where one is declared, since R writes both alike."""
    takes_float = parameter is not None and (
        parameter.annotation in (float, "float") or isinstance(parameter.default, float)
    )
    return float(value) if takes_float and type(value) is int else value


def with_recorded(
    builder: Callable[..., Any], args: Args, recorded: Mapping[str, Any], holder: str | None
) -> Args:
    """Add the hyperparameters that Lightning has `recorded`, if they are this very class's.

    `holder` is the argument that had them all, if the class takes them so.
    For any other class, warn where one differs from a default, as the weights may fit regardless.
    """
    if isinstance(builder, nn.Module):
        return args
    parameters = _parameters(builder)
    if not isinstance(args, Mapping):
        names = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
        if len(args) > len(names):
            return args
        args = dict(zip(names, args, strict=False))
    if holder and holder in parameters and parameters[holder].kind != inspect.Parameter.VAR_KEYWORD:
        recorded = {holder: recorded}
    unset = {name: value for name, value in recorded.items() if name not in args}
    if hasattr(builder, "load_from_checkpoint"):
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        usable = {n: v for n, v in unset.items() if n in parameters or (takes_any and n[0] != "_")}
        return {**usable, **args}
    differing = [
        f"{name} = {value!r}"
        for name, value in unset.items()
        if name in parameters and repr(value) != repr(parameters[name].default)
    ]
    if differing:
        warn(
            "hyperparameters",
            f"The checkpoint was trained with {listing(differing, quote='')}, which `args` leaves "
            "out. Add them there, if they are meant for this architecture.",
        )
    return args


@interruptible
def built(builder: Callable[..., Any], args: Args) -> nn.Module:
    """Call a class or function with `args`. A module that is already built is copied."""
    if isinstance(builder, nn.Module):
        if args:
            raise ArgumentError("`architecture` is a module that is already built, so drop `args`.")
        # The weights that the old weight_norm computes refuse a deep copy.
        attributes = (value for layer in builder.modules() for value in vars(layer).values())
        computed = (a for a in attributes if isinstance(a, Tensor) and not a.is_leaf)
        return copy.deepcopy(builder, {id(tensor): tensor.detach() for tensor in computed})
    name, parameters = getattr(builder, "__name__", repr(builder)), _parameters(builder)
    try:
        if isinstance(args, Mapping):
            model = builder(**{k: _as_declared(v, parameters.get(k)) for k, v in args.items()})
        else:
            model = builder(*map(_as_declared, args, [*parameters.values(), *[None] * len(args)]))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        takes = listing(map(str, parameters.values()), 20, "")
        raise ModelError(
            f"Could not build {name}({takes}) with these `args`: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise ModelError(f"{name}() gave a {type(model).__name__}, and no torch module.")
    return model
