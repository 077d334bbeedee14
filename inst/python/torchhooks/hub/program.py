"""An exported program's flat list of operations, regrouped into the calls of its layers.

torch's own `unflatten` gives a layer that ran twice two names, copies every weight, and returns
modules that cannot be copied.
"""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..operations.names import name_of
from ..utils.private import operator_schema

WITHOUT_GRADIENTS = "torchhooks_without_gradients"  # a key in a node's `meta`

_VIEWS = ("view", "reshape", "unsafe_view")
_NEW_SIZES = ("expand", "zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# They return their very argument if there is nothing to do.
_MAY_DO_NOTHING = re.compile(r"to|type_as|contiguous|flatten|\w*dropout\w*")


@dataclass(eq=False)
class Call:
    """One call of a layer: the operations and calls inside it, and the tensors that cross it."""

    key: str  # tells the calls of one layer apart
    path: str
    type: str
    steps: list["Call | Node"] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    spent: list[list[Node]] = field(default_factory=list)  # after each step, what nothing reads
    is_identity = False  # and the program does not say which of several readers came through it

    def nodes(self) -> Iterator[Node]:
        for step in self.steps:
            yield from step.nodes() if isinstance(step, Call) else [step]

    def calls(self) -> Iterator["Call"]:
        yield self
        for step in self.steps:
            yield from step.calls() if isinstance(step, Call) else ()


def recorded(node: Node) -> Any:
    """Return what a node gave when it was exported. A tensor has its shape, but no values."""
    return node.meta.get("val")


def _is_tensor(node: Node) -> bool:
    return isinstance(recorded(node), Tensor)


def arguments_of(node: Node) -> dict[str, Any]:
    """Return an operator's arguments by name, defaults included."""
    if not hasattr(node.target, "overloadpacket"):
        return {}
    declared = operator_schema(node.target).arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    return {a.name: a.default_value for a in declared} | given | dict(node.kwargs)


def _set_argument(node: Node, name: str, value: object) -> None:
    place = list(arguments_of(node)).index(name)
    if place < len(node.args):
        node.update_arg(place, value)  # type: ignore[arg-type]
    else:
        node.update_kwarg(name, value)  # type: ignore[arg-type]


def open_regions(module: GraphModule) -> None:
    """Put the operations that ran under `no_grad` back in line, so that their layers are seen."""
    graph = module.graph
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", "") != "wrap_with_set_grad_enabled":
            continue
        enabled, holder, *operands = node.args
        region = getattr(module, holder.target)
        if any(inner.op == "get_attr" for inner in region.graph.nodes):
            continue  # it has regions of its own
        copies = dict(zip(region.graph.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(region.graph, copies)
        for copy in set(copies.values()) - set(operands):
            copy.meta[WITHOUT_GRADIENTS] = not enabled
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)


def switch_to_eval(module: GraphModule) -> bool:
    """Give dropout and the norms their settings for eval mode, and return whether any changed."""
    changed = False
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        arguments = arguments_of(node)
        drops = any(arguments.get(name) for name in ("p", "dropout"))
        if drops or arguments.get("running_mean") is not None:
            for flag in ("train", "training", "use_input_stats"):
                if arguments.get(flag):
                    changed = True
                    _set_argument(node, flag, False)
        if arguments.get("dropout_p"):
            changed = True
            _set_argument(node, "dropout_p", 0.0)
    return changed


def row_sizes(graph: Graph, inputs: list[Node], rows: int) -> dict[Node, tuple[int, int]]:
    """Return the sizes that may stand for the number of rows, as an argument and a place in it."""
    derived, sizes = set(inputs), {}
    for node in graph.nodes:
        if derived.intersection(node.all_input_nodes):
            derived.add(node)
        name = name_of(node.target) if node.op == "call_function" else ""
        if name in _VIEWS and node in derived and recorded(node.args[0]).shape[:1] == (rows,):
            argument, place = 1, 0
        elif name in _NEW_SIZES:
            is_state = any(name_of(user.target) in _RECURRENT for user in node.users)
            argument, place = int(isinstance(node.args[0], Node)), int(is_state)
        else:
            continue
        if list(node.args[argument])[place : place + 1] == [rows]:
            sizes[node] = argument, place
    return sizes


def _stack(node: Node, module: GraphModule) -> list[tuple[str, tuple[str, str]]]:
    """Return the calls that a node lies in. A region lies in those that all its nodes share."""
    if node.target is operator.getitem:
        return _stack(node.all_input_nodes[0], module)
    regions = [getattr(module, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    inner = [
        _stack(n, region)
        for region in regions
        if isinstance(region, GraphModule)
        for n in region.graph.nodes
        if n.op == "call_function" and n.meta.get("nn_module_stack")
    ]
    if inner:
        levels = zip(*inner, strict=False)
        return [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    return [item for item in node.meta.get("nn_module_stack", {}).items() if item[1][0]]


def _is_recurrent_result(node: Node) -> bool:
    """Return whether a node is a recurrent layer's output or state, of which one may go unread."""
    return node.target is operator.getitem and name_of(node.all_input_nodes[0].target) in _RECURRENT


def _is_data(node: Node) -> bool:
    """Return whether a node computes with tensors, as opposed to a size or a check."""
    return node.op == "output" or isinstance(recorded(node), Tensor | list | tuple)


def _unchanged_source(node: Node) -> Node | None:
    """Return the tensor that a node hands on as it is, if it does."""
    if not (_is_tensor(node) and _MAY_DO_NOTHING.fullmatch(name_of(node.target))):
        return None
    source = node.all_input_nodes[0]
    forms = {(str(recorded(n).shape), recorded(n).dtype) for n in (node, source)}
    return source if len(forms) == 1 else None


def _bypass_aliases(call: Call) -> None:
    """Let outside readers of a call's input read it directly.

    After a step that does nothing, such as `x.to(x.dtype)`, the export has every later reader of
    `x` read that step. It would then pass for the call's result.
    """
    nodes = list(call.nodes())
    inside = set(nodes)
    aliases: dict[Node, Node] = {}
    for node in nodes:
        source = _unchanged_source(node)
        if source is not None and (source in aliases or source not in inside):
            aliases[node] = aliases.get(source, source)
    readers = {n: [u for u in n.users if u not in inside and _is_data(u)] for n in nodes}
    if any(readers[node] for node in nodes if node not in aliases and _is_tensor(node)):
        for alias, source in aliases.items():
            alias.replace_all_uses_with(source, lambda user: user not in inside)
    else:
        call.is_identity = any(len(readers[alias]) > 1 for alias in aliases)


def has_unordered_results(call: Call) -> bool:
    """Return whether a call gives several tensors of which any could be its first."""
    shapes = [str(recorded(node).shape) for node in call.outputs]
    is_recurrent = any(map(_is_recurrent_result, call.outputs)) or recurrent_step(call)
    return bool(shapes) and shapes.count(shapes[0]) > 1 and not is_recurrent


def recurrent_step(call: Call) -> Node | None:
    """Return the operation of a call of one of torch's recurrent layers."""
    steps = (step for step in call.steps if isinstance(step, Node))
    found = (step for step in steps if name_of(step.target) in _RECURRENT)
    return next(found, None) if call.type.startswith("torch.nn.") else None


def _find_ends(call: Call, state: set[Node]) -> None:
    """Note the tensors that enter and leave a call, and when each of its own can be let go."""
    nodes = list(call.nodes())
    inside = set(nodes)
    read = (source for node in filter(_is_data, nodes) for source in node.all_input_nodes)
    call.inputs = [n for n in dict.fromkeys(read) if n not in inside | state and _is_tensor(n)]
    is_leaf = not any(isinstance(s, Call) for s in call.steps)
    tensors = list(filter(_is_tensor, nodes))
    call.outputs = [
        node
        for node in tensors
        if any(_is_data(user) and user not in inside for user in node.users)
        or (is_leaf and _is_recurrent_result(node))
    ] or tensors[-1:]
    if not any(map(_is_recurrent_result, call.outputs)):  # a by-product comes after the result
        call.outputs.sort(key=lambda node: any(_is_data(u) and u in inside for u in node.users))
    if call.inputs:  # a block's own result comes before what it hands on beside it
        shape = str(recorded(call.inputs[0]).shape)
        call.outputs.sort(key=lambda node: str(recorded(node).shape) != shape)
    step_of = {
        node: number
        for number, step in enumerate(call.steps)
        for node in (step.nodes() if isinstance(step, Call) else [step])
    }
    call.spent = [[] for _ in call.steps]
    for node in nodes:
        if node not in call.outputs and inside.issuperset(node.users):
            call.spent[max(step_of[n] for n in (node, *node.users))].append(node)


def call_tree(module: GraphModule, state: set[Node]) -> Call:
    """Group a graph's operations into calls. `state` has the nodes of weights and constants."""
    computing = [node for node in module.graph.nodes if node.op == "call_function"]
    stacks = (node.meta.get("nn_module_stack", {}).values() for node in computing)
    types = (kind for stack in stacks for path, kind in stack if not path)
    open_calls = [Call("", "", next(types, "ExportedProgram"))]
    for node in computing:
        if _is_tensor(node) or isinstance(recorded(node), list | tuple):
            stack = _stack(node, module)
            for level, (key, (path, kind)) in enumerate(stack, 1):
                if level >= len(open_calls) or open_calls[level].key != key:
                    call = Call(key, path, kind)
                    open_calls[level - 1].steps.append(call)
                    open_calls[level:] = [call]
            del open_calls[len(stack) + 1 :]
            open_calls[-1].steps.append(node)
        elif "assert_tensor_metadata" not in str(node.target):  # which a new type would fail
            open_calls[-1].steps.append(node)
    for call in list(open_calls[0].calls())[1:]:
        _bypass_aliases(call)
    for call in open_calls[0].calls():
        _find_ends(call, state)
    return open_calls[0]
