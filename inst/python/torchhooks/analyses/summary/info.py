"""`layer_info` and the totals that come from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.learners import made_up_row
from ...inputs.loaders import LoaderSource
from ...inputs.made_up import as_sizes, dummy_batch, first_layer, fitting_shape
from ...inspection.dry_run import log
from ...modules.call_stack import forward_parameters
from ...modules.layers import is_leaf, named_tensors
from ...modules.models import accepts_model_keyword, as_module, is_learner, type_name, unwrap
from ...utils.errors import ArgumentError, warn
from ...utils.private import own_modules
from ...utils.random_state import kept_random_state
from ...utils.types import Input, Model
from ...values.selection import select_layers
from .params import all_parameters, elements, packed_weights, warn_lazy
from .table import LayerRow, LayerTable, nearest_ancestor
from .trace import Trace, trace

InputSize = int | Sequence[int] | Sequence[Sequence[int]] | None


def _example(
    learn: Model, args: tuple[Input, ...], kwargs: dict[str, Input], input_size: InputSize
) -> Batch:
    """Return the batch to trace: the user's inputs, a Learner's row, or a made-up sample."""
    model = as_module(learn)
    layer = first_layer(model)
    if input_size is not None:
        if args or kwargs:
            raise ArgumentError("Give example inputs or `input_size`, not both.")
        sizes: Iterable[Any] = [input_size]
        if isinstance(input_size, Iterable) and all(isinstance(s, Iterable) for s in input_size):
            sizes = input_size  # one for each of several inputs
        return dummy_batch(model, layer, [(1, *as_sizes(size, "input_size")) for size in sizes])
    if not (args or kwargs):
        if not is_learner(learn):
            return dummy_batch(model, layer, [fitting_shape(model, layer, None, fixed_only=False)])
        args = (
            (learn.dls.train,) if getattr(learn.dls.train, "n", None) != 0 else made_up_row(learn)
        )
    if args and kwargs:
        names = dict(zip(forward_parameters(unwrap(model)), args, strict=False))
        args, kwargs = (), names | kwargs
    positional = args[0] if len(args) == 1 else args
    source = source_for(learn, kwargs or positional)
    one_row = isinstance(source, LoaderSource)
    groups = source.groups(range(1) if one_row else source.all_rows())
    if len(groups) > 1:
        warn("unequal", "The rows differ in size, so only those like the first are counted.")
    return source.take(groups[0])


def _own_parameters(module: nn.Module) -> list[Tensor]:
    """Return a module's direct parameters, including packed and parametrized weights."""
    derived = own_modules(module).get("parametrizations")
    direct = [*module.parameters(recurse=False), *packed_weights(module).values()]
    return [*direct, *(derived.parameters() if derived else ())]


def _with_parameters(traced: Trace) -> list[LayerRow]:
    """Charge each parameter to its first owner's row, and add rows for owners that never ran."""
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
                if parameter.requires_grad:
                    row.trainable_params += elements(parameter)
    return rows


def _bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(elements(tensor) * tensor.dtype.itemsize for tensor in tensors.values())


@accepts_model_keyword
def layer_info(
    learn: Model,
    /,
    *xb: Input,
    input_size: InputSize = None,
    depth: int | None = None,
    **inputs: Input,
) -> LayerTable:
    """Return a table with a row for each module call, with its shapes, parameters and costs.

    It follows one forward pass through a copy of the model, without values where the model allows
    that. Without example inputs or `input_size`, a Learner supplies one row of its data, and other
    models get a made-up sample.

    Args:
        learn: A module or a fastai Learner. It may also be passed as `model`.
        *xb: Example inputs, which are the model's positional arguments.
        input_size: One sample's shape, which is run as a batch of one, or a list of shapes for
            several inputs. It cannot be combined with example inputs.
        depth: Leave out deeper rows, and add their counts to their ancestors. The model itself is
            at depth 0.
        **inputs: Example inputs that are the model's keyword arguments.

    Returns:
        A `LayerTable` in the order in which the calls start, with the model first. Modules that own
        parameters and never ran come last.

    >>> [(row.layer, row.params) for row in layer_info(model, x)]
    [('(model)', 0), ('0', 40), ('1', 0), ('2', 27)]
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
    parameters = all_parameters(traced.model)
    buffers = named_tensors(traced.model, buffers=True)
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
def count_macs(m: Model, /, *xb: Input, input_size: InputSize = None, **inputs: Input) -> int:
    """Count the multiply-accumulates of convolutions, matrix products, attention and RNNs.

    Biases, norms and activation functions are left out, and attention counts in full even if it is
    causal. The count is for one pass over all the example rows, as in `layer_info`.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        *xb: Example inputs, which are the model's positional arguments.
        input_size: One sample's shape, or a list of shapes for several inputs, in place of
            examples.
        **inputs: Example inputs that are the model's keyword arguments.

    >>> count_macs(model, x[:1])
    56
    """
    return layer_info(m, *xb, input_size=input_size, **inputs).totals["macs"]


@accepts_model_keyword
def count_activations(
    m: Model, /, *xb: Input, input_size: InputSize = None, **inputs: Input
) -> int:
    """Count the output elements of all convolutions.

    The count is for one pass over all the example rows, as in `layer_info`.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        *xb: Example inputs, which are the model's positional arguments.
        input_size: One sample's shape, or a list of shapes for several inputs, in place of
            examples.
        **inputs: Example inputs that are the model's keyword arguments.

    >>> count_activations(nn.Conv2d(3, 2, 3), input_size=(3, 5, 5))
    18
    """
    return layer_info(m, *xb, input_size=input_size, **inputs).totals["activations"]
