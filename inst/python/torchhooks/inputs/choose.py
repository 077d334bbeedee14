"""Choosing the source for an input."""

import os
from typing import Any

from torch import nn

from ..hub.config import main_input
from ..hub.feature_extractor import takes_sounds
from ..hub.files import WAY_OUT, ModelFiles
from ..hub.pictures import has_configuration, pictures_for
from ..modules.models import hookable_module, is_learner, type_name, unwrap
from ..utils.errors import InputError
from ..utils.random_state import kept_random_state
from ..utils.types import FilePath, Input, Model
from .arrays import ArraySource
from .combined import CombinedSource, is_combined
from .described import Described, Images, Sounds, Texts, as_strings, check_name_count, names_of_rows
from .files import expanded, is_folder, listed_files
from .images import ImageSource, ListedSource, listed_pictures
from .learners import in_learners_order, learner_images, mention_new_levels, takes_pictures
from .loaders import LoaderSource, is_loader
from .sounds import SoundSource
from .source import Source
from .word_sources import AnyTexts, text_source
from .words import Words


def _files(
    kind: type[Described], paths: list[FilePath], names: list[str] | None, noun: str
) -> Described:
    """Describe plain paths as files, which name their rows only if a folder is among them."""
    files, file_names = listed_files(paths, names, noun)
    return kind(files, file_names if any(map(is_folder, paths)) else names)


def _described(model: nn.Module, strings: list[FilePath], names: list[str] | None) -> Described:
    """Describe plain strings as whatever the model takes: pictures, sounds or texts."""
    if has_configuration(model):
        return _files(Images, strings, names, "image")
    if takes_sounds(model):
        return _files(Sounds, strings, names, "sound")
    if main_input(model) == "input_ids" and ModelFiles.of(unwrap(model)):
        return Texts([os.fspath(string) for string in strings], names)
    raise InputError(
        f"{type_name(model)} does not say how to prepare image files or sentences; pretrained "
        "models from load_model() do. Say it with as_images(x, size, crop, mean, sd), "
        f"as_sounds(x, rate) or as_texts(x). Or: {WAY_OUT}"
    )


def _for_module(model: nn.Module, x: Input) -> Source:
    if isinstance(x, Images):
        return ImageSource(model, x, pictures_for(model, x.settings))
    if isinstance(x, Sounds):
        return SoundSource(model, x)
    if isinstance(x, AnyTexts):
        return text_source(model, x)
    if is_combined(x):
        return CombinedSource(model, x, _for_module)
    if (pictures := listed_pictures(model, x)) is not None:
        return ListedSource(model, pictures)
    return ArraySource(model, x)


def _for_learner(
    learner: Any, x: Input, strings: list[Any] | None, names: list[str] | None
) -> Source | None:
    """Return a source for items that the Learner prepares itself, or None for any other input."""
    if strings and takes_pictures(learner) and any(map(os.path.exists, map(expanded, strings))):
        x = _files(Images, strings, names, "image")
    if isinstance(x, Images):
        return learner_images(learner, x)
    x = x.as_texts() if isinstance(x, Words) else x
    if isinstance(x, Texts) and not (x.pair or x.decoder or x.max_length):
        strings, names = x.items, x.names
    if strings is None and not hasattr(x, "columns"):
        return None
    if strings is None:
        mention_new_levels(learner, x)
    items = strings or in_learners_order(learner, x)
    source = LoaderSource(hookable_module(learner), learner.dls.test_dl(items))
    source.names = names
    return source


def _choose(model: Model, x: Input, names: list[str] | None) -> Source:
    module, strings = hookable_module(model), as_strings(x)
    if hasattr(x, "loaders"):
        raise InputError("Give one of the fastai loaders, such as `train` or `valid`, not the set.")
    if strings:
        check_name_count(names, len(strings))
    if not (strings or is_loader(x) or is_learner(model) or isinstance(x, Described | dict | list)):
        return _for_module(module, x)
    with kept_random_state():  # samplers, transforms and first imports may draw random numbers
        if is_loader(x):
            return LoaderSource(module, x)
        if is_learner(model) and (source := _for_learner(model, x, strings, names)) is not None:
            return source
        return _for_module(module, x if strings is None else _described(module, strings, names))


def source_for(
    model: Model, x: Input, names: list[str] | None = None, skips: bool = False
) -> Source:
    """Return the source that serves `x` to the model in batches.

    `names` names the rows. With `skips`, rows whose files cannot be read are left out.
    """
    names = names_of_rows(x, names)
    source = _choose(model, x, names)
    if source.size == 0:
        raise InputError("`x` has no rows.")
    # A source made from strings has used the names already, and may have expanded folders.
    keeps_its_names = bool(source.names) and as_strings(x) is not None
    if names and not keeps_its_names:
        source.names = names
    check_name_count(source.names, source.size)
    source.skipped = {} if skips else None
    source.check_files()
    return source
