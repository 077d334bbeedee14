"""The fast path to per-sample gradients: one backward pass, then each layer's rule."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...hooks.call import Call
from ...hooks.conform import tensor_like
from ...hooks.tap import Tap
from ...inputs.batch import Batch
from ...inspection.value_reads import ValueReads
from ...modules.layers import distinct, walk
from ...modules.models import type_name, unwrap
from ...run.changes import Changes
from ...run.losses import Loss
from ...utils import private
from ...utils.errors import ShapeError, shape_text
from ...utils.nested import first_tensor
from ...utils.tensors import dense
from ...utils.types import Nested
from ...values.selection import as_selection
from .rowwise import Parameters, row_losses
from .rules import RULES, as_steps, is_built_in, is_plain_linear, linear_weight_norms, row_norms

Owners = list[tuple[Call, str]]  # the calls that use a parameter, and its name in each one's layer


class _Use(NamedTuple):
    """A call's input with its version at the time, and the autograd nodes that the call made."""

    input: Tensor | None
    version: int
    first_node: int
    last_node: int = -1


class _Uses(Changes):
    """A watcher of gradients that also notes a `_Use` on each call."""

    def _start(self, call: Call) -> None:
        layer_input = first_tensor(call.inputs)
        version = -1 if layer_input is None else private.version_of(layer_input)
        call.note = _Use(layer_input, version, private.next_node_number())

    def _value(self, call: Call, value: Nested) -> Nested:
        call.note = call.note._replace(last_node=private.next_node_number())
        return super()._value(call, value)


def _users(total: Tensor) -> dict[int, list[int]]:
    """Return the numbers of the autograd nodes that read each leaf, by the leaf's id."""
    users = defaultdict(list)
    pending: list[Any] = [total.grad_fn] if total.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        for earlier, _ in node.next_functions:
            if hasattr(earlier, "variable"):
                users[id(earlier.variable)].append(private.node_number(node))
            elif earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return users


def _objection(module: nn.Module) -> str | None:
    """Return why a layer cannot take the fast path, or None if it can."""
    if type(module) not in RULES or "forward" in vars(module):
        return f"there is no rule for {type_name(module)}"
    owners = (getattr(hook, "__self__", None) for hook in private.forward_hooks(module).values())
    if any(not isinstance(owner, Tap) or owner.edits for owner in owners):
        return "another hook may change its output"
    return None


