"""R's factors as targets."""

from ..run.losses import Coded
from ..utils.errors import warn
from ..utils.types import ArrayLike


def factor(codes: ArrayLike, levels: int) -> Coded:
    """Make targets of a factor's codes, which stand for classes only if no level is missing."""

    def check(wanted: int, because: str) -> None:
        if levels != wanted:
            noun = "level" if levels == 1 else "levels"
            warn(
                "levels",
                f"`y` is a factor with {levels} {noun}, numbered from 0, but "
                f"{because}. Give it all its levels in the model's order, or pass numbers.",
            )

    return Coded(codes, check)
