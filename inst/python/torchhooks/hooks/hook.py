"""`Hook` and `Hooks`: run a function on a layer's values, or just keep them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, check_function
from ..core.layers import ROOT, ByLayer, Layers, by_call, select_layers
from ..core.models import as_module, check_hookable, is_model, type_name
from ..core.nested import map_tensors
from . import silence
from .buffers import Buffers
from .call import Call, takes_layer
from .in_graph import branch, copy_in_graph, outside_checkpoints
from .watcher import Watcher, check_attached, state_of

HookFunction = Callable[..., Any]


class _Result(NamedTuple):
    order: int
    value: Any


def _the_output(module: nn.Module, input: Any, output: Any) -> Any:
    return output


def _gathered(tensor: Tensor) -> Tensor:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return tensor
    parts: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, tensor.cpu())  # ranks may differ in rows
    return (torch.cat(parts) if tensor.ndim else torch.stack(parts)).to(tensor.device)


class Hook(Watcher):
    """Call `hook_func(module, input, output)` whenever `m` runs, and keep its result in `stored`.

    The function gets copies, and what it returns never reaches the model. With `is_forward=False`
    it gets the gradients of the inputs and outputs instead. With `gather`, values are joined over
    the processes of torch.distributed, so every process must run the layer.
    """

    _latest: Any

    def __init__(
        self,
        m: Any,
        hook_func: HookFunction,
        is_forward: bool = True,
        detach: bool = True,
        cpu: bool = False,
        gather: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        module = as_module(m)
        check_function(hook_func, "hook_func")
        if gather and not detach:
            raise ArgumentError("Gathered values leave the graph, so `gather` needs `detach`.")
        self.name = name or type_name(module)
        check_hookable(self.name, module)
        self.hook_func: HookFunction | None = hook_func
        self.is_forward, self.detach, self.cpu, self.gather = is_forward, detach, cpu, gather
        self._only_stores = hook_func is _the_output
        self._takes_layer = not self._only_stores and takes_layer(hook_func)
        self._kind = "output" if self._only_stores else "function"
        self._grad_of_output = not is_forward
        self._grad_of_input = not is_forward and not self._only_stores
        self._cause = silence.structural_causes(None, {self.name: module}).get(self.name)
        self._log: _PassLog | None = None
        self.reset()
        self._attach({self.name: module})

    @property
    def stored(self) -> Any:
        """The latest call's value."""
        if self._latest is None and not self._results and self._cause:
            silence.report_silent({self.name: self._cause}, fatal=False)
        return self._latest

    @stored.setter
    def stored(self, value: Any) -> None:
        self._latest = value

    def reset(self) -> None:
        self._latest = None
        self._results: dict[int, _Result] = {}
        self._calls = 0
        self._serial = self._root = -1
        self._skipped = False
        self._buffers = Buffers()

    def remove(self) -> None:
        super().remove()
        self.hook_func = None  # its closure may hold the very object that holds this hook
        self._buffers = Buffers()
        if self._log is not None:
            self._log.leave(self)
            self._log = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_log": None}

    def _enter_pass(self, call: Call) -> None:
        if call.serial != self._serial:
            if self._log is not None:
                self._log._start(call)
            self._serial, self._root, self._skipped = call.serial, call.root, False
            self._latest, self._results, self._calls = None, {}, 0
            self._buffers.new_pass()
        self._calls = max(self._calls, call.number + 1)

    def _copy(self, tensor: Tensor) -> Tensor:
        if not self.detach:
            return copy_in_graph(tensor, self.cpu)
        return self._buffers.copy(_gathered(tensor.detach()) if self.gather else tensor, self.cpu)

    def _start(self, call: Call) -> None:
        if self.is_forward:
            self._enter_pass(call)
            if not self._only_stores:  # now, before an in-place layer overwrites them
                call.note = map_tensors(self._copy, tuple(call.inputs.values()))

    def _finish(self, call: Call, output: Any) -> Any:
        if not self.is_forward:
            return None
        inputs, call.note = call.note, None
        if self.detach:
            self._run(call, inputs, map_tensors(self._copy, output))
            return None
        kept, onward = branch(call, output, writable=not self._only_stores, cpu=self.cpu)
        self._run(call, inputs, kept)
        return onward

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Any) -> None:
        self._enter_pass(call)
        call.note = not isinstance(output, tuple)  # as in torch, gradients come in a tuple
        values = (tuple(inputs.values()), (output,) if call.note else output)
        self._run(call, *map_tensors(self._copy, values))

    def _run(self, call: Call, inputs: Any, output: Any) -> None:
        if self.hook_func is None:
            return
        extra = {"layer": self.name} if self._takes_layer else {}
        with nullcontext() if self.detach or self._only_stores else outside_checkpoints():
            self._latest = value = self.hook_func(call.module, inputs, output, **extra)
        unwrapped = self._only_stores and not self.is_forward and call.note
        self._results[call.number] = _Result(call.order, value[0] if unwrapped else value)

    def _named_results(self) -> dict[str, _Result]:
        calls = by_call({(self.name, n): self._results.get(n) for n in range(self._calls)})
        return {} if self._skipped else {name: found for name, found in calls.items() if found}

    def _why_silent(self) -> str:
        if self._cause:
            return self._cause
        if self.paused:
            return silence.PAUSED
        if not self.is_forward:
            return silence.NO_BACKWARD
        return silence.SKIPPED if self._skipped else silence.NOT_RUN


