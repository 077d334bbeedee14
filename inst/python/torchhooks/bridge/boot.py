"""The script that R runs to import the copy of this package that ships with the R package."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class _ReadOnlyLoader(importlib.machinery.SourceFileLoader):
    """A loader that writes no __pycache__, as an R package must not write into its library."""

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        pass


def boot(folder: str) -> ModuleType:
    """Import the package from `folder` without changing `sys.path`, and return `bridge.calls`.

    A copy that is already imported is used instead, so that classes agree.
    """
    if "torchhooks" not in sys.modules:
        folder = os.path.normpath(folder)
        for path, _, _ in os.walk(folder):
            finder = importlib.machinery.FileFinder(path, (_ReadOnlyLoader, [".py"]))
            sys.path_importer_cache[path] = finder
        file = os.path.join(folder, "__init__.py")
        loader = _ReadOnlyLoader("torchhooks", file)
        spec = importlib.util.spec_from_file_location("torchhooks", file, loader=loader)
        assert spec is not None
        sys.modules["torchhooks"] = package = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(package)
        except BaseException:
            for name in [name for name in sys.modules if name.partition(".")[0] == "torchhooks"]:
                del sys.modules[name]
            raise
    return importlib.import_module("torchhooks.bridge.calls")