class LayerPath:
    """The fast path for one model. `reasons` says why it leaves out some wanted parameters."""

    def __init__(self, model: nn.Module, wanted: Parameters) -> None:
        self._model, self._wanted = model, wanted
        names = {id(parameter): name for name, parameter in wanted.items()}
        self._layers: dict[str, nn.Module] = {}
        self._owned: dict[str, dict[str, str]] = {}  # by layer, parameters' local to full names
        self.reasons: dict[str, str] = {}
        for layer, module in distinct((n, unwrap(m)) for n, m in walk(model)).items():
            parameters = private.own_parameters(module).items()
            owned = {local: names[id(p)] for local, p in parameters if id(p) in names}
            if owned and (objection := _objection(module)):
                self.reasons.update(dict.fromkeys(owned.values(), objection))
            elif owned:
                self._layers[layer], self._owned[layer] = module, owned
            if isinstance(module, private.BatchNorm) and module.running_mean is None:
                self.reasons = dict.fromkeys(wanted, f"'{layer}' normalises over the batch")
                break

    def by_users_rules(self) -> dict[str, str]:
        """Return the parameters that a user's rule covers, each with its layer's type."""
        ruled = {name: module for name, module in self._layers.items() if not is_built_in(module)}
        return {n: type_name(m) for layer, m in ruled.items() for n in self._owned[layer].values()}

    def run(self, batch: Batch, loss: Loss, norms: bool) -> Parameters:
        """Return the gradients or norms that this path can give, and add the rest to `reasons`."""
        if self.reasons.keys() == self._wanted.keys():
            return {}
        with _Uses(as_selection(self._layers), grad=True) as uses:
            inputs = batch.copy()
            with ValueReads() as reads:
                output = uses.forward(self._model, inputs)
            if reads.seen:  # a row alone might take another branch than its batch
                self.reasons = dict.fromkeys(self._wanted, "the model's path depends on its data")
                return {}
            total = row_losses(output, batch, loss)
            users = _users(total)
            uses.backward(total)
        reached = self._reached(uses, users, len(batch.rows))
        with torch.no_grad():
            results = _linear_norms(reached, uses) if norms else {}
            rest = {name: owners for name, owners in reached.items() if name not in results}
            for name, gradients in self._by_rules(rest, uses, len(batch.rows)):
                results[name] = row_norms(gradients) if norms else gradients
        return results

    def _reached(self, uses: _Uses, users: dict[int, list[int]], rows: int) -> dict[str, Owners]:
        """Return the calls that got a gradient, for each parameter that suits this path."""
        owners = defaultdict(list)
        for call in uses.calls:
            for local, name in self._owned[call.layer].items():
                owners[name].append((call, local))
        reached = (call for call in uses.calls if call.key in uses.gradients)
        faults = {call: _fault(call, uses.gradients[call.key].tensor, rows) for call in reached}
        for name, parameter in self._wanted.items():
            calls = [call for call, _ in owners[name]]
            if _used_outside(calls, users[id(parameter)]):
                self.reasons.setdefault(name, "it is also used outside its layer")
            elif fault := next(filter(None, map(faults.get, calls)), None):
                self.reasons.setdefault(name, fault)
        return {
            name: [owner for owner in owners[name] if owner[0] in faults]
            for name in self._wanted
            if name not in self.reasons
        }

    def _by_rules(
        self, reached: dict[str, Owners], uses: _Uses, rows: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each parameter's gradients, summed over its calls.

        Each call's rule runs once, and a parameter's sum is let go after its last call.
        """
        for name in (name for name, owners in reached.items() if not owners):
            yield name, self._wanted[name].new_zeros(rows, *self._wanted[name].shape)
        calls_left = {name: len(owners) for name, owners in reached.items()}
        sums: Parameters = {}
        for call in uses.calls:
            owned = {local: n for local, n in self._owned[call.layer].items() if n in reached}
            if not owned or call.key not in uses.gradients:
                continue
            layer_input = dense(call.note.input)
            gradient = uses.gradients[call.key].tensor
            parts = RULES[type(call.module)](call.module, layer_input, gradient)
            for local, name in owned.items():
                part = _gradient_in(parts, call, local, rows)
                sums[name] = sums[name] + part if name in sums else part
                calls_left[name] -= 1
                if not calls_left[name]:
                    yield name, sums.pop(name)


def _gradient_in(parts: object, call: Call, name: str, rows: int) -> Tensor:
    """Take one parameter's gradients from what a rule returned, and check their size."""
    parameter = call.module.get_parameter(name)
    value = parts.get(name) if isinstance(parts, Mapping) else None
    if value is not None and not isinstance(value, Tensor):
        value = tensor_like(value, parameter)
    if value is None or value.numel() != rows * parameter.numel():
        raise ShapeError(
            f"The rule for {type_name(call.module)} must return an element '{name}' of shape "
            f"{shape_text((rows, *parameter.shape))} for layer '{call.layer}'.",
            call.layer,
        )
    return value.reshape(rows, *parameter.shape).contiguous()


def _used_outside(calls: list[Call], users: list[int]) -> bool:
    """Return whether any of the autograd nodes in `users` was made outside all the calls.

    The calls follow each other, so a node can only be in the last that began by then.
    """
    starts = [call.note.first_node for call in calls]
    places = ((user, bisect_right(starts, user)) for user in users)
    return any(not place or user >= calls[place - 1].note.last_node for user, place in places)


def _fault(call: Call, gradient: Tensor, rows: int) -> str | None:
    """Return why a rule cannot be applied to this call, or None if it can."""
    layer_input = call.note.input
    batched = layer_input is not None and layer_input.shape[:1] == gradient.shape[:1] == (rows,)
    # A lone sample may have as many features as rows.
    if batched and layer_input.is_floating_point():
        batched = layer_input.ndim > len(getattr(call.module, "kernel_size", ())) + 1
    if not batched:
        return "its layer's first dimension is not the batch"
    if private.version_of(layer_input) != call.note.version:
        return "its layer's input is overwritten later"
    if is_built_in(call.module) and gradient.dtype != call.module.weight.dtype:
        return "its layer runs in mixed precision"
    return None


def _linear_norms(reached: dict[str, Owners], uses: _Uses) -> Parameters:
    """Return the norms for the parameters that only plain `Linear` layers use.

    Several calls count as one call with more steps.
    """

    def steps(parts: list[Tensor]) -> Tensor:
        joined = [as_steps(dense(part)) for part in parts]
        return joined[0] if len(joined) == 1 else torch.cat(joined, 1)

    norms = {}
    for name, owners in reached.items():
        if not owners or not all(is_plain_linear(call.module) for call, _ in owners):
            continue
        gradient = steps([uses.gradients[call.key].tensor for call, _ in owners])
        if owners[0][1] == "bias":
            norms[name] = row_norms(gradient if gradient.shape[1] == 1 else gradient.sum(1))
        else:
            inputs = steps([call.note.input for call, _ in owners])
            norms[name] = linear_weight_norms(inputs, gradient)
    return norms
