"""Arrays and tensors as input, converted batch by batch to the types the model takes."""

import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..inspection.facts import stated_fact
from ..inspection.row_dimension import may_take_time_first, row_dimension, row_dimension_in_halves
from ..modules.call_stack import Arguments, named_inputs
from ..modules.models import type_name, unwrap
from ..utils.errors import InputError, listing, position, warn
from ..utils.nested import check_depth, children, map_leaves, tensor_paths, tensors
from ..utils.rows import Rows, take_rows
from ..utils.tensors import borrow, copy_into, is_whole, tensor_bytes
from ..utils.transfers import sent
from ..utils.types import Input
from ..values.layout import Labels
from .batch import Batch
from .row_array import RowArray
from .source import Source, split
from .whole_numbers import EMBEDDINGS, measurements

_INTEGER_ARGUMENT = re.compile(r"(.*_)?(ids|index|indices|lengths|attention_mask)")
_ROWS_IN_HALVES, _NUMBERS_IN_HALVES = 128, 2**16  # the most for that dry run


def _is_numbers(value: object) -> bool:
    """Return whether a value is a list of numbers, or lists of those, by its first member."""
    depth = 0
    while isinstance(value, list) and value:
        value, depth = value[0], depth + 1
        check_depth(depth)
    return depth > 0 and isinstance(value, Number)


def as_array(value: Input) -> Any:
    """Convert a data frame or lists of numbers to an array, and return anything else as it is."""
    if hasattr(value, "to_numpy"):
        dtypes = dict(value.dtypes) if hasattr(value, "columns") else {}
        if not_numeric := [name for name, dtype in dtypes.items() if dtype.kind not in "biuf"]:
            raise InputError(f"Every column must be numeric, but not so {listing(not_numeric)}.")
        return value.to_numpy(dtype=float) if dtypes else value.to_numpy()
    if _is_numbers(value):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise InputError("Rows of unequal length must be padded first.") from error
    return value


def with_columns_of(x: Input, other: Input, name: str) -> Input:
    """Return the table `other` with the columns of `x` in their order, if both have names."""
    wanted, present = (list(getattr(table, "columns", ())) for table in (x, other))
    both_named = all(any(isinstance(n, str) for n in columns) for columns in (wanted, present))
    if wanted == present or not both_named:
        return other
    if absent := [column for column in wanted if column not in present]:
        raise InputError(f"`{name}` has no column {listing(absent)}.")
    return other[wanted]


