"""`Hook` and `Hooks`: run a function on a layer's values, or just keep them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..modules.layers import ROOT, ByLayer, Layers
from ..modules.models import accepts_model_keyword, as_module, check_hookable, is_model, type_name
from ..utils.errors import ArgumentError, check_are_no_layers, check_function
from ..utils.nested import Path, element_path, first_tensor, map_tensors
from ..utils.types import Model, Nested
from ..values.address import Address, Key
from ..values.selection import Modules, select_layers
from . import silence
from .buffers import Buffers, branch, copy_in_graph, outside_checkpoints
from .call import Call, current_layer, takes_layer
from .joining import Result, Seen, joined
from .watcher import Watcher, check_attached, state_of

HookFunction = Callable[..., Any]


def _the_output(module: nn.Module, input: object, output: Nested) -> Nested:
    return output


def _at_site(call: Call, value: Nested) -> tuple[Path, Nested]:
    """Return the hooked value and its path: the output, or the first input that holds a tensor."""
    if not call.on_input:
        return (), value
    name = element_path(value, None, call.layer)[0]
    return (name,), value[name]


def _gathered(tensor: Tensor) -> Tensor:
    """Join a tensor's rows over the processes of torch.distributed, if there are any."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return tensor
    parts: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(parts, tensor.cpu())  # ranks may differ in rows
    return (torch.cat(parts) if tensor.ndim else torch.stack(parts)).to(tensor.device)


