"""The location of a pretrained model's files, so that all come from one place and revision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..utils.errors import InputError, MissingPackageError, warn
from ..utils.interrupts import interruptible
from ..utils.packages import require
from ..utils.switches import process_wide, switched
from .config import main_input, transformers_config

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
WAY_OUT = "Prepare the input yourself and pass arrays, tensors or a data loader."

_ATTRIBUTE = "torchhooks_files"  # a plain dictionary, so that a copy or a pickle keeps it
_access_tokens: dict[str, Any] = {}  # by model name, since no pickle may hold a secret


@process_wide
def _errors_only(logging: ModuleType) -> Iterator[None]:
    with switched(logging, "_tqdm_active", False), ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        yield


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """Yield transformers with its log lines and its bar for weights off, as they flood a report."""
    transformers = require("transformers")
    try:
        with _errors_only(transformers.utils.logging):
            yield transformers
    except MissingPackageError:
        raise
    except ImportError as error:
        raise MissingPackageError(
            f"{' '.join(str(error).split())} transformers looks for packages only when it is "
            "first imported, so start a new session once they are there."
        ) from error


@contextmanager
def download_bars(show: bool) -> Iterator[None]:
    """Hide the hub's progress bars within a block, unless `show`."""
    hub = require("huggingface_hub.utils", "huggingface_hub")
    with ExitStack() as stack:
        if not show and not hub.are_progress_bars_disabled():
            hub.disable_progress_bars()
            stack.callback(hub.enable_progress_bars)
        yield


class ModelFiles:
    """A folder, or a repository on the hub with the options that reach it."""

    _may_be_of_any_revision = False  # transformers 5 does not record which one it loaded

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.is_local = name, Path(name).is_dir()
        self.options = {key: value for key, value in options.items() if value is not None}
        self._fetched: dict[str, Path] = {}

    @classmethod
    def of(cls, model: nn.Module) -> "ModelFiles | None":
        """Return where a model came from, even if transformers loaded it without us."""
        config = transformers_config(model)
        if (noted := vars(model).get(_ATTRIBUTE)) is not None:
            token = _access_tokens.get(noted["name"])
            return cls(noted["name"], noted["options"] | {"token": token})
        if config is None or not config.name_or_path:
            return None
        files = cls(config.name_or_path, {"revision": getattr(config, "_commit_hash", None)})
        files._may_be_of_any_revision = not (files.is_local or hasattr(config, "_commit_hash"))
        return files

    def note_on(self, model: nn.Module) -> None:
        """Record this location on the model and on its towers, which can be run by themselves."""
        options = dict(self.options)
        if "token" in options:
            _access_tokens[self.name] = options.pop("token")
        for module in model.modules():
            if main_input(module):
                vars(module)[_ATTRIBUTE] = {"name": self.name, "options": options}

    @interruptible
    def fetch(self, file: str) -> Path:
        """Return the local path of one of the model's files, downloading it if need be."""
        if self.is_local:
            return Path(self.name, file)
        if file not in self._fetched:
            download = require("huggingface_hub").hf_hub_download
            self._fetched[file] = Path(download(self.name, file, **self.options))
        return self._fetched[file]

    def find(self, file: str) -> Path | None:
        """Fetch a file that a model need not have, or return None if it has none."""
        try:
            path = self.fetch(file)
        except require("huggingface_hub.errors", "huggingface_hub").EntryNotFoundError:
            return None
        return path if path.exists() else None

    @interruptible
    def load(self, loader: Any, **options: Any) -> Any:
        """Call `from_pretrained` of a transformers class on these files.

        With `local_files_only` it gets the cached folder, since some loaders ask the hub about a
        name whatever they are told.
        """
        if self.options.get("local_files_only"):
            return loader.from_pretrained(str(self.fetch("config.json").parent), **options)
        return loader.from_pretrained(self.name, **self.options, **options)

    def _settle_revision(self) -> None:
        """Take the revision that the model must have come from, as the cache has no other."""
        cache = Path(require("huggingface_hub.constants", "huggingface_hub").HF_HUB_CACHE)
        snapshots = cache / f"models--{self.name.replace('/', '--')}" / "snapshots"
        commits = [file.parent.name for file in snapshots.glob("*/config.json")]
        self._may_be_of_any_revision = False
        if len(commits) == 1:
            self.options["revision"] = commits[0]
        else:
            warn(
                "revision",
                f"transformers does not record which revision of '{self.name}' it loaded, so the "
                "input is prepared as for the latest. For another, use load_model(revision = ).",
            )

    def is_known_to_lack(self, file: str) -> bool:
        """Return whether a file that was not found is absent, rather than just not in the cache."""
        if self.is_local:
            return True
        options = {key: self.options.get(key) for key in ("cache_dir", "revision")}
        cached = require("huggingface_hub").try_to_load_from_cache(self.name, file, **options)
        return cached is not None

    def preprocessing(self, auto_class: str) -> Any:
        """Load a tokenizer, image processor or feature extractor by the name of its Auto class."""
        with quiet_transformers() as transformers, download_bars(False):
            if self._may_be_of_any_revision:
                self._settle_revision()
            try:
                return self.load(getattr(transformers, auto_class), trust_remote_code=False)
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise InputError(
                    f"Could not load the preprocessing of '{self.name}'. {WAY_OUT} ({error})"
                ) from error