class ArraySource(Source):
    """A source of arrays and tensors, passed as the model's positional or keyword arguments.

    NumPy arrays are plain numbers, whose type we choose. A tensor's integer type is kept.
    """

    memory_format = torch.contiguous_format

    def __init__(self, model: nn.Module, x: Input) -> None:
        x = as_array(x)
        args: tuple[Any, ...] = (x,)
        kwargs = {}
        if isinstance(x, Mapping):
            args, kwargs = (), {name: as_array(value) for name, value in x.items()}
        elif type(x) in (tuple, list):
            args = tuple(map(as_array, x))
        self._types: dict[int, torch.dtype] = {}  # for each NumPy array, by its tensor's id
        self._described: dict[int, RowArray] = {}  # likewise, for what `as_rows` described
        self._inputs = map_leaves(self._adopt, (args, kwargs))
        sizes = [len(t) for t in tensors(self._inputs) if t.ndim and not t.is_nested]
        if not tensors(self._inputs) and not hasattr(x, "to"):
            raise InputError(
                f"Cannot use {type(x).__name__} as input. Give an array, a tensor, a list of "
                "those, a data loader, image paths or sentences."
            )
        if isinstance(x, nn.utils.rnn.PackedSequence):
            size = int(x.batch_sizes[0])
            self._sizes = {0}  # which is not its size, so that it is never split
        else:
            size = sizes[0] if sizes else 1
            self._sizes = set(sizes)
        super().__init__(model, size)
        self.can_be_split = self._sizes == {self.size}
        for path, tensor in tensor_paths(named_inputs(unwrap(model), *self._inputs)):
            if (described := self._described.get(id(tensor))) is not None:
                self.row_dims = {**self.row_dims, path: described.dim}
                self.names = self.names or described.names
        self._choose_types()

    def _adopt(self, leaf: object) -> object:
        """Wrap a NumPy array as a tensor, and note that its type is ours to choose."""
        if isinstance(leaf, RowArray):
            rows = self._adopt(leaf.rows[:])
            self._described[id(rows)] = leaf
            return rows
        if not isinstance(leaf, np.ndarray):
            return leaf
        tensor = borrow(leaf)
        self._types[id(tensor)] = tensor.dtype
        return tensor

    def _choose_types(self) -> None:
        """Choose each NumPy array's type from its values and the name of its argument."""
        floating = self.placement.dtype or torch.get_default_dtype()
        embeds = any(isinstance(module, EMBEDDINGS) for module in self.model.modules())
        named = named_inputs(unwrap(self.model), *self._inputs)
        undecided = []
        for (name, *_), tensor in tensor_paths(named):
            if id(tensor) not in self._types:
                continue
            if tensor.is_complex():
                chosen = floating if floating.is_complex else floating.to_complex()
            elif tensor.dtype == torch.bool and "mask" in str(name):
                chosen = torch.bool
            elif _INTEGER_ARGUMENT.fullmatch(str(name)) and is_whole(tensor):
                chosen = torch.int64
            elif embeds and is_whole(tensor):
                chosen = torch.int64
                undecided.append(id(tensor))
            else:
                chosen = floating
            self._types[id(tensor)] = chosen
        if undecided and self.size:
            self._settle_types(undecided, floating)

    def _settle_types(self, undecided: list[int], floating: torch.dtype) -> None:
        """Find out by a dry run which arrays of whole numbers must be floats, rather than ids."""
        rows = self.all_rows()[:2] if len(self._sizes) == 1 else self.all_rows()
        converted: dict[int, Tensor] = {}
        labels = Labels(row_dims=self.row_dims)
        batch = Batch.of(self.model, *self._converted(rows, converted), rows, labels=labels)
        for place in measurements(batch, [converted[key] for key in undecided]):
            self._types[undecided[place]] = floating

    def check_rows_come_first(self, batch_size: int | None) -> None:
        if self.row_dims or not self.can_be_split or self.size == 1:
            return
        rows, layout = self.all_rows(), self.take(range(2)).layout
        if not may_take_time_first(layout):
            return
        # A convolution over time, for one, may need more than two steps.
        dimension = row_dimension(layout) or row_dimension(self.take(rows[:batch_size]).layout)
        count = min(_NUMBERS_IN_HALVES * 2 // tensors(layout.inputs)[0].numel(), _ROWS_IN_HALVES)
        if dimension is not None and dimension.axis == 0 and min(count, len(rows)) >= 4:
            dimension = row_dimension_in_halves(self.take(rows[:count]).layout)
        if dimension is None or dimension.axis == 0:
            return
        name, first = type_name(self.model), position(0)
        stated = stated_fact(layout.model, "mixes_rows")
        shape = tensors(layout.inputs)[0].shape
        # An axis of size one could as well be the one channel of rows that are mixed.
        if dimension.axis is not None and not (stated and shape[dimension.axis] == 1):
            dim = position(dimension.axis)
            raise InputError(
                f"{name} takes its rows along dimension {dim}, as in [time, row, feature], so `x` "
                f"cannot be taken apart along dimension {first}. Give as_rows(x, dim = {dim}). If "
                "your rows do come first, the model mixes them, as a recurrent or attention layer "
                "without `batch_first` does."
            )
        if stated is None:
            warn(
                "mixes_rows",
                f"{name} lets the entries along dimension {first} of `x` affect each other, so "
                "each one's values depend on which others share its pass. If `x` is one sequence, "
                "give it a dimension of one row, and say which with as_rows().",
            )

    def arguments(self, rows: Rows) -> Arguments:
        return self._converted(rows, {})

    def steps(self) -> list[str]:
        names = {str(dtype).removeprefix("torch.") for dtype in self._types.values()}
        types = listing(sorted(names), 9, "")
        return [f"Convert the numbers to {types or 'its type'}, and change nothing else."]

    def _converted(self, rows: Rows, converted: dict[int, Tensor]) -> Arguments:
        """Return the arguments for some rows, and fill `converted` by the originals' ids."""
        whole = rows == self.all_rows()
        if not whole and len(self._sizes) != 1:
            raise InputError(
                "To be split into batches, all inputs must have the same number of rows, not "
                f"{listing(sorted(self._sizes), quote='')}. For an array whose rows do not come "
                "first, use as_rows()."
            )
        if not whole and self._sizes != {self.size}:
            raise InputError("A packed sequence cannot be split into batches.")

        def convert(leaf: object) -> object:
            if isinstance(leaf, Tensor) and id(leaf) not in converted:
                part = leaf if whole or not leaf.ndim else take_rows(leaf, rows)
                converted[id(leaf)] = self._convert(part, self._types.get(id(leaf)))
            return converted.get(id(leaf), leaf)

        args, kwargs = map_leaves(convert, self._inputs)
        return args, kwargs

    def _convert(self, part: Tensor, dtype: torch.dtype | None) -> Tensor:
        if dtype is None:
            return self.placement.move(part)
        layout = self.memory_format if part.ndim == 4 else torch.contiguous_format
        fresh = torch.empty(part.shape, dtype=dtype, memory_format=layout)
        return sent(copy_into(fresh, part), self.placement.device, dtype)

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        for path, tensor in tensor_paths(self._inputs):
            yield repr((path, tuple(tensor.shape))).encode()
            tensor = torch.atleast_1d(tensor)
            dtype = self._types.get(id(tensor), tensor.dtype)
            rows_per_chunk = max(1, 2**22 // max(tensor[0].numel(), 1))
            for rows in split(range(len(tensor)), rows_per_chunk):
                yield tensor_bytes(take_rows(tensor, rows).to(dtype))
        if self.row_dims:
            yield repr(self.row_dims).encode()
        for group in self._inputs:
            members = (children(group) or {}).items()
            yield repr([(k, v) for k, v in members if isinstance(v, Number | str)]).encode()
