"""One pass through a copy of a model: its module calls, its operations, and what feeds each."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..modules.blame import naming_the_layer
from ..modules.call_stack import named_inputs
from ..modules.copies import ModelCopy, on_meta
from ..modules.layers import distinct, is_container, is_parametrization, walk
from ..modules.models import Placement, type_name
from ..operations.attention_parts import AttentionWatchers
from ..operations.function_mode import observed_by
from ..utils.nested import first_tensor, map_tensors, tensor_paths, tensors
from ..utils.private import base_of
from ..utils.tensors import is_followable, is_weight, shape_of
from ..utils.types import Nested
from ..values.address import Address, Key, Site, names_of
from ..values.layout import Layout
from .dry_run import attempt, attempt_narrow, dry_run

Shape = tuple[int, ...] | None

# Their other tensors only lend a shape or a type.
_FIRST_OPERAND_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, with the calls and operations inside it."""

    key: Key
    type: str
    parent: "ModuleCall | None"
    weights: tuple[tuple[int, ...], ...]  # the shapes of all its parameters
    input_source: "Operation | None"  # what made its first input
    children: list["ModuleCall"] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)  # its children's included
    output_source: "Operation | None" = None  # what made its first output
    outputs: list["Operation"] = field(default_factory=list)
    shape: Shape = None

    @property
    def lineage(self) -> list["ModuleCall"]:
        """Return the calls from the model's down to this one."""
        return [*(self.parent.lineage if self.parent else ()), self]


@dataclass(eq=False)
class Operation:
    """One operation of a pass, or one of the model's inputs, which has no `call`."""

    name: str
    key: Key | None  # None for what has no address
    call: ModuleCall | None
    sources: list["Operation"]
    shape: Shape
    is_floating: bool
    has_weights: bool = False
    attention_of: ModuleCall | None = None  # if it gives the heads' mixed values


