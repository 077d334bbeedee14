"""Importing the file that defines a user's model, as if it were run from its own folder.

Projects reuse names such as `model` and `utils`. So each import starts without the modules that
earlier ones brought, and gives back any other module that a neighbour's name displaced.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from ..utils.errors import ModelError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.random_state import kept_random_state
from ..utils.switches import switched
from .model_file import no_such_file

_INDENTED_IMPORT = re.compile(r"^[ \t]+(?:from|import) +(\w+)", re.MULTILINE)
_brought: dict[str, ModuleType] = {}  # they stay in `sys.modules`, so that their models pickle


def _top(name: str) -> str:
    return name.partition(".")[0]


def _lies_in(module: object, name: str, folders: list[Path]) -> bool:
    """Return whether a top-level module was imported from one of these folders."""
    spec = getattr(module, "__spec__", None)
    places = getattr(spec, "submodule_search_locations", None) or [getattr(spec, "origin", None)]
    return any(
        Path(place).resolve().parent in folders and Path(place).stem == name
        for place in places
        if place
    )


def _modules_under(tops: set[str]) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.items() if _top(name) in tops}


def _displaced(folders: list[Path]) -> dict[str, ModuleType]:
    """Return the imported modules that have the name of a neighbour, but lie elsewhere."""
    files = (file for folder in folders for file in folder.glob("*.py"))
    packages = (file.parent for folder in folders for file in folder.glob("*/__init__.py"))
    names = {path.stem for path in (*files, *packages)} - {"__main__", *sys.stdlib_module_names}
    imported = names & sys.modules.keys()
    return _modules_under({n for n in imported if not _lies_in(sys.modules[n], n, folders)})


def _hide_brought() -> None:
    for name, module in _brought.items():
        if sys.modules.get(name) is module:
            del sys.modules[name]


@contextmanager
def without_earlier_sources() -> Iterator[None]:
    """Hide the modules that earlier sources brought, as a pickle may mean others of their names."""
    _hide_brought()
    try:
        yield
    finally:
        sys.modules.update({n: module for n, module in _brought.items() if n not in sys.modules})


def _mention_late_imports(earlier: dict[str, ModuleType]) -> None:
    """Warn if an earlier source imports inside a function what is now another project's."""
    files = {name: getattr(module, "__file__", None) for name, module in earlier.items()}
    code = "\n".join(
        Path(f).read_text(errors="replace") for f in files.values() if f and Path(f).is_file()
    )
    late = set(_INDENTED_IMPORT.findall(code)) & files.keys() & _brought.keys()
    if replaced := sorted(n for n in late if getattr(_brought[n], "__file__", None) != files[n]):
        warn(
            "source",
            f"An earlier `source` imports {listing(replaced)} inside a function, and from now on "
            "gets this source's module of that name. Load its model again before you use it, or "
            "move that import to the top of its file.",
        )


@contextmanager
def _importing_from(folders: list[Path]) -> Iterator[None]:
    _hide_brought()
    earlier = dict(_brought)
    _brought.clear()
    displaced = _displaced(folders)
    for name in displaced:
        del sys.modules[name]
    path, before = list(sys.path), set(sys.modules)
    sys.path[:0] = map(str, folders)
    importlib.invalidate_caches()
    try:
        with switched(sys, "dont_write_bytecode", True):
            yield
    finally:
        new = {name for name in sys.modules.keys() - before if name == _top(name)}
        folders = [*folders, *(Path(added).resolve() for added in sys.path if added not in path)]
        neighbours = {name for name in new if _lies_in(sys.modules[name], name, folders)}
        sys.path[:] = path
        elsewhere = [place for place in path if Path(place).absolute() not in folders]
        shadowing = {name for name in neighbours if PathFinder.find_spec(name, elsewhere)}
        for name in _modules_under(shadowing | set(map(_top, displaced))):
            del sys.modules[name]
        _brought.update(_modules_under(neighbours))
        sys.modules.update(displaced)
    _mention_late_imports(earlier)


@interruptible
def _run(name: str, file: Path) -> ModuleType:
    """Run a file afresh as the module of that name."""
    if package := name.rpartition(".")[0]:
        importlib.import_module(package)
    loader = SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    is_taken = name in sys.modules and not package and name in sys.stdlib_module_names
    if not is_taken:
        sys.modules[name] = module
    # From the text, since cached bytecode misses an edit within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


@contextmanager
def imported(source: Path) -> Iterator[ModuleType]:
    """Run a Python file, and provide its module. Within the block, its neighbours can be imported.

    A file inside a package is imported as a part of it.
    """
    if not source.is_file():
        raise no_such_file(source, "source")
    root = (source := source.resolve()).parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    parts = [*source.parent.relative_to(root).parts, source.stem.replace(".", "_")]
    name = ".".join(parts).removesuffix(".__init__")
    with _importing_from(list(dict.fromkeys([root, source.parent]))):
        try:
            with kept_random_state():
                module = _run(name, source)
        except (Exception, SystemExit) as error:
            raise ModelError(
                f"Running `source` '{source}' failed with {type(error).__name__}: {error}. It is "
                "run as an import is, so a script's own work belongs under "
                '`if __name__ == "__main__":`.'
            ) from error
        yield module
