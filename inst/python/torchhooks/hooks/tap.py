"""The one tap on torch's forward hooks. It feeds a `Watcher` the calls of one site.

Values are copied inside the hook, before any in-place layer can reach them. A checkpoint's
recomputation is recognised, and is seen only by edits and by those who read gradients. An address
that names an operation or attention is reached through a port into the module's `forward`, and
one that names features is fed by the layer's dictionary.
"""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..inspection.dry_run import needed_hooks, skips_dry_run
from ..modules.call_stack import Arguments, CallArguments, Pass, current_pass, enclosing_calls
from ..modules.layers import ROOT, layer_names
from ..operations.function_mode import close_scope, drop_stale_scopes, open_scope
from ..utils import private
from ..utils.errors import CaptureError, index_origin, listing
from ..utils.nested import first_tensor, map_tensors, set_at, tensor_paths
from ..utils.types import Nested
from ..values.address import FEATURES, Address, Key
from ..values.layout import Layout
from ..values.value import LayerTensor
from .call import Call, Listener, current_layer
from .gradient_hooks import CallProbe
from .hook_tables import Entry, Tables
from .recompute import remember

_MAX_CHECKPOINTED_CALLS = 4096
_MASK_ARGUMENTS = {
    nn.MultiheadAttention: "key_padding_mask",
    nn.TransformerEncoderLayer: "src_key_padding_mask",
}

_tap_order = itertools.count()


@private.uncompiled
def _uncompiled(method: Callable[..., Any], *args: Any) -> Any:
    return method(*args)


