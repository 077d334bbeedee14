"""Every use of torch's private API, each with what happens where a version lacks it.

"Required" means that every supported version has it and that nothing can stand in for it, so a
version without it fails with an AttributeError that names it.
"""

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import attrgetter
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch

# A module's own tables and base classes. Required: they are part of every pickled model.
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
# What each layer notes of its version in a state dictionary, which may lack it.
STATE_VERSIONS = "_metadata"
operator_schema: Callable[[Any], Any] = attrgetter("_schema")  # required
padding_of: Callable[[nn.Module], list[int]] = attrgetter("_reversed_padding_repeated_twice")


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Return whether a hook gets the outputs or the gradients of every module."""
    tables = ("_global_forward_hooks", "_global_backward_hooks", "_global_backward_pre_hooks")
    return any(getattr(nn.modules.module, table) for table in tables)


FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)
HOOK_TABLES = (*FORWARD_HOOK_TABLES[::2], "_backward_pre_hooks", "_backward_hooks")
ALWAYS_CALLED = "_forward_hooks_always_called"
HOOK_FLAGS = (*FORWARD_HOOK_TABLES[1::2], ALWAYS_CALLED)
BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd

# Marks on modules and states. Without them, a module counts as neither compiled nor a replica,
# and a restored state carries no versions of its layers.
COMPILED_CALL, COMPILED_CHILD, STATE_VERSIONS = "_compiled_call_impl", "_orig_mod", "_metadata"
# transformers installs its recording hooks on first use, and again once this flag is gone.
CAPTURING_FLAG = "_output_capturing_hooks_installed"


def is_parallel_replica(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


# Tensors and the autograd graph. Required for gradients.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor's memory was written to. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def as_plain_tensors() -> AbstractContextManager[object]:
    """Return a context in which tensor subclasses act as plain tensors.

    Subclasses such as fastai's would wrap each result in a new graph node.
    """
    return torch._C.DisableTorchFunctionSubclass()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Return whether the `forward` of an autograd Function is running.

    That is the case when both kinds of differentiation are off, outside inference mode.
    """
    off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return off and not torch.is_inference_mode_enabled()


def next_node_number() -> int:
    """Return the sequence number that autograd will give to its next graph node."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def set_backward_threads(enabled: bool) -> bool:
    """Set whether autograd may use threads of its own, and return the former setting."""
    former = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(enabled)
    return former


# vmap and its relatives. Required.
def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def in_transform() -> bool:
    return torch._C._functorch.maybe_current_level() is not None


def storage_id(tensor: Tensor) -> int:
    """Return a number that identifies a tensor's storage. Required.

    Unlike the address of the data, it tells empty and meta tensors apart.
    """
    return int(tensor.untyped_storage()._cdata)


# CPU builds of torch 2.6 lack the count. Captures then allocate afresh at each pass.
COUNTS_STORAGE_USERS = hasattr(torch._C, "_storage_Use_Count")


def storage_users(tensor: Tensor) -> int:
    return int(torch._C._storage_Use_Count(storage_id(tensor)))


def can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Return whether `other` can be assigned to `tensor.data`.

    Where torch lacks the check, a move that cannot be made fails with torch's own error.
    """
    check = getattr(torch, "_has_compatible_shallow_copy_type", None)
    return check is None or bool(check(tensor, other))


# Keeps the compiler out of a function. The public one does the same, but imports the compiler.
uncompiled: Callable[..., Any] = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable


def has_compiler() -> bool:
    """Return whether torch's compiler has been imported. Nothing is compiled before that."""
    return "torch._dynamo" in sys.modules


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode, which sees every operator. Required for layer tables, and to name axes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Such modes run eagerly anyway. Where torch does not ask this, the first mode to run
        # imports the compiler.
        return False


schema_of: Callable[[Any], Any] = attrgetter("_schema")


def outside_operator_modes() -> AbstractContextManager[object]:
    """Return a context in which all dispatch modes are off.

    Where torch lacks this, other libraries' modes also see our dry runs.
    """
    return getattr(_python_dispatch, "_disable_current_modes", nullcontext)()


# Function modes and a module's call. Required for operations.
def remove_function_mode(mode: object) -> None:
    """Remove a function mode from torch's stack, wherever in the stack it is."""
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            torch.overrides._push_mode(other)


@cache
def without_dispatch(function: Any) -> Any:
    """Copy one of torch's Python functions, so that a mode sees its steps rather than its call."""
    scope = {**function.__globals__, "has_torch_function": lambda operands: False}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_CALL_WITH_HOOKS = nn.Module._call_impl.__code__
_RUNS_HOOKS = {
    id(c) for c in (_CALL_WITH_HOOKS, *_CALL_WITH_HOOKS.co_consts) if isinstance(c, CodeType)
}


@cache
def _calls_hook(file: str, line: int) -> bool:
    return "hook(" in linecache.getline(file, line)


def is_calling_a_hook(frame: FrameType) -> bool:
    """Return whether a frame is a module's call that is running one of its hooks.

    Where torch's source is missing, the operations of a module's hooks count as its own.
    """
    code = frame.f_code
    return id(code) in _RUNS_HOOKS and _calls_hook(code.co_filename, frame.f_lineno)


def fake_tensors() -> Any:
    """Return torch's module for fake tensors. Required for meta models that check their data."""
    from torch._subclasses import fake_tensor

    return fake_tensor


# Checkpoints, found by their frames. Where these have other names, or belong to a library with
# checkpoints of another kind, a recomputation gets the edits that are on the model at that time.
def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _checkpoint_context(frame: FrameType, method: str) -> Any:
    context = frame.f_locals.get("ctx") if frame.f_code.co_name == method else None
    return context if hasattr(context, "run_function") else None


def _in_checkpoint_module(frame: FrameType, function: str) -> bool:
    named = frame.f_code.co_name == function
    return named and frame.f_globals.get("__name__") == "torch.utils.checkpoint"


def open_checkpoints() -> Iterator[tuple[object, str]]:
    """Yield, for each checkpoint in progress, the object and attribute that will recompute it."""
    for frame in _frames():
        if (context := _checkpoint_context(frame, "forward")) is not None:
            yield context, "run_function"
        elif _in_checkpoint_module(frame, "checkpoint"):
            generator_frame = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            record = generator_frame.f_locals.get("new_frame") if generator_frame else None
            if hasattr(record, "recompute_fn"):
                yield record, "recompute_fn"


def in_recomputation() -> bool:
    """Return whether one of the checkpoints that `open_checkpoints` can find is recomputing."""
    return any(
        _checkpoint_context(frame, "backward") is not None
        or _in_checkpoint_module(frame, "recompute_fn")
        for frame in _frames()
    )
