"""A test of whether an attribute that one pass has written would steer the next pass.

To tell state from what a pass merely leaves behind, a dry run is made with the attribute unusable.
"""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from ..modules.copies import ModelCopy
from ..utils.nested import tensors
from ..utils.tensors import agree, dense
from ..values.layout import Layout
from .dry_run import attempt
from .facts import remembered
from .watching import watch


class _Unusable:
    """A stand-in for an attribute, any use of which is an error, except counting up."""

    __bool__ = __eq__ = __ne__ = None  # type: ignore[assignment]

    def __add__(self, other: object) -> "_Unusable":
        return self


def _run_without(
    sample: Layout, module_type: type | None, name: str, copy: ModelCopy
) -> list[Tensor]:
    """Return the output's tensors when that attribute is unusable in all modules of that type."""
    tables = [vars(m) for m in copy.model.modules() if type(m) is module_type and name in vars(m)]
    with ExitStack() as stack:
        for table in tables:
            stack.callback(table.update, {name: table[name]})  # the copy may be the model itself
            table[name] = _Unusable()
        output = watch(sample, copy)
    return [dense(tensor) for tensor in tensors(output)]


@remembered()
def _is_read(layout: Layout, module_type: type, name: str) -> bool | None:
    sample = layout.few_rows()
    usual, without = (
        attempt(layout.model, partial(_run_without, sample, affected, name))
        for affected in (None, module_type)
    )
    if usual is None:
        return None
    return without is None or len(without) != len(usual) or not all(map(agree, usual, without))


def is_read(layout: Layout, module: nn.Module, name: str) -> bool:
    """Return whether a pass depends on the attribute's former value. If unknown, assume so."""
    return _is_read(layout, type(module), name) is not False
