"""`RowReader`, which chooses a layer's tensor, puts its rows first, marks padding, and pools."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..hooks.call import Call
from ..hooks.conform import as_result
from ..inspection.infer_axes import infer_axes
from ..utils.errors import CaptureError, check_choice, check_count, shape_text, warn
from ..utils.nested import element_path, get_at
from ..utils.rows import join_rows, widest_float
from ..utils.tensors import dense, widened
from ..utils.types import Element, Nested
from ..values.address import Address, Key, for_key
from ..values.axes import Names, rows_first
from ..values.by_row import RowValue
from ..values.selection import per_layer
from ..values.sequences import unread_masks
from ..values.value import LayerTensor
from . import pooling
from .pooling import POOLS, TOKEN_POOLS, WORD_POOLS
from .sized_pools import GridPool, RandomPool, SizedPool


class Read(NamedTuple):
    """The rows that were read of one call, the names of their axes, and the unpooled value."""

    rows: Tensor  # it may share the layer's memory
    axes: Names
    source: RowValue


class RowReader:
    """A reader that turns layers' values into rows, by `pool`, `element` and `batch_dim`.

    Each option is one value for all layers, or a mapping by layer.
    """

    _by_call = False  # whether some option is for one call of a layer of which all are read

    def __init__(
        self, layers: Collection[Address], pool: object, element: Element, batch_dim: object
    ) -> None:
        self.pools = per_layer(pool, layers)
        self.elements = per_layer(element, layers)
        self.batch_dims = per_layer(batch_dim, layers)
        self._by_call = max(map(len, (self.pools, self.elements, self.batch_dims))) > len(layers)
        self._mentioned: set[str] = set()
        self._projected: dict[Key, torch.Size] = {}  # the first shape of a row, for each call
        for layer_pool in self.pools.values():
            if not (
                layer_pool is None or callable(layer_pool) or isinstance(layer_pool, SizedPool)
            ):
                check_choice(layer_pool, "pool", POOLS)
        for layer, axis in self.batch_dims.items():
            self.batch_dims[layer] = None if axis is None else check_count(axis, "batch_dim", 0)

    @property
    def ignores_padding(self) -> bool:
        """Return whether every layer's pool leaves the padding out by itself."""
        return all(
            isinstance(pool, str) and pool in (*TOKEN_POOLS, *WORD_POOLS)
            for pool in self.pools.values()
        )

    def pool_of(self, key: Key) -> Any:
        return for_key(self.pools, key, None)

    def _option(self, options: dict[str, Any], call: Call) -> Any:
        return for_key(options, call.key, None) if self._by_call else options[call.layer]

    def read(self, call: Call, whole: Nested, rows: int | None = None) -> Read:
        """Return the pooled rows of `whole`, a call's nested value.

        `rows` is their number where we made the batch. Then a function as `pool` sees no padding.
        """
        return self.pooled(call, self.by_row(call, whole, rows), rows)

    def pooled(self, call: Call, value: RowValue, rows: int | None) -> Read:
        """Apply the layer's pool, if it has one, to what `by_row` gave."""
        value.tensor = widened(value.tensor)
        pool = self._option(self.pools, call)
        if callable(pool):
            pooled = _by_function(pool, value, hide_padding=rows is not None)
            return Read(pooled, rows_first(pooled.ndim), value)
        if value.hides_padding and value.axes[1:2] == ("head",) and call.key.site.is_inside:
            raise CaptureError(
                f"The padding of '{value.layer}' cannot be located. Use attention_maps() by "
                "itself, or batches without padding.",
                value.layer,
            )
        if isinstance(pool, RandomPool):
            return Read(self._project(pool, call, value), ("row", None), value)
        if pool is None or value.tensor.ndim <= 2:
            return Read(value.closed_up(marked=True), value.axes, value)
        if isinstance(pool, GridPool):
            return Read(pool.of(value), ("row", None), value)
        if pool in TOKEN_POOLS and value.axes == ("row", "channel", "token"):
            value = value.tokens_second()
        if pool in WORD_POOLS:
            return Read(pooling.by_word(pool, value), ("row", "word", value.axes[-1]), value)
        self._mention(pool, value)
        return Read(_by_name(pool, value), pooling.pooled_axes(pool, value), value)

    def by_row(self, call: Call, whole: Nested, rows: int | None) -> RowValue:
        """Return the chosen tensor of a call's nested value, with its rows first."""
        path = element_path(whole, self._option(self.elements, call), call.layer)
        holder, tensor = get_at(whole, path[:-1]), get_at(whole, path)
        if isinstance(holder, PackedSequence) or tensor.is_nested:
            return RowValue.ragged(call.origin(), tensor if tensor.is_nested else holder)
        layer_tensor = LayerTensor(call.origin(), path, dense(tensor))
        value = infer_axes(layer_tensor, self._option(self.batch_dims, call))
        if value.is_in_doubt or rows not in (None, len(value.by_row.tensor)):
            raise value.no_rows(rows)
        value.check_has_all_rows()
        return value.by_row

    def _project(self, pool: RandomPool, call: Call, value: RowValue) -> Tensor:
        def of_rows(rows: Tensor) -> Tensor:
            first = self._projected.setdefault(call.key, rows.shape[1:])
            if rows.shape[1:] != first and value.layer not in self._mentioned:
                self._mentioned.add(value.layer)
                warn(
                    "pool",
                    f"The rows of layer '{value.layer}' differ in shape, so pool_random() mixes "
                    "their sizes into their distances. For texts, use a pool such as 'token_mean'.",
                )
            return pool.of(rows)

        _check_padding_is_known("pool_random()", value)
        return _group_by_group(of_rows, value)

    def _mention(self, pool: str, value: RowValue) -> None:
        """Warn, once for each layer, of a pool that is unlikely to do what the user wants."""
        if value.layer in self._mentioned:
            return
        for kind, find_problem in (("pool", pooling.misfit), ("unknown_mask", _unread_mask)):
            if message := find_problem(pool, value):
                self._mentioned.add(value.layer)
                return warn(kind, message)