class Tap:
    """The pair of torch hooks that connects one watcher to one address."""

    # Few layers need these, and a large model has thousands of taps.
    _checkpointed: deque[Call] | None = None
    _inlined: Pass | None = None  # compiled code leaves no frames to find the pass in
    _recomputing: Iterator[Call] | None = None
    # The thread and the pass of the latest call, which spare a search of the stack at its end.
    _begun: tuple[int, "weakref.ref[Pass]"] | None = None

    def __init__(self, watcher: Listener, address: Address, tables: Tables) -> None:
        self.address, self.layer, self._site = address, str(address), address.site
        self.watcher = weakref.ref(watcher)
        self.edits = watcher._edits
        self.order = sys.maxsize if watcher._is_dictionary else next(_tap_order)
        self._on_input = (address.part or watcher._part) == "input"
        self._inside = address.site.is_inside
        self._made_in = needed_hooks.get()
        self._kept_alive = None if watcher._only_stores else watcher
        self._entries: list[Entry] = []
        self._install(tables)

    def _install(self, tables: Tables) -> None:
        even_after_errors = (
            [] if tables.after_errors is None or not self._inside else [tables.after_errors]
        )
        self._entries += [
            Entry.add(tables.before, self._before, tables.before_with_kwargs),
            Entry.add(tables.after, self._after, tables.after_with_kwargs, *even_after_errors),
        ]
        # Edits run before all other hooks, in the order in which they were made.
        for table in (tables.before, tables.after) if self.edits else ():
            edits = [(tap.order, key) for key, tap in taps_in(table) if tap.edits]
            for _, key in sorted(edits, reverse=True):
                table.move_to_end(key, last=False)

    def remove(self) -> None:
        while self._entries:
            self._entries.pop().remove()
        self._kept_alive = None
        if self._inside:
            drop_stale_scopes()

    @contextmanager
    def recomputing(self, calls: list[Call]) -> Iterator[None]:
        """Edit the layer's next calls as these were edited, even if the edit is gone by now."""
        outer, self._recomputing = self._recomputing, iter(calls)
        was_removed = not self._entries
        try:
            if was_removed:
                self._install(Tables.of(calls[0].module))
            yield
        finally:
            self._recomputing = outer
            if was_removed:
                self.remove()

    def _listener(self) -> Listener | None:
        """Return the watcher, or None if it is gone, paused, or not meant to see this dry run."""
        watcher = self.watcher() if self._entries else None
        if watcher is None or (watcher.paused and self._recomputing is None):
            return None
        return None if skips_dry_run(watcher, self._made_in) else watcher

    def _tell(self, watcher: Listener, method: Callable[..., Any], *args: Any) -> Any:
        """Call a watcher's method, with the layer's name and its way of counting in force."""
        layer, origin = current_layer.set(self.layer), index_origin.set(watcher._index_origin)
        try:
            return method(*args)
        finally:
            current_layer.reset(layer)
            index_origin.reset(origin)

    # torch leaves out the keyword arguments when an earlier hook has just removed this one.
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(self._open, module, args, kwargs)
        return self._open(module, args, kwargs)

    def _after(self, module: nn.Module, *call_and_output: Any) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(self._close, call_and_output[-1])
        return self._close(call_and_output[-1])

    def _open(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher, self._begun = self._listener(), None
        if watcher is None:
            return None
        if private.is_parallel_replica(module) and not self.edits:
            raise CaptureError(
                f"Layer '{self.layer}' runs under DataParallel, where a hook would see only a part "
                "of each batch. Run the wrapped model itself, or use DistributedDataParallel.",
                self.layer,
            )
        run = current_pass()
        if run is None:
            run = self._inlined = Pass(None)
        if not watcher._hears(run):
            return None
        if self.address.part == FEATURES:
            return self._check_is_fed(module)
        if self._inside:
            return _enter(_Port(self, watcher, module, run), module, args, kwargs)
        call = self.begin(watcher, module, run, args, kwargs)
        self._begun = get_ident(), weakref.ref(run)
        return None if call.args is args and call.kwargs is kwargs else (call.args, call.kwargs)

    def _check_is_fed(self, module: nn.Module) -> None:
        dictionary = dictionary_on(module)
        if self.edits and (dictionary is None or dictionary.paused) and not private.in_backward():
            raise CaptureError(
                f"The edit of '{self.layer}' cannot apply, as that layer's dictionary has been "
                "removed or paused. Do the same to the edit.",
                self.layer,
            )

    @property
    def reaches_model(self) -> bool:
        """Return whether the model must go on with the very tensor that the tap gives back."""
        watcher = self.watcher()
        return self.edits or (watcher is not None and watcher._joins_graph)

    def hand_features(self, features: Tensor, encoded: LayerTensor) -> Tensor:
        """Make one call of the `features` of a layer's value, and return those to go on with."""
        watcher, run = self._listener(), current_pass() or self._inlined
        if watcher is None or run is None:
            return features
        self.begin(watcher, encoded.origin.module, run, (), {}, encoded)
        changed = self.end(run, features)
        return features if changed is None else changed

    def begin(
        self,
        watcher: Listener,
        module: nn.Module,
        run: Pass,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        encoded: LayerTensor | None = None,
    ) -> Call:
        """Open a call of the site: the module, an operation in it, or the features of `encoded`."""
        replayed = private.in_backward()  # by a checkpoint
        call = self._call(module, run, replayed)
        call.args, call.kwargs = args, kwargs
        if encoded is not None:
            call.encode(encoded)
        told = call.wanted and (self.edits or not replayed)
        if told:
            self._tell(watcher, _begin, watcher, call)
        if self.edits and (torch.is_grad_enabled() or private.in_custom_function()):
            remember(self.recomputing, watcher, call)
        probe = self._start_probe(watcher, call, replayed)
        run.open_calls.setdefault(self, []).append((call, told, probe))
        return call

    def _call(self, module: nn.Module, run: Pass, replayed: bool) -> Call:
        """Make and number the next call, or return the original of one that is being recomputed."""
        if self._recomputing is not None and (original := next(self._recomputing, None)):
            return original
        number = run.counts.get(self, 0)
        run.counts[self] = number + 1
        call = Call(self.layer, Key(self._site, number, run.step), module, self._on_input, run)
        if self.edits or not replayed:
            call.wanted = self.address.call in (None, number)
        if self.edits and replayed and private.in_recomputation():
            call.wanted = False  # the checkpoint has no record of it, so it was not edited then
        return call

    def _close(self, output: Nested) -> Nested:
        if self._inside:
            return _leave(output)
        begun, self._begun = self._begun, None
        begun_in = begun[1]() if begun and begun[0] == get_ident() else None
        return self.end(current_pass(begun_in) or self._inlined, output)

    def end(self, run: Pass | None, output: Nested) -> Nested:
        """Close the latest open call, and return the output to go on with, or None to keep it."""
        open_calls = run.open_calls.get(self) if run else None
        if not open_calls:
            return None
        call, told, probe = open_calls.pop()
        watcher = self._listener()
        try:
            if watcher is not None and told and call.wanted:
                output = self._tell(watcher, _end, watcher, call, output)
            return output if probe is None else probe.finish(output)
        finally:
            call.args, call.kwargs, call.run = (), {}, None

    def _start_probe(self, watcher: Listener, call: Call, replayed: bool) -> CallProbe | None:
        if not (watcher._grad_of_output or watcher._grad_of_input):
            return None
        if private.in_custom_function():  # its gradients come only when it is recomputed
            self._checkpointed = self._checkpointed or deque(maxlen=_MAX_CHECKPOINTED_CALLS)
            self._checkpointed.append(call)
        if not (call.wanted and torch.is_grad_enabled()):
            return None
        of_input = watcher._grad_of_input or call.on_input
        return CallProbe(call, partial(self._deliver, call, replayed), of_input)

    def _deliver(self, call: Call, replayed: bool, inputs: Nested, output: Nested) -> None:
        if replayed:
            if not self._checkpointed:
                return
            call = self._checkpointed.pop()  # gradients arrive in the reverse order of the calls
        watcher = self._listener()
        if watcher is not None and call.wanted:
            self._tell(watcher, watcher._gradients, call, inputs or {}, output)


def _begin(watcher: Listener, call: Call) -> None:
    watcher._start(call)
    if call.on_input and call.wanted and (inputs := watcher._value(call, call.inputs)) is not None:
        arguments = CallArguments(call.module, call.args, call.kwargs).with_inputs(inputs)
        call.args, call.kwargs = arguments.args, arguments.kwargs


def _end(watcher: Listener, call: Call, output: Nested) -> Nested:
    replacement = None if call.on_input else watcher._value(call, output)
    watcher._finish(call, output)
    return output if replacement is None else replacement


class _Port:
    """The link by which the operations in one call of a module reach a tap."""

    def __init__(self, tap: Tap, watcher: Listener, module: nn.Module, run: Pass) -> None:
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


def _enter(
    port: _Port, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Start to watch the operations in a module's call, and return any new arguments for it.

    torch's encoder passes nested tensors, which only its fused kernels take, so those are padded.
    """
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


def _leave(output: Nested) -> Nested:
    """Stop watching the operations. If `_enter` padded the input, return the output nested."""
    scope = close_scope()
    if scope is None or scope.note is None or output is None:
        return None
    path, rows = next(tensor_paths(output))
    unpadded = [row[:length] for row, length in zip(rows, scope.note, strict=True)]
    return set_at(output, path, torch.nested.as_nested_tensor(unpadded))


def taps_in(table: Mapping[int, Any]) -> Iterator[tuple[int, Tap]]:
    """Yield the taps in one of a module's hook tables, each with its key there."""
    for key, hook in list(table.items()):
        if isinstance(tap := getattr(hook, "__self__", None), Tap):
            yield key, tap


def dictionary_on(module: nn.Module) -> Listener | None:
    watchers = (tap.watcher() for _, tap in taps_in(private.forward_hooks(module)))
    return next((watcher for watcher in watchers if watcher and watcher._is_dictionary), None)


def feature_taps(module: nn.Module) -> list[Tap]:
    """Return the taps that want a module's features in this pass, with the edits first."""
    run = current_pass()
    taps = (tap for _, tap in taps_in(private.forward_hooks(module)))
    listeners = {tap: tap._listener() for tap in taps if tap.address.part == FEATURES}
    heard = (tap for tap, own in listeners.items() if own and (run is None or own._hears(run)))
    return sorted(heard, key=lambda tap: (not tap.edits, tap.order))
