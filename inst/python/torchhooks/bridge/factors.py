"""R's factors as targets."""

from typing import Any

from ..run.losses import Coded
from ..utils.errors import warn


def factor(codes: Any, levels: int) -> Coded:
    """Its codes stand for classes only if no level is missing."""

    def check(wanted: int, because: str) -> None:
        if levels != wanted:
            warn(
                "levels",
                f"`y` is a factor with {levels} level{'s' * (levels != 1)}, numbered from 0, but "
                f"{because}. Give it all its levels in the model's order, or pass numbers.",
            )

    return Coded(codes, check)
