"""Structural copies of a model, for trial runs and snapshots."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .models import unwrap

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_FLAGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_ATOMS = (type(None), bool, int, float, str)
# transformers installs its recording hooks on first use, and again once this flag is gone.
_DROPPED = ("_compiled_call_impl", "_output_capturing_hooks_installed")


class Replica:
    """A copy of `model` in which each tensor is `convert(tensor)`, without wrappers.

    It has the hooks that belong to the model: those it holds itself, and torch's own (weight
    norm, pruning). Other people's hooks are kept only with `foreign_hooks`.
    """

    def __init__(
        self, model: nn.Module, convert: Callable[[Tensor], Tensor], foreign_hooks: bool = False
    ) -> None:
        self._convert = convert
        self._memo: dict[int, Any] = {}
        self.has_foreign_hooks = False
        modules = list(_modules_of(model))
        for module in modules:
            inner = unwrap(module)
            if id(inner) not in self._memo:
                self._reserve(inner)
            self._memo[id(module)] = self._memo[id(inner)]
        originals = [module for module in modules if unwrap(module) is module]
        for module in originals:
            state = {k: self._copy(v) for k, v in vars(module).items() if k not in _DROPPED}
            vars(self.of(module)).update(state)
        for module in originals:
            self._copy_hooks(module, foreign_hooks)
        self.model = self.of(model)

    def of(self, module: nn.Module) -> nn.Module:
        """The copy of one of the model's modules."""
        return self._memo[id(module)]

    def _reserve(self, module: nn.Module) -> None:
        state = vars(module)
        self._memo[id(module)] = object.__new__(type(module))
        for name in (*_HOOKS, *_HOOK_FLAGS):
            self._memo[id(state[name])] = OrderedDict()
        for value in (*module._parameters.values(), *module._buffers.values(), *state.values()):
            if isinstance(value, Tensor) and id(value) not in self._memo:
                self._memo[id(value)] = self._copy_tensor(value)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            lazy_type: Any = type(tensor)
            device = self._convert(torch.empty(0, device=tensor.device)).device
            return cast(Tensor, lazy_type(tensor.requires_grad, device, tensor.dtype))
        converted = self._convert(tensor.detach())
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(converted, tensor.requires_grad)
        return converted

    def _copy(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        if type(value) in (dict, OrderedDict, set) and not value:
            return self._memo.setdefault(id(value), type(value)())
        known = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError, copy.Error):
            while len(self._memo) > known:  # forget the half-made copies
                self._memo.popitem()
        # Locks, open files and tensors inside a graph cannot be copied.
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        if type(value) is dict:
            return {key: self._copy(member) for key, member in value.items()}
        return self._copy_tensor(value) if isinstance(value, Tensor) else value

    def _copy_hooks(self, module: nn.Module, foreign_hooks: bool) -> None:
        source, target = vars(module), vars(self.of(module))
        for name in _HOOKS:
            for key, hook in source[name].items():
                owner = getattr(hook, "__self__", hook)
                home = str(getattr(owner, "__module__", ""))
                if home.startswith(("torchhooks.", "transformers.utils.")):
                    continue
                if id(owner) in self._memo or home.startswith("torch.nn.utils"):
                    target[name][key] = self._copy(hook)
                else:
                    self.has_foreign_hooks = True
                    if not foreign_hooks:
                        continue
                    target[name][key] = hook
                for flags in _HOOK_FLAGS:
                    if key in source[flags]:
                        target[flags][key] = True


def _modules_of(model: nn.Module) -> list[nn.Module]:
    found = {id(model): model}
    pending = [model]
    while pending:
        for child in pending.pop()._modules.values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                pending.append(child)
    return list(found.values())


def stand_in(model: nn.Module) -> Replica:
    """A copy on the same weights, for a trial run that this package's hooks do not see."""
    weights = {id(p.untyped_storage()) for p in model.parameters() if _has_storage(p)}

    def share_weights(tensor: Tensor) -> Tensor:
        shared = _has_storage(tensor) and id(tensor.untyped_storage()) in weights
        return tensor if shared else tensor.clone()

    return Replica(model, share_weights, foreign_hooks=True)


def _has_storage(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_sparse