class Graph(AttentionWatchers):
    """The module calls and operations of one dry run, which making the graph runs.

    It is that run's `Observer`. It also acts as `AttentionWatchers` that want no part, in order to
    learn which operations complete an attention.
    """

    def __init__(self, layout: Layout, copy: ModelCopy) -> None:
        self.calls: list[ModuleCall] = []
        self.operations: list[Operation] = []
        self.rows: int | None = layout.size
        self._open: list[tuple[nn.Module, ModuleCall]] = []
        self._counts: Counter[Site] = Counter()
        self._producers: Any = WeakIdKeyDictionary()
        self._writers: Any = WeakIdKeyDictionary()  # by storage, for casts that no mode sees
        self._attending: ModuleCall | None = None
        args, kwargs = map_tensors(torch.clone, copy.convert_inputs((layout.args, layout.kwargs)))
        args, kwargs = layout.in_models_order(args, kwargs)
        self.inputs = [
            self._set_producer(
                tensor, Operation(str(path[0]), None, None, [], *_shape_and_is_floating(tensor))
            )
            for path, tensor in tensor_paths(named_inputs(copy.model, args, kwargs))
        ]
        with ExitStack() as stack:
            for name, module in distinct(walk(copy.model)).items():
                if not (is_container(module) or is_parametrization(name)):
                    begin = partial(self._begin, name)
                    stack.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._end))
            with observed_by(self), naming_the_layer(copy.model):
                copy.call(args, kwargs)
        self._producers.clear()
        self._writers.clear()
        operation_keys = [
            operation.key for operation in self.operations if operation.key is not None
        ]
        self.names = names_of([*(call.key for call in self.calls), *operation_keys])

    def _key(self, site: Site) -> Key:
        self._counts[site] += 1
        return Key(site, self._counts[site] - 1)

    def _producers_of(self, value: Nested) -> list[Operation]:
        """Return the operations that made the tensors in a value, each once."""
        producers = (
            self._producers.get(t) or self._writers.get(_storage(t)) for t in tensors(value)
        )
        return list(dict.fromkeys(filter(None, producers)))

    def _set_producer(self, tensor: Tensor, operation: Operation) -> Operation:
        self._producers[tensor] = operation
        if not operation.has_weights or operation.sources:
            self._writers[_storage(tensor)] = operation
        return operation

    def _begin(
        self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        parent = self._open[-1][1] if self._open else None
        weights = tuple(tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p))
        sources = self._producers_of(first_tensor(named_inputs(module, args, kwargs)))
        call = ModuleCall(
            self._key(Site(path)), type_name(module), parent, weights, next(iter(sources), None)
        )
        if parent is not None:
            parent.children.append(call)
        self.calls.append(call)
        self._open.append((module, call))

    def _end(self, module: nn.Module, args: object, output: Nested) -> None:
        call, first = self._open[-1][1], first_tensor(output)
        if not call.operations:  # so that a layer that does nothing is still in the graph
            self.operation(None, "", first, first)
        call.output_source = next(iter(self._producers_of(first)), None)
        call.outputs = self._producers_of(output)
        call.shape = None if first is None else shape_of(first)
        self._open.pop()

    def operation(
        self, owner: nn.Module | None, name: str, arguments: Nested, result: Nested
    ) -> None:
        if not self._open:
            return
        module, call = self._open[-1]
        key = self._key(Site(call.key.site.path, name)) if name and owner is module else None
        if not (outputs := tensors(result)):
            return
        operands = tensors(arguments)[: 1 if name in _FIRST_OPERAND_ONLY else None]
        if name.startswith("new_") or name.endswith("_like"):
            operands = []
        if name == "setitem":  # it returns nothing that could be read
            key = None
        operation = Operation(
            name, key, call, self._producers_of(operands), *_shape_and_is_floating(outputs[0])
        )
        operation.has_weights = any(map(is_weight, operands))
        operation.attention_of, self._attending = self._attending, None
        self.operations.append(operation)
        for _, open_call in self._open:
            open_call.operations.append(operation)
        for tensor in outputs:
            base = base_of(tensor)
            if name in ("setitem", "copy") and base is not None:
                operation.sources += self._producers_of(base)
                self._set_producer(base, operation)
            self._set_producer(tensor, operation)

    def attention(self, modules: list[nn.Module]) -> "Graph":
        self._attending = next((c for m, c in reversed(self._open) if m is modules[0]), None)
        return self

    def address(self, call: ModuleCall, part: str) -> str:
        """Return the address of a part of this very call, numbered if the module has several."""
        numbered = self.names[call.key] != str(call.key.site)
        return str(Address(call.key.site.path, part, call.key.call if numbered else None))


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if is_followable(tensor) else tensor


def _shape_and_is_floating(tensor: Tensor) -> tuple[Shape, bool]:
    return shape_of(tensor), tensor.is_floating_point()


def graph_of(layout: Layout) -> Graph:
    """Return the graph of a pass over the layout's inputs.

    The pass runs on the weights if there are any, since a model may take another way for want of
    values.
    """
    model, run = layout.model, partial(Graph, layout)
    is_meta = Placement(model).device.type == "meta"
    graph = attempt(model, run, on_meta, tries=1) if is_meta else None
    return graph or dry_run(model, run)


def outline_if_any(layout: Layout) -> Graph | None:
    """Return the graph of a pass over a few rows, or None if the model refuses that.

    Its logits may be too few. It is made once in a call, however many facts are read from it.
    """
    key, answers = (outline_if_any, layout.model, layout.kind), layout.cache.answers
    if key not in answers:
        few, is_meta = layout.few_rows(), Placement(layout.model).device.type == "meta"
        answers[key] = graph_of(few) if is_meta else attempt_narrow(few.model, partial(Graph, few))
    outline: Graph | None = answers[key]
    return outline


def outline_of(layout: Layout) -> Graph:
    """Return the `outline_if_any`, or raise the model's own error."""
    return outline_if_any(layout) or graph_of(layout.few_rows())