def _unread_mask(pool: str, value: RowValue) -> str | None:
    """Return a warning if the input has a mask whose name does not say what it marks.

    Such a mask may mark either the padding or the tokens, so guessing could be wrong.
    """
    layout = value.origin.layout
    if pool not in TOKEN_POOLS or layout is None or any(t.is_padded for t in value.tokens.values()):
        return None
    for name, mask in unread_masks(layout.inputs).items():
        if mask.shape == value.tensor.shape[:2] and mask.any() and not mask.all():
            return (
                f"'{pool}' of layer '{value.layer}' includes any padding, as it cannot tell what "
                f"the argument `{name}` marks. Name it `attention_mask` (1 for a token) or "
                "`src_key_padding_mask` (true for padding), or use a function as `pool`."
            )
    return None


def _group_by_group(pool: Callable[[Tensor], Tensor], value: RowValue) -> Tensor:
    """Pool each group of rows that have the same padding, without that padding."""
    if value.real() is None:
        return pool(value.tensor)
    places, groups = zip(*value.unpadded(), strict=True)
    return join_rows([pool(group) for group in groups], places, value.layer)


def _by_function(pool: Callable[..., Any], value: RowValue, hide_padding: bool) -> Tensor:
    def checked(rows: Tensor) -> Tensor:
        # Contiguous, so that view() works whichever layout the model ran in.
        pooled = dense(as_result(pool(rows.clone(memory_format=torch.contiguous_format))))
        if len(rows) == 1 and pooled.ndim == 1 and len(pooled) > 1:
            pooled = pooled[None]  # the function dropped a dimension of length one
        if pooled.shape[:1] != rows.shape[:1]:
            raise CaptureError(
                f"`pool` turned {len(rows)} rows of layer '{value.layer}' into shape "
                f"{shape_text(pooled.shape)}; it must keep the rows first.",
                value.layer,
            )
        return widened(pooled)

    layout = value.origin.layout
    if hide_padding and layout is not None and layout.labels.has_our_padding:
        return _group_by_group(checked, value)
    return checked(value.closed_up(marked=True))


def _check_padding_is_known(pool: str, value: RowValue) -> None:
    if value.hides_padding:
        raise CaptureError(
            f"Layer '{value.layer}' gave shape {shape_text(value.tensor.shape)}, which the padding "
            f"mask does not fit, so {pool} would pool the padding too. Use a function as `pool`, "
            "or batches without padding.",
            value.layer,
        )


def _by_name(pool: str, value: RowValue) -> Tensor:
    if not value.tensor.is_floating_point():
        value.tensor = value.tensor.to(widest_float(value.tensor.device))
    if pool in TOKEN_POOLS:
        _check_padding_is_known(f"'{pool}'", value)
    if list(value.tokens) == [1] and (real := value.real()) is not None:
        if pool == "flatten":
            return value.closed_up(marked=True).flatten(1)
        if pool in TOKEN_POOLS and value.tensor.ndim == 3:
            return TOKEN_POOLS[pool](value.tensor, real[..., 0])
    return _group_by_group(lambda rows: pooling.without_padding(pool, value, rows), value)
