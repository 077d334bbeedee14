"""The modules that run an exported program, one for each layer of the model it was made from."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from ..modules.blame import hand_on
from ..utils.errors import ModelError, ShapeError, counted, position, shape_text, warn
from ..utils.switches import setting
from ..utils.tensors import is_followable
from .program import WITHOUT_GRADIENTS, Call, recorded

_SMALLEST_RANGE = 2  # torch exports a free size as at least this, though one works too


@dataclass(eq=False)
class Program:
    """What an exported model computes. It holds no weights, so copies of the model share it."""

    root: Call
    state: dict[Node, str]  # the paths of parameters, buffers and constants
    regions: dict[Node, Any]  # the branches of conditions, and the like
    inputs: list[Node]
    constants: dict[Node, Any]  # the arguments whose values were fixed at the export
    ranges: Mapping[Any, Any]  # of the sizes that are free
    outputs: list[Any]
    # A program for one number of rows that was shown to work for others has that number here.
    rows: int | None = None
    row_sizes: dict[Node, tuple[int, int]] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> Any:
        raise ModelError("An exported program cannot be pickled. Keep its file, or its weights.")

    def _check_size(self, node: Node, axis: int, size: int) -> None:
        """Refuse a size that the program was not made for, as it might reshape it wrongly."""
        declared = recorded(node).shape[axis]
        low = high = declared
        if not isinstance(declared, int):
            limits = self.ranges.get(declared.node.expr)
            low = limits.lower if limits and limits.lower > _SMALLEST_RANGE else 0
            high = limits.upper if limits else size
        if low <= size <= high or (axis == 0 and self.rows is not None):
            return
        sizes = str(low) if low == high else f"{low} to {high}".replace("to int_oo", "or more")
        advice = "Export it again with `dynamic_shapes`"
        if axis == 0:
            rows = counted(int(high if size > high else low), "row")
            advice += f", or if that dimension holds the rows, run it on {rows} at a time"
        raise ShapeError(
            f"The program was exported for a size of {sizes} in dimension {position(axis)} of "
            f"'{node.name}', but got {size}. {advice}."
        )

    def _checked(self, node: Node, value: Any) -> Any:
        if node in self.constants:
            if value != self.constants[node]:
                raise ShapeError(
                    f"The program was exported with {node.name} = {self.constants[node]!r}, which "
                    "cannot be changed."
                )
        elif isinstance(declared := recorded(node), Tensor):
            if not isinstance(value, Tensor) or value.ndim != declared.ndim:
                raise ShapeError(
                    f"The program takes an array of shape {shape_text(declared.shape)} as "
                    f"'{node.name}', not {shape_text(getattr(value, 'shape', ()))}."
                )
            for axis, size in enumerate(value.shape):
                self._check_size(node, axis, size)
        return value

    def run(self, model: nn.Module, arguments: list[Any]) -> list[Any]:
        """Return the program's flat outputs for its flat arguments, on the weights of `model`."""
        values = dict(zip(self.inputs, map(self._checked, self.inputs, arguments), strict=True))
        first = next((value for value in arguments if isinstance(value, Tensor)), None)
        values |= {node: attrgetter(path)(model) for node, path in self.state.items()}
        values |= self.regions
        _Pass(self, model, values, first, self.root).run_steps()
        return list(map_arg(self.outputs, values.__getitem__))


def _is_same(one: Tensor, other: Any) -> bool:
    if other is None:  # the pass skipped the layer, and reused its output
        return True
    return one is other or not is_followable(one) or one.is_meta or torch.equal(one, other)


class _Pass(NamedTuple):
    """A pass of a program, at one of its calls."""

    program: Program
    model: nn.Module
    values: dict[Node, Any]
    first_input: Tensor | None
    call: Call

    def run_steps(self) -> None:
        for step, spent in zip(self.call.steps, self.call.spent, strict=True):
            if isinstance(step, Call):
                self._call_layer(step)
            else:
                self.values[step] = self._compute(step)
            for node in spent:
                self.values.pop(node, None)

    def _compute(self, node: Node) -> Any:
        given: Any = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs, first = list(given[0]), dict(given[1]), self.first_input
        operator: Any = node.target
        if first is not None and node in self.program.row_sizes:
            argument, place = self.program.row_sizes[node]
            args[argument] = [*args[argument][:place], len(first), *args[argument][place + 1 :]]
        if first is not None and "device" in kwargs:  # the model may have moved since
            kwargs["device"] = first.device
        with torch.no_grad() if node.meta.get(WITHOUT_GRADIENTS) else nullcontext():
            return hand_on(operator, args, kwargs)

    def _call_layer(self, call: Call) -> None:
        inputs = [self.values[node] for node in call.inputs]
        is_frozen = call.outputs and all(n.meta.get(WITHOUT_GRADIENTS) for n in call.outputs)
        with (
            setting(_pass, self._replace(call=call)),
            torch.no_grad() if is_frozen else nullcontext(),
        ):
            result = hand_on(self.model.get_submodule(call.path), inputs)
        results = [result] if len(call.outputs) == 1 else result
        if call.is_identity and not all(map(_is_same, results, map(self.values.get, call.outputs))):
            warn(
                "exported",
                f"Layer '{call.path}' hands its input on as it is, and the program does not say "
                "which later steps read it through the layer. The edit reaches all that read it.",
            )
        self.values.update(zip(call.outputs, results, strict=True))


_pass: ContextVar[_Pass | None] = ContextVar("exported_pass", default=None)


class ExportedLayer(nn.Module):
    """A layer that runs its part of the pass in progress. Subclasses have the original's name."""

    def forward(self, *inputs: Tensor) -> Any:
        current = _pass.get()
        if current is None or current.model.get_submodule(current.call.path) is not self:
            raise ModelError("A layer of an exported program runs only as a part of the whole.")
        call, values = current.call, current.values
        outer = {node: values[node] for node in call.inputs}
        values.update(zip(call.inputs, inputs, strict=True))  # which a hook may have replaced
        current.run_steps()
        values.update(outer)
        outputs = tuple(values[node] for node in call.outputs)
        return outputs[0] if len(outputs) == 1 else outputs


class ExportedModel(nn.Module):
    """The outermost module of an exported program. Subclasses have the original's signature."""

    torchhooks_program: Program
    forward: Callable[..., Any]


def exported_row_shape(model: nn.Module) -> tuple[int, ...] | None:
    """Return the shape of a row of an exported program's first input, if that is fixed."""
    if not isinstance(model, ExportedModel):
        return None
    shape = tuple(getattr(recorded(model.torchhooks_program.inputs[0]), "shape", ()))[1:]
    return shape if all(isinstance(size, int) for size in shape) else None
