"""`read_dictionary` and `write_dictionary`: folders on disk or on the hub."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

from ...hub.files import ModelFiles, download_bars
from ...utils.errors import StoreError, TorchhooksError, listing
from ...utils.files import as_path, write_whole
from ...utils.packages import require
from ...utils.tensors import widened
from ...utils.types import FilePath
from ...values.dictionary import Dictionary, as_dictionary
from .formats import as_saelens, from_saelens, from_sparsify

_SETTINGS, _SAELENS, _SPARSIFY = "cfg.json", "sae_weights.safetensors", "sae.safetensors"
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/(.*?))?/*")


def _located(path: FilePath, revision: str | None) -> tuple[ModelFiles, str]:
    """Return the folder or repository, and the beginning of the files' names within it."""
    folder = as_path(path)
    if folder.is_dir():
        return ModelFiles(str(folder), {}), ""
    named = _ON_THE_HUB.fullmatch(path) if isinstance(path, str) else None
    if named is None or folder.exists() or Path(folder.parts[0]).is_dir():
        raise StoreError(f"There is no folder '{path}'. Give the one that holds {_SETTINGS}.")
    return ModelFiles(named[1], {"revision": revision}), f"{named[2]}/" if named[2] else ""


def read_dictionary(
    path: FilePath, center: bool | None = None, revision: str | None = None, progress: bool = False
) -> Dictionary:
    """Read a sparse autoencoder that SAELens, sparsify or `write_dictionary` saved.

    Standard, TopK and JumpReLU dictionaries are read, and no code is run. Any other kind, and any
    setting that is not implemented, is refused by name.

    Args:
        path: The folder that holds `cfg.json`. One on the hub is "owner/repository/folder".
        center: Whether the dictionary was fitted to vectors from which their own mean was taken,
            as TransformerLens can do to a residual stream. By default, as its files say.
        revision: The branch, tag or commit on the hub.
        progress: Whether to show the progress of a download.

    Returns:
        The dictionary, with any shift or centring of its input folded into the encoder.

    >>> folder = write_dictionary(fit_dictionary({"table": x}, "table", 8, k=2), "dictionary")
    >>> read_dictionary(folder).k
    2
    """
    load_file = require("safetensors.torch", "safetensors").load_file
    files, prefix = _located(path, revision)
    try:
        with nullcontext() if files.is_local else download_bars(progress):
            settings = files.find(prefix + _SETTINGS)
            found = settings and (files.find(prefix + _SAELENS) or files.find(prefix + _SPARSIFY))
        if not (settings and found):
            inner = sorted(f.parent.name for f in Path(path).glob(f"*/{_SETTINGS}"))
            examples = f", such as {listing(inner, 3)}" if inner else ""
            raise StoreError(
                f"'{path}' is no dictionary, which has {_SETTINGS} beside {_SAELENS} or "
                f"{_SPARSIFY}. Add the folder of one layer{examples}."
            )
        weights = {name: widened(weight) for name, weight in load_file(found).items()}
        convert = from_saelens if found.name == _SAELENS else from_sparsify
        return convert(json.loads(settings.read_bytes()), weights, center)
    except TorchhooksError:
        raise
    except Exception as error:  # the hub, JSON and safetensors each have errors of their own
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StoreError(f"Cannot read '{path}' as a dictionary: {cause}") from error


def write_dictionary(dictionary: Dictionary, path: FilePath, overwrite: bool = False) -> Path:
    """Write a dictionary as a folder that `read_dictionary` and SAELens load.

    Args:
        dictionary: What `fit_dictionary` or `read_dictionary` gave. It is written in float32.
        path: The folder, which is made if need be.
        overwrite: Whether to replace a dictionary that is there.

    Returns:
        The folder.

    >>> folder = write_dictionary(fit_dictionary({"table": x}, "table", 8, k=2), "dictionary")
    >>> sorted(file.name for file in folder.iterdir())
    ['cfg.json', 'sae_weights.safetensors']
    """
    save = require("safetensors.torch", "safetensors").save
    (settings, weights), folder = as_saelens(as_dictionary(dictionary)), as_path(path)
    if not overwrite and any((folder / n).exists() for n in (_SETTINGS, _SAELENS, _SPARSIFY)):
        raise StoreError(f"'{folder}' holds a dictionary. Choose another `path`, or `overwrite`.")
    text = json.dumps(settings, indent=2).encode()
    write_whole(folder / _SAELENS, lambda file: file.write(save(weights)))
    write_whole(folder / _SETTINGS, lambda file: file.write(text))
    return folder
