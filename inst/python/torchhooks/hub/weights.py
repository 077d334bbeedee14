"""Finding a model's weights in a checkpoint, and loading all of them or none."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..modules.copies import on_meta
from ..modules.models import type_name
from ..utils.errors import ArgumentError, ModelError, listing, shape_text, warn
from ..utils.private import COMPILED_CHILD, STATE_VERSIONS

State = Mapping[str, Any]

_WRAPPERS = ("module", COMPILED_CHILD)  # what DataParallel and torch.compile put into the keys
_MOST_LEVELS = 4
_MOST_LISTED = 10


def entries(content: object, place: str = "", level: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield a checkpoint and everything in its dictionaries and lists, under dotted names."""
    yield place, content
    if isinstance(content, Mapping | list | tuple) and level < _MOST_LEVELS:
        for key, member in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from entries(member, f"{place}.{key}".removeprefix("."), level + 1)


def _renamed(state: State, rename: Mapping[str, str]) -> State:
    """Keep the keys in `rename`, under their new names, with the versions of their layers."""
    renamed = OrderedDict((new, state[old]) for old, new in rename.items())
    versions = getattr(state, STATE_VERSIONS, {})
    carried: dict[str, Any] = {}
    for old, new in rename.items():
        while old and new:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            carried |= {new: versions[old]} if old in versions else {}
    setattr(renamed, STATE_VERSIONS, carried)
    return renamed


def states_in(content: object, part: str | None = None) -> dict[str, State]:
    """Return each dictionary of weights in a checkpoint by its place, or those under `part`."""
    states = {}
    for place, entry in entries(content):
        state = entry.state_dict() if isinstance(entry, nn.Module) else entry
        is_named = isinstance(state, Mapping) and all(isinstance(key, str) for key in state)
        if is_named and any(isinstance(value, Tensor) for value in state.values()):
            states[place] = state
    if part is None:
        return states
    chosen = {}
    for place, state in states.items():
        full = {key: f"{place}.{key}".removeprefix(".") for key in state}
        if kept := {k: k for k in state if full[k].startswith(f"{part}.")}:
            chosen[place] = _renamed(state, kept)
    if not chosen:
        places = [place for place in states if "optimizer" not in place] or states
        heads = (f"{p}.{k.partition('.')[0]}".removeprefix(".") for p in places for k in states[p])
        parts = listing(dict.fromkeys(heads), _MOST_LISTED)
        raise ArgumentError(f"The file has no `part` '{part}'. It has {parts}.")
    return chosen


def _unwrapped(key: str) -> str:
    return ".".join(segment for segment in key.split(".") if segment not in _WRAPPERS)


class _Fit(NamedTuple):
    """One reading of a checkpoint: the weights under `name`, by the model's own keys."""

    name: str
    state: State
    matches: int
    others: list[str]  # the weights beside them, which lack their prefix


def _fits(place: str, state: State, wanted: State) -> Iterator[_Fit]:
    """Yield a reading for each prefix under which some of the wanted keys are found."""
    own = {_unwrapped(key): key for key in wanted}
    prefixes = {""}
    if state.keys() != wanted.keys():
        cuts = ((key, n + 1) for key in state for n, sign in enumerate(key) if sign == ".")
        prefixes |= {key[:n] for key, n in cuts if _unwrapped(key[n:]) in own}
    for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
        rename = {key: key.removeprefix(prefix) for key in state if key.startswith(prefix)}
        rename = {k: n if n in wanted else own.get(_unwrapped(n), n) for k, n in rename.items()}
        # Counters and settings may lie beside the weights.
        rename = {k: n for k, n in rename.items() if n in wanted or isinstance(state[k], Tensor)}
        if len(set(rename.values())) == len(rename):
            others = [k for k, v in state.items() if k not in rename and isinstance(v, Tensor)]
            matches = sum(name in wanted for name in rename.values())
            name = f"{place}.{prefix}".strip(".")
            yield _Fit(name, _renamed(state, rename), matches, others)


def _tied_groups(wanted: State) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for key, tensor in wanted.items():
        groups.setdefault(id(tensor), []).append(key)
    return [keys for keys in groups.values() if len(keys) > 1 and torch.is_tensor(wanted[keys[0]])]


