"""Running a sample through a dry run's copy, and being told of each call and operation."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..modules.call_stack import named_inputs
from ..modules.copies import ModelCopy
from ..modules.layers import walk
from ..modules.models import unwrap
from ..operations.attention_parts import AttentionWatchers
from ..operations.function_mode import observed_by
from ..utils.nested import map_tensors
from ..utils.types import Nested
from ..values.layout import Layout
from .dry_run import attempt_narrow

# A module, the part of it, the number of the call, and the value.
InnerListener = Callable[[nn.Module, str, int, Any], None]


class _PartCounter(AttentionWatchers):
    """An `Observer` that numbers every part of every module of a copy.

    It tells `listener` of each, under the original's module and with the number of its call.
    """

    def __init__(self, sample: Layout, copy: ModelCopy, listener: InnerListener) -> None:
        self.rows, self._listener = sample.size, listener
        self._originals = {id(copy.of(module)): module for module in sample.model.modules()}
        self._counts: Counter[tuple[int, str]] = Counter()
        self._around: list[nn.Module] = []

    def _note(self, module: nn.Module, part: str, value: Nested) -> None:
        original = unwrap(self._originals.get(id(module), module))
        key = id(original), part
        self._counts[key] += 1
        self._listener(original, part, self._counts[key] - 1, value)

    def operation(
        self, owner: nn.Module | None, name: str, arguments: Nested, result: Nested
    ) -> None:
        if owner is not None and name:
            self._note(owner, name, result)

    def attention(self, modules: list[nn.Module]) -> "_PartCounter":
        self._around = modules
        return self

    def wants(self, part: str) -> bool:
        return True

    def tell(self, part: str, tensor: Tensor) -> None:
        for module in self._around:
            self._note(module, part, tensor)


Listener = Callable[[nn.Module, int, dict[Any, Any], Any], None]


@contextmanager
def _listening(model: nn.Module, copy: ModelCopy, listener: Listener) -> Iterator[None]:
    """Tell `listener` of each module call in the copy, under the original's module."""
    counts: Counter[int] = Counter()

    def tell(original: nn.Module, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        counts[id(original)] += 1
        listener(original, counts[id(original)] - 1, named_inputs(module, args, kwargs), output)

    unwrapped = (unwrap(module) for _, module in walk(model))
    originals = {id(module): module for module in unwrapped}
    with ExitStack() as stack:
        for module in originals.values():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = partial(tell, module)
                stack.enter_context(copy.of(module).register_forward_hook(hook, with_kwargs=True))
        yield


def watch(
    sample: Layout,
    copy: ModelCopy,
    listener: Listener | None = None,
    pass_context: Callable[[dict[Any, Any]], AbstractContextManager[object]] | None = None,
    inner: InnerListener | None = None,
) -> Any:
    """Run a sample through a dry run's copy, tell `listener` of each call, and return the output.

    `pass_context` gets the inputs, and returns a context for the pass. `inner` is told of
    operations.
    """
    args, kwargs = map_tensors(torch.clone, copy.convert_inputs((sample.args, sample.kwargs)))
    with (
        _listening(sample.model, copy, listener) if listener else nullcontext(),
        pass_context(named_inputs(sample.model, args, kwargs)) if pass_context else nullcontext(),
        observed_by(_PartCounter(sample, copy, inner)) if inner else nullcontext(),
    ):
        return copy.call(*sample.in_models_order(args, kwargs))


def runs(sample: Layout, listener: Listener | None = None) -> bool:
    """Return whether the model gets through a dry run on the sample."""
    return attempt_narrow(sample.model, lambda copy: [watch(sample, copy, listener)]) is not None