class _PassLog(Watcher):
    """Tells a group of hooks of each new pass, so a skipped layer's old value is not served."""

    _only_stores = True

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.members: weakref.WeakSet[Hook] = weakref.WeakSet()
        self._serial = -1
        self._attach({} if model is None else {ROOT: model})

    def leave(self, hook: Hook) -> None:
        self.members.discard(hook)
        if not self.members:
            self.remove()

    def _start(self, call: Call) -> None:
        if call.serial == self._serial:
            return
        self._serial = call.serial
        for hook in self.members:
            if not hook.paused and hook._serial != call.serial and hook._root in (call.root, -1):
                hook._skipped = True


class Hooks:
    """A `Hook` on each layer of a model, or on each module of a list or mapping."""

    def __init__(
        self,
        ms: Any,
        hook_func: HookFunction,
        is_forward: bool = True,
        detach: bool = True,
        cpu: bool = False,
        layers: Layers = None,
        gather: bool = False,
    ) -> None:
        selected = select_layers(ms, layers)
        causes = silence.structural_causes(ms, selected)
        log = _PassLog(as_module(ms) if is_model(ms) and is_forward else None)
        self.hooks: list[Hook] = []
        try:
            for name, module in selected.items():
                hook = Hook(module, hook_func, is_forward, detach, cpu, gather, name)
                self.hooks.append(hook)
                hook._cause, hook._log = causes.get(name), log
                log.members.add(hook)
        except BaseException:
            self.remove()
            log.remove()
            raise

    @property
    def layers(self) -> list[str]:
        return [hook.name for hook in self.hooks]

    @property
    def stored(self) -> ByLayer:
        """Each hook's latest value, by position or by layer name."""
        if any(hook._results for hook in self.hooks):
            silent = [hook for hook in self.hooks if not hook._results]
        else:
            silent = [hook for hook in self.hooks if hook._cause]
        silence.report_silent({hook.name: hook._why_silent() for hook in silent}, fatal=False)
        return ByLayer({hook.name: hook._latest for hook in self.hooks})

    @property
    def removed(self) -> bool:
        return bool(self.hooks) and all(hook.removed for hook in self.hooks)

    @property
    def paused(self) -> bool:
        return all(hook.paused for hook in self.hooks)

    @cached_property
    def _by_layer(self) -> ByLayer:
        return ByLayer({hook.name: hook for hook in self.hooks})

    def __getitem__(self, key: Any) -> Any:
        return (self._by_layer if isinstance(key, str) else self.hooks)[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_by_layer"}

    def __len__(self) -> int:
        return len(self.hooks)

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.hooks)

    def remove(self) -> None:
        """Take the hooks off the model. What was captured stays readable."""
        for hook in self.hooks:
            hook.remove()

    def pause(self) -> None:
        for hook in self.hooks:
            hook.pause()

    def resume(self) -> None:
        for hook in self.hooks:
            hook.resume()

    def reset(self) -> None:
        """Free what was captured."""
        for hook in self.hooks:
            hook.reset()

    def __enter__(self) -> "Hooks":
        check_attached(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Hooks on {len(self)} layers, {state_of(self)}>"


def hook_output(
    module: Any, detach: bool = True, cpu: bool = False, grad: bool = False, gather: bool = False
) -> Hook:
    """A `Hook` that keeps the module's output, or with `grad` the gradient at its output."""
    return Hook(module, _the_output, not grad, detach, cpu, gather)


def hook_outputs(
    modules: Any,
    detach: bool = True,
    cpu: bool = False,
    grad: bool = False,
    layers: Layers = None,
    gather: bool = False,
) -> Hooks:
    """`Hooks` that keep each layer's output, or with `grad` the gradient at its output."""
    return Hooks(modules, _the_output, not grad, detach, cpu, layers, gather)
