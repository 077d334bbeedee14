"""Loading a program from `torch.export` as a module that has its layers under their own names."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node

from ..modules.guard import looking
from ..operations.names import name_of
from ..utils.errors import ModelError, ShapeError, listing, warn
from ..utils.interrupts import interruptible
from ..utils.nested import children, get_at, tensors
from ..utils.private import own_buffers, own_modules, own_parameters
from ..utils.tensors import agree
from .exported_layers import ExportedLayer, ExportedModel, Program
from .program import (
    Call,
    arguments_of,
    call_tree,
    has_unordered_results,
    open_regions,
    recorded,
    recurrent_step,
    row_sizes,
    switch_to_eval,
)

_REBUILT = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")


@cache
def _layer_class(name: str) -> type[ExportedLayer]:
    return type(name, (ExportedLayer,), {"__module__": __name__})


def _torch_layer(calls: list[Call], program: Program) -> nn.Module | None:
    """Rebuild a Linear, a convolution or an Embedding, whose types tell the analyses much.

    The layer has no weights yet. The result is None if it did anything else than such a layer does.
    """
    call, name = calls[0], calls[0].type.rpartition(".")[2]
    steps = [node for node in call.nodes() if isinstance(recorded(node), Tensor)]
    is_known = call.type.startswith("torch.nn.") and name in _REBUILT
    is_plain = all(len(each.steps) == len(each.inputs) == 1 for each in calls) and len(steps) == 1
    if not (is_known and is_plain and name_of(steps[0].target) == name.lower()):
        return None
    given = arguments_of(steps[0])
    own = {key: given[key] for key in ("weight", "bias") if given.get(key) is not None}
    if not own or not all(node in program.state for node in own.values()):
        return None
    outputs, inputs, *kernel = recorded(given["weight"]).shape
    if name == "Linear":
        return nn.Linear(inputs, outputs, "bias" in own, "meta")
    if name == "Embedding":
        padding = None if given["padding_idx"] < 0 else given["padding_idx"]
        return nn.Embedding(outputs, inputs, padding, device="meta")
    options = {key: given[key] for key in ("stride", "padding", "dilation", "groups")}
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
    options |= {"bias": "bias" in own, "device": "meta"}
    return getattr(nn, name)(inputs * given["groups"], outputs, kernel, **options)


def _place(model: nn.Module, path: str, kinds: Callable[[str], nn.Module]) -> nn.Module:
    """Return the module at a path, after making it and its parents if need be."""
    if not path:
        return model
    parent, _, name = path.rpartition(".")
    members = own_modules(_place(model, parent, kinds))
    if name not in members:
        members[name] = kinds(path)
    return members[name]


def _add_layers(model: nn.Module, program: Program, exported: ExportedProgram) -> None:
    calls: dict[str, list[Call]] = {}
    for call in program.root.calls():
        calls.setdefault(call.path, []).append(call)
    state = {**exported.state_dict, **exported.constants}
    parents = {path.rpartition(".")[0]: path.rpartition(".")[2] for path in calls}

    def new_layer(path: str) -> nn.Module:
        if path in calls:
            rebuilt = _torch_layer(calls[path], program) if f"{path}.weight" in state else None
            layer = rebuilt or _layer_class(calls[path][0].type.rpartition(".")[2])()
            if (step := recurrent_step(calls[path][0])) is not None:
                vars(layer)["batch_first"] = bool(arguments_of(step).get("batch_first", True))
            return layer
        if any(other.startswith(f"{path}.") for other in calls):  # it holds layers, and never ran
            return nn.ModuleList() if parents.get(path, "0").isdigit() else nn.ModuleDict()
        return _layer_class("Module")()

    for path in calls:
        _place(model, path, new_layer)
    tied: dict[Any, Any] = {}
    parameters = set(exported.graph_signature.parameters)
    for path, value in state.items():
        owner, _, name = path.rpartition(".")
        layer = _place(model, owner, new_layer)
        if not isinstance(value, Tensor):
            setattr(layer, name, value)
            continue
        memory = (value.data_ptr(), value.shape, value.stride()) if value.numel() else path
        if path in parameters or isinstance(value, nn.Parameter):
            parameter = nn.Parameter(value.detach(), value.requires_grad)
            own_parameters(layer)[name] = tied.setdefault(memory, parameter)
        elif path in exported.state_dict:
            own_buffers(layer)[name] = value
        else:
            layer.register_buffer(name, value, persistent=False)


def _leaves(template: object, path: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the place of each flat argument, with its path in the nested ones."""
    if isinstance(template, int):
        yield template, path
    for key, member in (children(template) or {}).items():
        yield from _leaves(member, (*path, key))


