"""A tap's way into a module's `forward`, for an address that names an operation or attention."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..modules.call_stack import Pass, enclosing_calls
from ..modules.layers import ROOT, layer_names
from ..operations.function_mode import close_scope, open_scope
from ..utils.errors import CaptureError, listing
from ..utils.nested import first_tensor, map_tensors, set_at, tensor_paths
from ..utils.types import Nested
from ..values.address import Address
from ..values.layout import Layout
from .call import Call, Listener

_MASK_ARGUMENTS = {
    nn.MultiheadAttention: "key_padding_mask",
    nn.TransformerEncoderLayer: "src_key_padding_mask",
}


class _Tap(Protocol):
    """What a port needs of a `Tap`, which it cannot import."""

    address: Address
    layer: str
    edits: bool
    order: int

    def begin(
        self,
        watcher: Listener,
        module: nn.Module,
        run: Pass,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call: ...

    def end(self, run: Pass | None, output: Nested) -> Nested: ...


class _Port:
    """The link by which the operations in one call of a module reach a tap."""

    def __init__(self, tap: _Tap, watcher: Listener, module: nn.Module, run: Pass) -> None:
        self.part, self.edits, self.order = tap.address.part, tap.edits, tap.order
        self.routes = tap.edits or watcher._joins_graph
        self._tap, self._watcher, self._module, self._run = tap, watcher, module, run
        self._owners: dict[nn.Module, None] = {}

    @property
    def layout(self) -> Layout:
        if self._run.layout is None:
            self._run.layout = Layout(enclosing_calls()[-1])
        layout: Layout = self._run.layout
        return layout

    @property
    def rows(self) -> int | None:
        return self.layout.size

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        call = self._tap.begin(self._watcher, self._module, self._run, args, kwargs)
        return call.args, call.kwargs

    def end(self, value: Nested) -> Nested:
        return self._tap.end(self._run, value)

    def attends_in(self, owner: nn.Module) -> None:
        """Note the module that computes an attention, and refuse a second under one address."""
        self._owners[owner] = None
        if len(self._owners) > 1:
            path, names = self._tap.address.path, layer_names(self._module)
            inner = (names.get(id(attention), ROOT) for attention in self._owners)
            paths = [path if name == ROOT else f"{path}.{name}" for name in inner]
            shown = listing(f"{full.removeprefix(f'{ROOT}.')}:{self.part}" for full in paths)
            raise CaptureError(
                f"There are several attentions under '{path}'. Name one, such as {shown}; "
                "transformer_parts() lists them all.",
                self._tap.layer,
            )

    def refuse(self, reason: str) -> None:
        raise CaptureError(f"'{self._tap.layer}' cannot be read, as {reason}.", self._tap.layer)


def _padded(rows: Tensor, width: int) -> Tensor:
    tensor = pad_sequence(list(rows.unbind()), batch_first=True)
    return nn.functional.pad(tensor, (0, 0, 0, width - tensor.shape[1]))


def enter(
    tap: _Tap,
    watcher: Listener,
    module: nn.Module,
    run: Pass,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Any] | None:
    """Start to watch the operations in a module's call, and return any new arguments for it.

    torch's encoder passes nested tensors, which only its fused kernels take, so those are padded.
    """
    port = _Port(tap, watcher, module, run)
    first = first_tensor((args, kwargs))
    argument = next((n for kind, n in _MASK_ARGUMENTS.items() if isinstance(module, kind)), None)
    if argument is None or first is None or not first.is_nested:
        open_scope(port)
        return None
    lengths = [len(row) for row in first.unbind()]
    width = max(*lengths, *(sequence.length for sequence in port.layout.sequences.values()), 0)
    mask = (torch.arange(width) >= torch.tensor(lengths)[:, None]).to(first.device)
    args, kwargs = map_tensors(lambda t: _padded(t, width) if t.is_nested else t, (args, kwargs))
    if (scope := open_scope(port)) is not None:
        scope.note = lengths
    return args, kwargs | {argument: mask}


def leave(output: Nested) -> Nested:
    """Stop watching the operations. If `enter` padded the input, return the output nested again."""
    scope = close_scope()
    if scope is None or scope.note is None or output is None:
        return None
    path, rows = next(tensor_paths(output))
    unpadded = [row[:length] for row, length in zip(rows, scope.note, strict=True)]
    return set_at(output, path, torch.nested.as_nested_tensor(unpadded))
