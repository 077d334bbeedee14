"""Choosing the source for an input."""

import os
from typing import Any

import numpy as np

from ..core.errors import InputError, position
from ..core.guard import kept_random_state
from ..core.models import hookable_module, is_learner
from ..hub.prepare import Sentences, preparer_of
from .arrays import ArraySource
from .batch import Source
from .images import ImageSource
from .loaders import LoaderSource, is_loader
from .text import TextSource

_STRING = str | os.PathLike


def _as_strings(x: Any) -> list[Any] | None:
    if isinstance(x, _STRING):
        return [x]
    listed = isinstance(x, list | tuple) or getattr(getattr(x, "dtype", None), "kind", "f") in "OUT"
    if not listed or not isinstance(next(iter(x), None), _STRING):
        return None
    for index, item in enumerate(x):
        if not isinstance(item, _STRING):
            raise InputError(f"Item {position(index)} of `x` is {item!r}, but others are strings.")
    return list(x)


def _row_names(x: Any) -> list[str] | None:
    index = getattr(x, "index", None)
    named = hasattr(index, "dtype") and np.asarray(index).dtype.kind in "OUT"
    return [str(name) for name in np.asarray(index)] if named else None


def _choose(model: Any, x: Any) -> Source:
    module = hookable_module(model)
    strings = _as_strings(x)
    items = is_learner(model) and (strings is not None or hasattr(x, "columns"))
    if items or is_loader(x):
        with kept_random_state():  # samplers and transforms draw from it
            return LoaderSource(module, model.dls.test_dl(strings or x) if items else x)
    if hasattr(x, "loaders"):
        raise InputError("Give one of the fastai loaders, such as `train` or `valid`, not the set.")
    if strings is None:
        return ArraySource(module, x)
    with kept_random_state():  # and so may a library's first import
        prepare = preparer_of(module)
    if isinstance(prepare, Sentences):
        return TextSource(module, [os.fspath(string) for string in strings], prepare)
    return ImageSource(module, strings, prepare)


def source_for(model: Any, x: Any, names: list[str] | None = None) -> Source:
    source = _choose(model, x)
    if source.size == 0:
        raise InputError("`x` has no rows.")
    source.names = _row_names(x) if names is None or not len(names) else list(map(str, names))
    if source.names and source.size not in (None, len(source.names)):
        raise InputError(f"`x` has {source.size} rows, but there are {len(source.names)} names.")
    return source
