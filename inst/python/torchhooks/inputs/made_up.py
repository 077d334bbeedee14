"""Made-up input that fits a model's first layer."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..hub.config import configured_image_size, transformers_config
from ..hub.exported_layers import exported_row_shape
from ..inspection.graph import Graph, graph_of
from ..modules.models import Placement, as_module, type_name, unwrap
from ..utils.errors import ArgumentError, ModelError, TorchhooksError, check_count
from ..utils.private import Convolution
from ..utils.random_state import kept_random_state
from ..utils.types import Input, Model
from .batch import Batch
from .choose import source_for
from .whole_numbers import EMBEDDINGS

ENTRY_LAYERS = (Convolution, nn.Linear, *EMBEDDINGS, nn.RNNBase, nn.RNNCellBase)
_DEFAULT_SIDE = 64


def as_sizes(size: int | Iterable[int], name: str) -> tuple[int, ...]:
    sides = size if isinstance(size, Iterable) else [size]
    return tuple(check_count(side, name) for side in sides)


def first_layer(model: nn.Module) -> nn.Module | None:
    """Return the first layer, in order of definition, whose type tells what input it takes."""
    return next((module for module in model.modules() if isinstance(module, ENTRY_LAYERS)), None)


def _known_width(layer: nn.Module, attribute: str) -> int:
    if not getattr(layer, attribute):
        raise ModelError("A lazy first layer does not know its input. Use layer_info() with one.")
    return int(getattr(layer, attribute))


def fitting_shape(
    model: nn.Module, layer: nn.Module | None, size: tuple[int, ...] | None, fixed_only: bool = True
) -> tuple[int, ...]:
    """Return the shape of a batch of one row that fits `layer`.

    `size` gives the dimensions that `layer` leaves free.
    """
    if size is None and (shape := exported_row_shape(model)) is not None:
        return (1, *shape)
    if isinstance(layer, Convolution):
        rank = len(layer.kernel_size)
        if size is None and rank == 2:
            size = configured_image_size(unwrap(model), fixed_only)
        size = size or (_DEFAULT_SIDE,)
        if len(size) not in (1, rank):
            raise ArgumentError(
                f"The first layer is a {rank}-D convolution, so `size` needs {rank} "
                f"number{'s' if rank > 1 else ''}, not {len(size)}."
            )
        return (1, _known_width(layer, "in_channels"), *(size * rank)[:rank])
    if isinstance(layer, nn.Linear):
        return (1, *(size or ()), _known_width(layer, "in_features"))
    if isinstance(layer, nn.RNNCellBase):
        return (1, layer.input_size)
    if isinstance(layer, nn.RNNBase):
        steps = size or (_DEFAULT_SIDE,)
        return (1, *steps, layer.input_size) if layer.batch_first else (*steps, 1, layer.input_size)
    if layer is None:
        raise ModelError(
            f"{type_name(model)} has no convolution, Linear, Embedding or RNN to tell what input "
            "it takes. Use layer_info() with an example input or `input_size`."
        )
    table_sizes = [m.num_embeddings for m in model.modules() if isinstance(m, EMBEDDINGS)][1:]
    # A later table may hold positions, and then bounds the length.
    length = min([_DEFAULT_SIDE, *(n for n in table_sizes if n > 2)])
    return (1, *(size or (length,)))


def dummy_batch(
    model: nn.Module, layer: nn.Module | None, shapes: Sequence[tuple[int, ...]]
) -> Batch:
    """Make a batch with an argument of each shape, filled with random numbers.

    If `layer` is an embedding, the first argument is token ids instead.
    """
    placement = Placement(model)

    def make(shape: tuple[int, ...], ids: bool) -> Tensor:
        if ids:
            tokens = torch.zeros(shape, dtype=torch.int64, device=placement.device)
            end = getattr(transformers_config(model), "eos_token_id", None)
            if isinstance(end, int) and end < getattr(layer, "num_embeddings", 0):
                tokens[..., -1] = end  # where some classifiers read the text
            return tokens
        values = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        return values.uniform_(-1, 1)

    args = tuple(make(s, i == 0 and isinstance(layer, EMBEDDINGS)) for i, s in enumerate(shapes))
    return Batch.of(model, args, {}, range(1))


def first_pass(model: Model, x: Input, batch_size: int) -> Graph:
    """Return the graph of a pass on the first batch of `x`, or without `x`, on a made-up row."""
    module, batch_size = as_module(model), check_count(batch_size, "batch_size")
    with kept_random_state():
        if x is None:
            layer = first_layer(module)
            shape = fitting_shape(module, layer, None, fixed_only=False)
            try:
                return graph_of(dummy_batch(module, layer, [shape]).layout)
            except TorchhooksError as error:
                error.args = (f"A made-up row does not fit this model, so give `x`. {error}",)
                raise
        source = source_for(model, x)
        batch = next(source.batches(batch_size if source.can_be_split else None))
        groups = source.groups(batch.rows)
        return graph_of((batch if len(groups) == 1 else source.take(groups[0])).layout)
