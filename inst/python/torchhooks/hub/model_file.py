"""Reading a file that holds a model or its weights. Its content tells which, not its name."""

import difflib
import pickle
import sys
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from ..utils.errors import ModelError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.packages import floors, missing, require

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".pt2", ".bin", ".tar", ".onnx", ".py")

Format = Literal["archive", "pickle", "safetensors", "exported"]

_PICKLE_START = b"\x80"
_SAFETENSORS_HEADER = 8  # bytes, which hold the length of the JSON that follows


def no_such_file(path: Path, argument: str = "name") -> ModelError:
    """Return the error for a path at which nothing lies, with files that may have been meant."""
    path = path.absolute()
    if not path.parent.is_dir():
        hint = f"Nor is there a folder '{path.parent}'. Check the working directory."
    elif near := difflib.get_close_matches(path.name, [p.name for p in path.parent.iterdir()]):
        hint = f"Did you mean {listing(near)}?"
    else:
        hint = "Check its spelling, and the working directory."
    return ModelError(f"`{argument}` is '{path}', but there is no such file. {hint}")


def _damaged(path: Path, detail: object = None) -> ModelError:
    return ModelError(
        f"'{path}' is truncated or damaged, as after a copy or a download that was cut short. "
        f"Get the file again.{f' ({detail})' if detail else ''}"
    )


def _archive_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] or name for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise _damaged(path) from None
    if members & {"archive_format", "serialized_exported_program.json"}:
        return "exported"
    if "constants.pkl" in members:
        raise ModelError(
            f"'{path}' is a TorchScript file, whose layers do not run hooks. Ask for the model's "
            "source and its state_dict(), or for a .pt2 file from torch.export."
        )
    if "data.pkl" not in members:
        raise ModelError(f"'{path}' is a zip archive that torch did not write. Unpack it first.")
    return "archive"


def file_format(path: Path) -> Format:
    """Return how a file is laid out, or refuse one that holds no model that can be used."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        return _archive_format(path)
    if start[_SAFETENSORS_HEADER : _SAFETENSORS_HEADER + 1] == b"{" and b"\0" in start:
        return "safetensors"
    if start.startswith(_PICKLE_START):
        return "pickle"
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"'{path}' is a Git LFS pointer, which stands in for a file that was not fetched. Run "
            "`git lfs pull` in its repository, or download the file itself."
        )
    if len(start) <= _SAFETENSORS_HEADER:
        raise _damaged(path)
    if start.lstrip().startswith(b"<"):
        raise ModelError(
            f"'{path}' is a web page, which a download saved in place of the model. Download it "
            "again, by the link to the file itself."
        )
    if path.suffix == ".py":
        raise ModelError(f"'{path}' is code. Give it as `source`, and the weights' file as `name`.")
    raise ModelError(
        f"'{path}' is no file that torch or safetensors wrote. A model from ONNX, Keras or another "
        "framework must be converted to torch first."
    )


def needs_trust(path: Path, what: str) -> ModelError:
    return ModelError(
        f"'{path}' {what}. Opening it runs any code that its author put there, with all your "
        "rights on this computer, so nothing was opened. If you would run a script from whoever "
        "made it, set `trust` to true. Otherwise ask for the weights alone, as a state_dict()."
    )


def _more_than_weights(path: Path, file_format: Format) -> ModelError:
    names = []
    if file_format == "archive":
        with suppress(pickle.UnpicklingError):  # its reader knows only some of pickle's codes
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    among = f" ({listing(names, 3)})" if names else ""
    return needs_trust(path, f"holds pickled Python objects{among}, and not just weights")


def _mention_namesake(found: object, name: str, source: ModuleType | None) -> None:
    """Warn if a pickle's class comes from a file beside `source`, which has one of that name."""
    own, home = getattr(source, name, found), sys.modules.get(getattr(found, "__module__", ""))
    files = [Path(getattr(module, "__file__", None) or "") for module in (source, home)]
    if own is not found and files[0].parent == files[1].parent:
        warn(
            "source",
            f"The model was saved with the '{name}' of '{files[1].name}', which is used, and not "
            f"with that of `source`. To use that one, give it as `architecture`.",
        )


def _pickle_module(path: Path, source: ModuleType | None) -> ModuleType:
    """Return a stand-in for `pickle` that also looks for classes in the user's `source`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # A class in the script that saved the file is recorded under "__main__".
            if module == "__main__" and hasattr(source, name):
                return getattr(source, name)
            try:
                found = super().find_class(module, name)
            except (ImportError, AttributeError) as error:
                package = module.partition(".")[0]
                if package in {*floors(), "fastai"} and package not in sys.modules:
                    raise missing(f"'{path}' was made with {package}.", package) from error
                if hasattr(source, name):
                    return getattr(source, name)
                raise ModelError(
                    f"'{path}' refers to '{name}' in the module '{module}', and does not hold its "
                    "code. Give the file that defines it as `source`, or install the version of "
                    f"the package that does. ({error})"
                ) from error
            _mention_namesake(found, name, source)
            return found

    stand_in = ModuleType(pickle.__name__)
    vars(stand_in).update(vars(pickle), Unpickler=Unpickler)
    return stand_in


@interruptible
def read_file(path: Path, trust: bool, source: ModuleType | None, is_copied: bool) -> Any:
    """Return what torch or safetensors saved in a file, with its tensors on the CPU.

    If they are only to be copied, they stay on disk, so an optimizer's state takes no memory.
    """
    layout = file_format(path)
    # torch maps only a file that it gets by name, and then goes by that name's ending.
    is_mapped = is_copied and layout == "archive" and path.suffix != ".safetensors"
    options: dict[str, Any] = {"map_location": "cpu", "mmap": is_mapped}
    if trust:
        options["pickle_module"] = _pickle_module(path, source)
    if layout == "safetensors":
        safetensors = require("safetensors")
        try:
            with safetensors.safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise _damaged(path, error) from error
    try:
        with path.open("rb") as opened, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(str(path) if is_mapped else opened, weights_only=not trust, **options)
    except pickle.UnpicklingError as error:
        if trust:
            raise _damaged(path, error) from error
        raise _more_than_weights(path, layout) from None
    except (EOFError, IndexError, RuntimeError) as error:
        if "magic number" in str(error):
            raise ModelError(
                f"'{path}' is a pickle that torch.save() did not write. Open it with Python's "
                "pickle.load() if you trust it."
            ) from error
        raise _damaged(path, error) from error