def _model_class(exported: ExportedProgram, program: Program) -> type[ExportedModel]:
    """Make a class whose `forward` takes and gives what the original's did."""
    taken, given = exported.call_spec.in_spec, exported.call_spec.out_spec
    args, kwargs = taken.unflatten(list(range(len(program.inputs))))
    names = getattr(exported.module_call_graph[0].signature, "forward_arg_names", None) or ()
    names = names[: len(args)] or [f"input_{place}" for place in range(len(args))]
    template = dict(zip(names, args, strict=True)) | kwargs
    paths = [path for _, path in sorted(_leaves(template))]
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, either, default=None) for name in template]
    signature = inspect.Signature([inspect.Parameter("self", either), *parameters])

    def forward(self: ExportedModel, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(self, *args, **kwargs).arguments
            fixed = {
                p[0]: program.constants.get(n) for n, p in zip(program.inputs, paths, strict=True)
            }
            flat = [get_at(fixed | bound, path) for path in paths]
        except (TypeError, KeyError) as error:
            raise ShapeError(f"The program takes ({', '.join(template)}): {error}") from None
        return given.unflatten(program.run(self, flat))

    forward.__signature__ = signature  # type: ignore[attr-defined]
    members = {"forward": forward, "torchhooks_program": program, "__module__": __name__}
    return type(program.root.type.rpartition(".")[2], (ExportedModel,), members)


def _program(exported: ExportedProgram) -> Program:
    module, signature = exported.graph_module, exported.graph_signature
    placeholders = zip(
        module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    )
    specs = dict(placeholders)
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    state = {node: str(spec.target) for node, spec in specs.items() if node not in inputs}
    (results,) = module.graph.find_nodes(op="output")[0].args
    outputs = zip(results, signature.output_specs, strict=True)
    return Program(
        call_tree(module, set(state)),
        state,
        {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")},
        inputs,
        {n: specs[n].arg.value for n in inputs if isinstance(specs[n].arg, ConstantArgument)},
        exported.range_constraints,
        [result for result, spec in outputs if spec.kind == OutputKind.USER_OUTPUT],
    )


def _made_up(node: Node, example: Tensor | None, rows: int) -> Tensor:
    """Return random rows for an argument. Whole numbers are drawn from those of its example."""
    like = recorded(node)
    shape = (rows, *like.shape[1:])
    if like.dtype.is_floating_point or example is None:
        numbers = torch.rand(shape)
        numbers[1] = 300 * torch.randn(shape[1:])  # which a scaling by the whole batch would notice
        return numbers.to(like.dtype)
    return example.flatten()[torch.randint(example.numel(), shape)]


@torch.no_grad()
def _free_the_rows(model: nn.Module, program: Program, exported: ExportedProgram) -> None:
    """Let a program for a fixed number of rows take any, if it then gives each row the same.

    Most exports are made on one example, which fixes that number though nothing depends on it.
    """
    nodes = [node for node in program.inputs if node not in program.constants]
    shapes = [tuple(getattr(recorded(node), "shape", ())) for node in nodes]
    is_fixed = all(shape and all(isinstance(size, int) for size in shape) for shape in shapes)
    if not is_fixed or len({shape[0] for shape in shapes}) != 1:
        return
    count, examples = shapes[0][0], dict(zip(nodes, tensors(exported.example_inputs), strict=False))
    pool = {node: _made_up(node, examples.get(node), count + 2) for node in nodes}

    def run(rows: list[int]) -> list[Tensor]:
        flat = [pool[n][rows] if n in pool else program.constants[n] for n in program.inputs]
        with looking(model):
            return tensors(program.run(model, flat))

    try:
        ends = [*range(count)], [*range(2, count + 2)]
        expected = list(map(run, ends))
        program.rows, program.row_sizes = count, row_sizes(exported.graph, nodes, count)
        together = run([*range(count + 2)])
        is_free = all(
            len(whole) == count + 2 and part.shape == whole[rows].shape and agree(part, whole[rows])
            for rows, parts in zip(ends, expected, strict=True)
            for part, whole in zip(parts, together, strict=True)
        )
    except (RuntimeError, IndexError, TypeError):
        is_free = False
    if not is_free:
        program.rows, program.row_sizes = None, {}


def _mention_unordered_results(model: nn.Module, program: Program) -> None:
    calls = (call for call in program.root.calls() if call.path and has_unordered_results(call))
    paths = dict.fromkeys(call.path for call in calls)
    if unsure := [
        path for path in paths if any(True for _ in model.get_submodule(path).parameters())
    ]:
        warn(
            "exported",
            f"The program does not record the order of the tensors that {listing(unsure)} gives, "
            "so its first is a guess. hook_outputs() shows them all, and `element` chooses.",
        )


@interruptible
def load_exported(path: Path) -> nn.Module:
    try:
        with path.open("rb") as file:
            exported = torch.export.load(file)
    except Exception as error:
        raise ModelError(
            f"torch {torch.__version__} could not open the exported program '{path}'. It may need "
            "the version that wrote it, the device that it was exported on, or the package that "
            f"defines its output's type, which `source` can import. ({error})"
        ) from error
    open_regions(exported.graph_module)
    if switch_to_eval(exported.graph_module):
        warn(
            "training",
            f"'{path}' was exported in training mode. Its dropout and norms now work as in eval "
            "mode, but anything else that depends on the mode stays as it was. To be sure, have it "
            "exported again after model.eval().",
        )
    program = _program(exported)
    model = _model_class(exported, program)()
    _add_layers(model, program, exported)
    _free_the_rows(model, program, exported)
    _mention_unordered_results(model, program)
    return model
