"""Structural copies of a model, for dry runs and snapshots."""

import copy
import logging
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..utils.nested import map_tensors
from ..utils.private import (
    CAPTURING_FLAG,
    COMPILED_CALL,
    HOOK_FLAGS,
    HOOK_TABLES,
    fake_tensors,
    own_buffers,
    own_parameters,
)
from ..utils.switches import process_wide, switched
from ..utils.types import Nested
from . import offload
from .blame import hand_on
from .guard import looking, one_pass
from .heads import vocabulary_heads
from .models import Placement, unwrap

_ATOMS = (type(None), bool, int, float, str)
_NARROW = 251  # a prime, so that no reshaping that expects the whole vocabulary works by chance
_DROPPED = (COMPILED_CALL, CAPTURING_FLAG)


class ModelCopy:
    """A copy of `model` in which each tensor is `convert(tensor)`, without wrappers.

    It has the hooks that belong to the model: those it holds itself, and torch's own (weight
    norm, pruning). Other people's hooks are kept only with `foreign_hooks`. One that is
    `dispatched` keeps what accelerate added, and fetches offloaded weights as the original does.
    """

    has_foreign_hooks = False

    def __init__(
        self,
        model: nn.Module,
        convert: Callable[[Tensor], Tensor],
        foreign_hooks: bool = False,
        dispatched: bool = False,
    ) -> None:
        self._convert = convert
        self._memo: dict[int, Any] = {}
        modules = [module for _, module in model.named_modules()]
        for module in modules:
            inner = unwrap(module)
            if id(inner) not in self._memo:
                self._reserve(inner)
            self._memo[id(module)] = self._memo[id(inner)]
        originals = [module for module in modules if unwrap(module) is module]
        for module in originals:  # offloaded weights are shared, not copied
            self._memo.update({id(store): store for store in offload.weight_stores(module)})
        for module in originals:
            dropped = _DROPPED + (() if dispatched else offload.added_attributes(module))
            state = {k: self._copy(v) for k, v in vars(module).items() if k not in dropped}
            vars(self.of(module)).update(state)
        for module in originals:
            self._copy_hooks(module, foreign_hooks)
        self.model = self.of(model)

    def of(self, module: nn.Module) -> nn.Module:
        """Return the copy of one of the model's modules."""
        return self._memo[id(module)]

    def convert_inputs(self, inputs: Nested) -> Any:
        """Convert inputs in the way that the copy's tensors were converted."""
        return map_tensors(self._convert, inputs)

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the copy's output for inputs that `convert_inputs` has converted."""
        with one_pass(self.model):
            return hand_on(self.model, args, kwargs)

    def running(self) -> AbstractContextManager[object]:
        """Return the context in which the copy is to run."""
        return looking(self.model, is_dry=True)

    def _reserve(self, module: nn.Module) -> None:
        """Put an empty copy of a module into the memo, with its tensors and empty hook tables."""
        state = vars(module)
        self._memo[id(module)] = object.__new__(type(module))
        for name in (*HOOK_TABLES, *HOOK_FLAGS):
            self._memo[id(state[name])] = OrderedDict()
        registered = (*own_parameters(module).values(), *own_buffers(module).values())
        for value in (*registered, *state.values()):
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
        memo_size = len(self._memo)
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError, copy.Error):
            while len(self._memo) > memo_size:  # forget the half-made copies
                self._memo.popitem()
        # Locks, open files and tensors inside a graph cannot be copied.
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        if type(value) is dict:
            return {key: self._copy(member) for key, member in value.items()}
        return self._copy_tensor(value) if isinstance(value, Tensor) else value

    def _copy_hooks(self, module: nn.Module, foreign_hooks: bool) -> None:
        source, target = vars(module), vars(self.of(module))
        for name in HOOK_TABLES:
            for key, registered in source[name].items():
                hook = getattr(registered, "plain_hook", registered)  # a run may have wrapped it
                owner = getattr(hook, "__self__", hook)
                defined_in = str(getattr(owner, "__module__", ""))
                if defined_in.startswith(("torchhooks.", "transformers.utils.")):
                    continue
                if id(owner) in self._memo or defined_in.startswith("torch.nn.utils"):
                    target[name][key] = self._copy(hook)
                else:
                    self.has_foreign_hooks = True
                    if not foreign_hooks:
                        continue
                    target[name][key] = hook
                for flags in HOOK_FLAGS:
                    if key in source[flags]:
                        target[flags][key] = True


class Itself(ModelCopy):
    """The model itself behind the interface of a copy, for a model whose copy cannot run."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._convert = torch.clone

    def of(self, module: nn.Module) -> nn.Module:
        return module


class OnFakes(ModelCopy):
    """A copy of a model on fake tensors, which have shapes but no values.

    They are slower than meta tensors, but libraries know to skip their checks of the data for them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._mode = fake_tensors().FakeTensorMode()
        super().__init__(model, self._fake, foreign_hooks=True)

    def _fake(self, tensor: Tensor) -> Tensor:
        with self._mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    @contextmanager
    def running(self) -> Iterator[None]:
        logger = logging.getLogger(fake_tensors().__name__)
        with switched(logger, "disabled", True), _masks_unread(), self._mode, super().running():
            yield


@process_wide
def _masks_unread() -> Iterator[None]:
    """Keep transformers 4 from reading a fake mask, which it forgoes only while compiling."""
    with ExitStack() as stack:
        for name in ("masking_utils", "modeling_attn_mask_utils"):
            masks = sys.modules.get(f"transformers.{name}")
            if hasattr(masks, "is_torchdynamo_compiling") and not hasattr(masks, "is_tracing"):
                stack.enter_context(switched(masks, "is_torchdynamo_compiling", lambda: True))
        yield


def stand_in(model: nn.Module, foreign_hooks: bool = True) -> ModelCopy:
    """Return a copy on the same weights, for a dry run that this package's hooks do not see."""
    weights = {id(p.untyped_storage()) for p in model.parameters() if _has_storage(p)}

    def share_weights(tensor: Tensor) -> Tensor:
        shared = _has_storage(tensor) and id(tensor.untyped_storage()) in weights
        return tensor if shared else tensor.clone()

    return ModelCopy(model, share_weights, foreign_hooks, dispatched=True)


def bare_copy(model: nn.Module) -> ModelCopy:
    """Return a copy for a dry run that nobody's hooks see, even if the model has no weights."""
    return OnFakes(model) if Placement(model).device.type == "meta" else stand_in(model, False)


def narrow_copy(model: nn.Module) -> ModelCopy:
    """Return a `bare_copy` that scores only the first few tokens of a large vocabulary."""
    copy = bare_copy(model)
    for head in vocabulary_heads(copy.model) if type(copy) is ModelCopy else ():
        head.out_features = _NARROW
        for name, parameter in list(head.named_parameters(recurse=False)):
            setattr(head, name, nn.Parameter(parameter.detach()[:_NARROW], parameter.requires_grad))
    return copy


def _has_storage(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and not tensor.is_sparse


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def on_meta(model: nn.Module) -> ModelCopy:
    """Return a copy whose tensors are all on the meta device."""
    return ModelCopy(model, _meta, foreign_hooks=True)
