"""Which of the attributes that a pass has written would steer the next pass."""

from contextlib import ExitStack
from functools import partial

from torch import nn

from ..core.dry_run import attempt
from ..core.nested import tensors
from ..core.replica import Replica
from .anatomy import runs, watch
from .facts import remembered
from .layout import Layout


class _Unusable:
    """It stands in for an attribute, and any use of it but counting up is an error."""

    __bool__ = __eq__ = __ne__ = None  # type: ignore[assignment]

    def __add__(self, other: object) -> "_Unusable":
        return self


def _run_without(sample: Layout, kind: type, name: str, copy: Replica) -> bool:
    tables = [vars(m) for m in copy.model.modules() if type(m) is kind and name in vars(m)]
    with ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, {name: table[name]})  # the copy may be the model itself
            table[name] = _Unusable()
        output = watch(sample, copy)
    return bool(tensors(output))


@remembered()
def _is_read(layout: Layout, kind: type, name: str) -> bool | None:
    sample = layout.few_rows()
    if attempt(layout.model, partial(_run_without, sample, kind, name)):
        return False
    return True if runs(sample) else None


def read_among(layout: Layout, written: list[tuple[nn.Module, str]]) -> list[tuple[nn.Module, str]]:
    """Those that a pass reads before it writes them, and those of which that is not known."""
    return [(m, name) for m, name in written if _is_read(layout, type(m), name) is not False]