class Hook(Watcher):
    """A hook that calls a function whenever a module runs, and keeps its result in `stored`.

    The function gets copies, and what it returns never reaches the model. At an address
    `layer:input`, which `Hooks` takes, it runs before the layer, with the first input as `output`.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        hook_func: A function of `(module, input, output)`, where `input` is a tuple of the call's
            arguments. If it has an argument `layer`, that gets the hook's name.
        is_forward: If false, the function runs in the backward pass, and gets tuples of the
            gradients at the inputs and the outputs.
        detach: If false, the values stay in the autograd graph, so that a loss can use them.
        cpu: Whether to move the values to the CPU.
        gather: Whether to join the rows of all processes of torch.distributed. Every process must
            then run the layer. It needs `detach`.
        name: The layer's name in results and messages. By default, that of the module's class.

    >>> with Hook(model[1], lambda module, input, output: len(output)) as hook:
    ...     _ = model(x)
    >>> hook.stored
    20
    """

    _latest: Any

    @accepts_model_keyword
    def __init__(
        self,
        m: Model,
        hook_func: HookFunction,
        is_forward: bool = True,
        detach: bool = True,
        cpu: bool = False,
        gather: bool = False,
        name: str | Address | None = None,
    ) -> None:
        super().__init__()
        module = as_module(m)
        check_are_no_layers("hook_outputs", detach=detach)
        check_are_no_layers("Hooks", is_forward=is_forward)
        check_function(hook_func, "hook_func")
        if gather and not detach:
            raise ArgumentError("Gathered values leave the graph, so `gather` needs `detach`.")
        address = name if isinstance(name, Address) else Address(name or type_name(module))
        self.name = str(address)
        check_hookable(self.name, module)
        self.hook_func: HookFunction | None = hook_func
        self.is_forward, self.detach, self.cpu, self.gather = is_forward, detach, cpu, gather
        self._only_stores = hook_func is _the_output
        self._takes_layer = not self._only_stores and takes_layer(hook_func)
        self._kind = "output" if self._only_stores else "function"
        self._grad_of_output = not is_forward
        self._grad_of_input = not is_forward and not self._only_stores
        self._cause = silence.structural_causes(None, {address: module}).get(self.name)
        self._log: _PassLog | None = None
        self.reset()
        self._attach({address: module})

    @property
    def _joins_graph(self) -> bool:
        return super()._joins_graph or not self.detach

    @property
    def stored(self) -> Any:
        """Return what was kept of the latest call, or None if there has been none."""
        if self._latest is None and not self._results and self._cause:
            silence.report_silent({self.name: self._cause}, fatal=False)
        return self._latest

    @stored.setter
    def stored(self, value: Any) -> None:
        self._latest = value

    def reset(self) -> None:
        """Free what was captured. The hook stays on."""
        self._latest = None
        self._results: dict[Key, Result] = {}
        self._parts: dict[Key, list[Seen]] | None = None  # while a batch runs in several passes
        self._step = self._root = -1
        self._skipped = False  # the model's latest pass has not called the layer
        self._buffers = Buffers()

    def remove(self) -> None:
        """Take the hook off the model. What was captured stays readable."""
        super().remove()
        self.hook_func = None  # its closure may hold the very object that holds this hook
        self._buffers = Buffers()
        if self._log is not None:
            self._log.leave(self)
            self._log = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_log": None}

    def _enter_step(self, call: Call) -> None:
        if self._is_new_step(call):
            if self._log is not None:
                self._log._start(call)
            self._root, self._skipped = call.root, False
            self._latest, self._results = None, {}
            self._buffers.new_pass()

    def _copy(self, tensor: Tensor) -> Tensor:
        if not self.detach:
            return copy_in_graph(tensor, self.cpu)
        return self._buffers.copy(_gathered(tensor.detach()) if self.gather else tensor, self.cpu)

    def _start(self, call: Call) -> None:
        call.origin(surroundings=False)
        if self.is_forward:
            self._enter_step(call)
            if not self._only_stores:  # now, before an in-place layer overwrites them
                call.note = map_tensors(self._copy, call.inputs)

    def _value(self, call: Call, value: Nested) -> Nested:
        if not self.is_forward:
            return None
        inputs, call.note = call.note, None
        if self.detach or call.on_input:
            path, value = _at_site(call, value)
            self._take(call, inputs, map_tensors(self._copy, value), path)
            return None
        kept, onward = branch(call, value, writable=not self._only_stores, cpu=self.cpu)
        self._take(call, inputs, kept, ())
        return onward

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Nested) -> None:
        if call.on_input and first_tensor(inputs) is None:
            return
        self._enter_step(call)
        path, value = _at_site(call, inputs if call.on_input else output)
        wanted_inputs = None if self._only_stores else inputs
        input_gradients, value = map_tensors(self._copy, (wanted_inputs, value))
        self._take(call, input_gradients, value, path)

    def _take(self, call: Call, inputs: dict[Any, Any] | None, value: Nested, path: Path) -> None:
        """Handle a call now, or hold it until all parts of its batch have run."""
        seen = Seen(call.order, call.origin(), inputs, value, path)
        if self._parts is None:
            self._run(seen, seen)
        else:
            self._parts.setdefault(call.key, []).append(seen)

    def _begin_parts(self) -> None:
        self._parts = {}

    def _end_parts(self, complete: bool) -> None:
        parts, self._parts = self._parts, None
        token = current_layer.set(self.name)
        try:
            for calls in parts.values() if parts and complete else ():
                self._run(joined(calls), calls[0])
        finally:
            current_layer.reset(token)

    def _run(self, seen: Seen, like: Seen) -> None:
        """Call the function on `seen`, or just store it. `like` is what a single pass gave."""
        if self.hook_func is None:
            return
        # As in torch, gradients come in a tuple.
        output = seen.value if self.is_forward or isinstance(seen.value, tuple) else (seen.value,)
        if self._only_stores:
            self._latest = output
            self._results[seen.origin.key] = Result(seen.order, seen.value, seen.origin, like)
            return
        inputs = None if seen.inputs is None else tuple(seen.inputs.values())
        extra = {"layer": self.name} if self._takes_layer else {}
        with nullcontext() if self.detach else outside_checkpoints():
            self._latest = self.hook_func(seen.origin.module, inputs, output, **extra)
        self._results[seen.origin.key] = Result(seen.order, self._latest, seen.origin, None)

    def _named_results(self) -> dict[str, Result]:
        names = {} if self._skipped else self._names(self._results)
        return {name: self._results[key] for key, name in names.items()}

    def _why_silent(self) -> str:
        if self._cause:
            return self._cause
        if self.paused:
            return silence.PAUSED
        if not self.is_forward:
            return silence.NO_BACKWARD
        cause = silence.SKIPPED if self._skipped else silence.NOT_RUN
        return silence.or_too_rarely(next(iter(self._selection)), cause)


class _PassLog(Watcher):
    """A watcher on the whole model, which tells a group of hooks of each new pass.

    That way, the old value of a layer that the pass skipped is not served.
    """

    _only_stores = True

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.members: weakref.WeakSet[Hook] = weakref.WeakSet()
        self._attach({} if model is None else {Address(ROOT): model})

    def leave(self, hook: Hook) -> None:
        self.members.discard(hook)
        if not self.members:
            self.remove()

    def _start(self, call: Call) -> None:
        if not self._is_new_step(call):
            return
        for hook in self.members:
            if not hook.paused and hook._step != self._step and hook._root in (call.root, -1):
                hook._skipped = True


