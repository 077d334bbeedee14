"""Plain torch hooks in this package's padded batches, which must treat each row as if alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..inspection.infer_axes import infer_axes
from ..modules.blame import hand_on
from ..modules.call_stack import CallArguments, Pass, announcing, current_pass, enclosing_calls
from ..modules.layers import layer_names
from ..modules.models import held_objects
from ..utils.errors import warn
from ..utils.nested import get_at, map_tensors, set_at, tensor_paths, tensors
from ..utils.private import forward_hooks, forward_pre_hooks, in_backward, version_of
from ..utils.types import Nested
from ..values.address import Key, Site
from ..values.origin import Origin
from ..values.value import LayerTensor
from .unpadded import TokenMixing, by_length, has_our_padding, padded_among, spliced
from .watcher import Watcher

_NOT_THE_USERS = ("torchhooks.", "transformers.utils.", "torch.nn.utils")


def _home(hook: object) -> str:
    """Return the name of the Python module that defines a hook."""
    return str(getattr(getattr(hook, "__self__", hook), "__module__", ""))


def may_be_users(hook: object) -> bool:
    """Return whether an entry in a hook table is a plain hook, or one from `register_hook`."""
    is_listed = isinstance(hook, _StandIn | Watcher)
    return is_listed or not _home(hook).startswith(_NOT_THE_USERS)


def call_hook(hook: Callable[..., Any], layer: str, is_pre_hook: bool, *call: Any) -> Any:
    """Call a forward hook or pre-hook as torch does. Only one that mixes tokens is repeated."""
    run = current_pass()
    module, args, *rest = call
    if run is None or not has_our_padding(run.layout):
        return hand_on(hook, call)
    takes_kwargs = bool(rest if is_pre_hook else rest[:-1])  # a forward hook's last is the output
    arguments = CallArguments(module, args, rest[0] if takes_kwargs else {})
    site = "input" if is_pre_hook else "output"
    seen = {"input": arguments.inputs} | ({} if is_pre_hook else {"output": rest[-1]})
    counted_as = id(hook), id(module)
    number = run.counts[counted_as] = run.counts.get(counted_as, -1) + 1
    origin = Origin(Key(Site(layer), number), module, run.layout).within(enclosing_calls())
    before = map_tensors(torch.clone, seen)
    values = {
        path: infer_axes(
            LayerTensor(origin._replace(on_input=path[0] == "input"), path[1:], tensor)
        )
        for path, tensor in tensor_paths(before)
    }
    padded = padded_among(values)

    def outcome(seen: dict[str, Nested]) -> tuple[Any, Nested]:
        """Call the hook, and return its result and the value that the site then has."""
        passed = arguments.with_inputs(seen["input"])
        kwargs = [passed.kwargs] if takes_kwargs else []
        outputs = [] if is_pre_hook else [seen["output"]]
        result = hand_on(hook, (module, passed.args, *kwargs, *outputs))
        if result is None:
            return None, seen[site]
        if not is_pre_hook:
            return result, result
        if takes_kwargs:
            return result, CallArguments(module, *result).inputs
        new_args = result if isinstance(result, tuple) else (result,)
        return result, CallArguments(module, new_args, {}).inputs

    old = [(tensor, version_of(tensor)) for tensor in tensors(seen[site])]
    with TokenMixing(padded.values()) as mixing:
        result, new = outcome(seen)
    # An inference tensor counts no versions, so the numbers are compared too.
    is_same = [(id(t), version_of(t)) for t in tensors(new)] == [(id(t), n) for t, n in old]
    if is_same and all(map(torch.equal, tensors(before[site]), tensors(new))):
        return result
    changed = {path: value for path, value in values.items() if path[0] == site}
    if any(value.serves_rows and value.by_row.hides_padding for value in changed.values()):
        warn("padding", f"The hook on '{layer}' meets padding. Use `batch_size = 1`.")

    def merge(whole: Nested, part: Nested, rows: list[int]) -> Nested:
        for value in changed.values():
            new = spliced(value, get_at(whole, value.path), get_at(part, value.path), rows)
            whole = set_at(whole, value.path, new)
        return whole

    def again(cut: Nested, rows: list[int]) -> Nested:
        return outcome(map_tensors(torch.clone, cut))[1]

    if not mixing.seen:
        return result
    mended = by_length(f"The hook on '{layer}'", before, padded, again, merge, new)
    if not is_pre_hook:
        return mended
    replaced = arguments.with_inputs(mended)
    return (replaced.args, replaced.kwargs) if takes_kwargs else replaced.args


class _StandIn:
    """An entry that takes a plain hook's place in its table, and runs it through `call_hook`."""

    def __init__(self, hook: Callable[..., Any], layer: str, is_pre_hook: bool) -> None:
        self.plain_hook, self._layer, self._is_pre_hook = hook, layer, is_pre_hook
        self._run: Pass | None = None

    def __call__(self, *call: Any) -> Any:
        # A checkpoint recomputes outside the pass, and must take the same steps.
        self._run = self._run if in_backward() else current_pass()
        with announcing(self._run) if in_backward() else nullcontext():
            return call_hook(self.plain_hook, self._layer, self._is_pre_hook, *call)


@contextmanager
def unpadded_hooks(model: nn.Module) -> Iterator[None]:
    """Send the user's plain hooks through `call_hook` in the block, but not the model's own."""
    plain_hooks = [
        (module, table, key, hook)
        for module in model.modules()
        for table in (forward_pre_hooks(module), forward_hooks(module))
        for key, hook in table.items()
        if not _home(hook).startswith(_NOT_THE_USERS)
    ]
    held_by_model = {*held_objects(model), *map(id, model.modules())} if plain_hooks else set()
    names = layer_names(model) if plain_hooks else {}
    try:
        for module, table, key, hook in plain_hooks:
            if id(getattr(hook, "__self__", hook)) not in held_by_model:
                is_pre_hook = table is not forward_hooks(module)
                table[key] = _StandIn(hook, names.get(id(module), ""), is_pre_hook)
        yield
    finally:
        for _, table, key, hook in plain_hooks:
            if key in table:
                table[key] = hook
