"""`layer_info` and the totals that come from it."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.loaders import LoaderSource
from ...inputs.made_up import as_sizes, dummy_batch, first_layer, fitting_shape
from ...inspection.dry_run import log
from ...modules.call_stack import forward_parameters
from ...modules.layers import is_leaf, named_tensors
from ...modules.models import accepts_model_keyword, as_module, is_learner, type_name, unwrap
from ...utils.errors import ArgumentError, warn
from ...utils.private import own_modules
from ...utils.random_state import kept_random_state
from ...values.selection import select_layers
from .params import all_parameters, elements, packed_weights, warn_lazy
from .table import LayerRow, LayerTable, nearest_ancestor
from .trace import Trace, trace


def _example(learn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], input_size: Any) -> Batch:
    model = as_module(learn)
    layer = first_layer(model)
    if input_size is not None:
        if args or kwargs:
            raise ArgumentError("Give example inputs or `input_size`, not both.")
        several = isinstance(input_size, Iterable) and all(
            isinstance(s, Iterable) for s in input_size
        )
        sizes = input_size if several else [input_size]
        return dummy_batch(model, layer, [(1, *as_sizes(size, "input_size")) for size in sizes])
    if not (args or kwargs):
        if not is_learner(learn):
            return dummy_batch(model, layer, [fitting_shape(model, layer, None, fixed_only=False)])
        args = (learn.dls.train,)
    if args and kwargs:
        names = dict(zip(forward_parameters(unwrap(model)), args, strict=False))
        args, kwargs = (), names | kwargs
    source = source_for(learn, kwargs or (args[0] if len(args) == 1 else args))
    one_row = isinstance(source, LoaderSource)
    groups = source.groups(range(1) if one_row else source.all_rows())
    if len(groups) > 1:
        warn("unequal", "The rows differ in size, so only those like the first are counted.")
    return source.take(groups[0])


def _own_parameters(module: nn.Module) -> list[Tensor]:
    derived = own_modules(module).get("parametrizations")
    own = [*module.parameters(recurse=False), *packed_weights(module).values()]
    return [*own, *(derived.parameters() if derived else ())]


def _with_parameters(traced: Trace) -> list[LayerRow]:
    """The rows with their parameters, each at its first owner, then the owners that never ran."""
    rows = list(traced.rows)
    first_call = {row.layer: row for row in reversed(rows)}
    for name, module in traced.modules.items():
        if name not in first_call and _own_parameters(module):
            depth = (nearest_ancestor(name, first_call) or rows[0]).depth + 1
            first_call[name] = LayerRow(name, 0, type_name(module), depth, is_leaf(module))
            rows.append(first_call[name])
    counted: dict[int, Tensor] = {}
    for row in (row for row in rows if row.call <= 1):
        for parameter in _own_parameters(traced.modules[row.layer]):
            if id(parameter) not in counted:
                counted[id(parameter)] = parameter  # or an unpacked weight's id would be reused
                row.params += elements(parameter)
                row.trainable_params += elements(parameter) * parameter.requires_grad
    return rows


def _bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(elements(tensor) * tensor.dtype.itemsize for tensor in tensors.values())


@accepts_model_keyword
def layer_info(
    learn: Any, /, *xb: Any, input_size: Any = None, depth: int | None = None, **inputs: Any
) -> LayerTable:
    """A row for each module call, with its shapes, parameters and costs.

    >>> [(row.layer, row.params) for row in layer_info(model, x)]
    [('(model)', 0), ('0', 40), ('1', 0), ('2', 27)]

    Give example inputs, or `input_size` (one sample's shape), or neither for a Learner's own
    batch or a made-up one. Rows below `depth` are rolled up into their ancestors.
    """
    select_layers(learn)  # refuses what cannot be hooked
    with kept_random_state():
        traced = trace(as_module(learn), _example(learn, xb, inputs, input_size))
    if traced.uncounted:
        where = ", ".join(f"{op} in '{layer}'" for op, layer in traced.uncounted.items())
        warn(
            "uncounted",
            f"The MACs leave out {where}. Give such a module a method macs(out, *inputs).",
        )
    parameters, buffers = all_parameters(traced.model), named_tensors(traced.model, buffers=True)
    warn_lazy(parameters)
    table = LayerTable(
        _with_parameters(traced),
        buffers=sum(map(elements, buffers.values())),
        weight_bytes=_bytes(parameters) + _bytes(buffers),
        output_bytes=sum(row.output_bytes for row in traced.rows if row.leaf),
    )
    for row in table:
        log.debug("%s: %d activations, %d MACs", row.layer, row.activations, row.macs)
    return table if depth is None else table.to_depth(depth)


@accepts_model_keyword
def count_macs(m: Any, /, *xb: Any, input_size: Any = None, **inputs: Any) -> int:
    """Multiply-accumulates of convolutions, matrix products, attention and recurrent layers.

    >>> count_macs(model, x[:1])
    56
    """
    return layer_info(m, *xb, input_size=input_size, **inputs).totals["macs"]


@accepts_model_keyword
def count_activations(m: Any, /, *xb: Any, input_size: Any = None, **inputs: Any) -> int:
    """The number of output elements of all convolutions.

    >>> count_activations(nn.Conv2d(3, 2, 3), input_size=(3, 5, 5))
    18
    """
    return layer_info(m, *xb, input_size=input_size, **inputs).totals["activations"]