class Hooks:
    """A group with a `Hook` on each layer of a model, or on each module of a list or mapping.

    Indexing it by position or by layer name gives one `Hook`.

    Args:
        ms: A module or a fastai Learner, or a list or mapping of modules. It may also be passed as
            `model`.
        hook_func: A function of `(module, input, output)`, as for `Hook`. If it has an argument
            `layer`, that gets the layer's name.
        is_forward: If false, the function runs in the backward pass, and gets tuples of the
            gradients at the inputs and the outputs.
        detach: If false, the values stay in the autograd graph, so that a loss can use them.
        cpu: Whether to move the values to the CPU.
        layers: Addresses or globs of the layers, such as "layer1.0.relu#2" or "fc:input". By
            default, a model's direct children, or all the modules that are listed.
        gather: Whether to join the rows of all processes of torch.distributed. Every process must
            then run the layer. It needs `detach`.

    >>> with Hooks(model, lambda module, input, output: output.shape[1]) as hooks:
    ...     _ = model(x)
    >>> list(hooks.stored)
    [8, 8, 3]
    """

    _is_group = True  # a model that holds it holds its members

    @accepts_model_keyword
    def __init__(
        self,
        ms: Model | Modules,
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
            for address, module in selected.items():
                hook = Hook(module, hook_func, is_forward, detach, cpu, gather, address)
                self.hooks.append(hook)
                hook._cause, hook._log = causes.get(hook.name), log
                log.members.add(hook)
        except BaseException:
            self.remove()
            log.remove()
            raise

    @property
    def layers(self) -> list[str]:
        """Return the addresses of the hooked layers."""
        return [hook.name for hook in self.hooks]

    @property
    def stored(self) -> ByLayer:
        """Return each hook's latest value, to be indexed by position or by layer name."""
        if any(hook._results for hook in self.hooks):
            silent = [hook for hook in self.hooks if not hook._results]
        else:
            silent = [hook for hook in self.hooks if hook._cause]
        silence.report_silent({hook.name: hook._why_silent() for hook in silent}, fatal=False)
        return ByLayer({hook.name: hook._latest for hook in self.hooks})

    @property
    def removed(self) -> bool:
        """Return whether all of the hooks have been removed."""
        return bool(self.hooks) and all(hook.removed for hook in self.hooks)

    @property
    def paused(self) -> bool:
        """Return whether all of the hooks are paused."""
        return all(hook.paused for hook in self.hooks)

    @cached_property
    def _by_layer(self) -> ByLayer:
        return ByLayer({hook.name: hook for hook in self.hooks})

    def __getitem__(self, key: int | slice | str) -> Any:
        return self._by_layer[key] if isinstance(key, str) else self.hooks[key]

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
        """Let passes go by unseen until `resume`."""
        for hook in self.hooks:
            hook.pause()

    def resume(self) -> None:
        """Undo `pause`."""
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


@accepts_model_keyword
def hook_output(
    module: Model, detach: bool = True, cpu: bool = False, grad: bool = False, gather: bool = False
) -> Hook:
    """Return a `Hook` that keeps the module's latest output, or the gradient at it, in `stored`.

    Args:
        module: A module or a fastai Learner. It may also be passed as `model`.
        detach: If false, the values stay in the autograd graph, so that a loss can use them.
        cpu: Whether to move the values to the CPU.
        grad: Whether to keep the gradient at the output, during a backward pass, instead.
        gather: Whether to join the rows of all processes of torch.distributed. Every process must
            then run the layer. It needs `detach`.

    >>> with hook_output(model[0]) as hook:
    ...     _ = model(x)
    >>> hook.stored.shape
    torch.Size([20, 8])
    """
    return Hook(module, _the_output, not grad, detach, cpu, gather)


@accepts_model_keyword
def hook_outputs(
    modules: Model | Modules,
    detach: bool = True,
    cpu: bool = False,
    grad: bool = False,
    layers: Layers = None,
    gather: bool = False,
) -> Hooks:
    """Return `Hooks` that keep each layer's latest output, or the gradient at it, in `stored`.

    They hold the latest pass only. For many batches, use a `Recorder` or `extract_activations`.

    Args:
        modules: A module or a fastai Learner, or a list or mapping of modules. It may also be
            passed as `model`.
        detach: If false, the values stay in the autograd graph, so that a loss can use them.
        cpu: Whether to move the values to the CPU.
        grad: Whether to keep the gradient at the output, during a backward pass, instead.
        layers: Addresses or globs of the layers, such as "layer1.0.relu#2" or "fc:input". By
            default, a model's direct children, or all the modules that are listed.
        gather: Whether to join the rows of all processes of torch.distributed. Every process must
            then run the layer. It needs `detach`.

    >>> with hook_outputs(resnet, layers="layer4.*") as hooks:
    ...     _ = run_model(resnet, photos)
    >>> hooks.stored["layer4.1"].shape
    torch.Size([4, 512, 7, 7])
    """
    return Hooks(modules, _the_output, not grad, detach, cpu, layers, gather)