def _equal(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return one is other or repr(one) == repr(other)
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and (one.equal(other) or torch.allclose(one, other, 0, 0, equal_nan=True))


def _problems(model: nn.Module, wanted: State, fit: _Fit) -> list[str]:
    """Return a sentence on each kind of misfit. A trial on a copy lets layers convert old keys."""
    state = fit.state
    misshapen = {
        key: f"'{key}' is {shape_text(value.shape)} in the file and "
        f"{shape_text(wanted[key].shape)} in the model"
        for key, value in state.items()
        if torch.is_tensor(value)
        and torch.is_tensor(wanted.get(key))
        and not is_lazy(wanted[key])
        and value.shape != wanted[key].shape
        and not (value.shape == (1,) and not wanted[key].ndim)
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fitting = _renamed(state, {key: key for key in state if key not in misshapen})
            absent, extra = on_meta(model).model.load_state_dict(fitting, strict=False)
    except (RuntimeError, ValueError, KeyError, NotImplementedError):  # as packed weights do
        absent, extra = [k for k in wanted if k not in state], [k for k in state if k not in wanted]
    untied = []
    for keys in _tied_groups(wanted):  # a file need only have one of them
        if present := [key for key in keys if key in state]:
            absent = [key for key in absent if key not in keys]
            untied += (
                present if not all(_equal(state[present[0]], state[k]) for k in present) else []
            )
    kinds = {
        "Missing from the file": [f"'{key}'" for key in absent if key not in misshapen],
        "Extra in the file": [f"'{key}'" for key in (*extra, *fit.others)],
        "Of another shape": list(misshapen.values()),
        "Tied in the model, but different in the file": [f"'{key}'" for key in untied],
    }
    return [f"{kind}: {listing(keys, _MOST_LISTED, '')}." for kind, keys in kinds.items() if keys]


def _chosen(model: nn.Module, states: Mapping[str, State], file: str) -> State:
    wanted = model.state_dict(keep_vars=True)
    fits = [fit for place, state in states.items() for fit in _fits(place, state, wanted)]
    if not fits:
        raise ModelError(f"'{file}' holds no weights by name, as a state_dict() has them.")
    most = max(fit.matches for fit in fits)
    # Keys that a layer converts from an older form have no match, so each whole is tried too.
    best = [fit for fit in fits if fit.matches == most or (fit.name in states and fit.matches)]
    best.sort(key=lambda fit: (-fit.matches, -len(fit.state)))
    whole = [fit for fit in best if not _problems(model, wanted, fit._replace(others=[]))]
    if any(not _equal(fit.state.get(k), v) for fit in whole[1:] for k, v in whole[0].state.items()):
        raise ModelError(
            f"'{file}' has several sets of weights that fit: "
            f"{listing(fit.name or '(the file itself)' for fit in whole)}. Choose one with `part`."
        )
    if usable := [fit for fit in whole if not fit.others]:
        return usable[0].state
    fit = (whole or best)[0]
    advice = "Check `architecture` and its `args`."
    if whole:
        advice = f'To load only those that fit, give part = "{fit.name}".'
    raise ModelError(
        f"The weights in '{file}' do not fit {type_name(model)}, so none were loaded. "
        f"{' '.join(_problems(model, wanted, fit))} {advice}"
    )


def _is_rounded(buffer: Tensor, saved: object) -> bool:
    if not isinstance(saved, Tensor) or saved.dtype == buffer.dtype or buffer.is_meta:
        return False
    return saved.shape == buffer.shape and not _equal(buffer.cpu().to(saved.dtype), saved)


def load_weights(model: nn.Module, states: Mapping[str, State], file: str) -> None:
    """Copy the one set of weights that fits into the model, or raise and leave it as it is."""
    state = _chosen(model, states, file)
    names = [name for name, _ in model.named_parameters() if name in state]
    types = {state[name].dtype for name in names if state[name].is_floating_point()}
    if types == {torch.float64}:  # or the weights would be rounded
        model.double()
    model.load_state_dict(state, strict=False)
    if rounded := [
        name for name, buffer in model.named_buffers() if _is_rounded(buffer, state.get(name))
    ]:
        warn(
            "precision",
            f"The model's type for {listing(rounded)} is narrower than the file's, so their values "
            "were rounded. Give them the file's type in the architecture.",
        )
