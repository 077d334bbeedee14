"""Optional packages, which are imported when first needed."""

import importlib
from functools import cache
from pathlib import Path
from types import ModuleType

from .errors import MissingPackageError


@cache
def floors() -> dict[str, str]:
    """Return the lowest supported version of each optional package."""
    lines = Path(__file__).parents[1].joinpath("optional.txt").read_text().splitlines()
    pairs = (line.split()[1].split(">=") for line in lines if not line.startswith("#"))
    return dict(pairs)


def missing(problem: str, *packages: str) -> MissingPackageError:
    """Return an error that states the problem and the command that installs the packages."""
    wanted = (f"'{name}>={floors()[name]}'" if name in floors() else name for name in packages)
    error = MissingPackageError(f"{problem} Install it with `pip install {' '.join(wanted)}`.")
    error.packages = packages
    return error


def require(module: str, *packages: str) -> ModuleType:
    """Import an optional dependency, which installing `packages` provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as cause:
        problem = f"This needs a Python package that is missing ({cause})."
        raise missing(problem, *packages or [module.partition(".")[0]]) from cause
