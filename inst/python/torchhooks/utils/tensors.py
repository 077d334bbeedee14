"""Conversion between tensors of every kind and ordinary dense values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import ArgumentError, CaptureError, InputError
from .memory import allocate
from .private import base_of, in_transform, is_transformed
from .rows import join_rows, widest_float
from .types import ArrayLike

_BLOCK_ELEMENTS = 1 << 18
_ROUNDING_BY_SETTING = {"tf32": 5e-3, "high": 5e-3, "bf16": 4e-2, "medium": 4e-2}


def check_has_values(tensor: Tensor) -> None:
    if tensor.is_meta:
        raise CaptureError("A tensor on the meta device has a shape but no values.")


def dense(tensor: Tensor) -> Tensor:
    """Return the same numbers as an ordinary strided tensor outside the autograd graph.

    The result may share memory with `tensor`.
    """
    check_has_values(tensor)
    tensor = tensor.detach()
    if tensor.is_nested:
        return join_rows([row[None] for row in tensor.unbind()])
    if type(tensor) is not Tensor:
        tensor = Tensor.as_subclass(tensor, Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.resolve_conj().resolve_neg()


def widened(tensor: Tensor) -> Tensor:
    """Return half and quarter precision as float32, and any other tensor as it is."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def in_memory_order(tensor: Tensor) -> Tensor:
    """Flatten a tensor in the order of its memory, so that a permuted one needs no copy."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).reshape(-1)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return a tensor's shape. A nested tensor has the shape that padding would give it."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    shapes = [row.shape for row in tensor.unbind()]
    return (len(shapes), *(max(sizes) for sizes in zip(*shapes, strict=True)))


def _tiles(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yield tiles that fit the CPU's cache and keep long runs at both ends of the shape."""
    tile = list(shape)
    inner = list(range(1, len(shape) - 1))
    while math.prod(tile) > _BLOCK_ELEMENTS:
        axis = next((i for i in inner if tile[i] > 1), None)
        if axis is None:
            axis = max(range(len(tile)), key=tile.__getitem__)
        tile[axis] = (tile[axis] + 1) // 2
    counts = (math.ceil(size / step) for size, step in zip(shape, tile, strict=True))
    for index in np.ndindex(*counts):
        yield tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, tile, strict=True))


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Copy between row-major and column-major memory, tile by tile."""
    if source.ndim < 2 or source.numel() <= _BLOCK_ELEMENTS or source.stride() == target.stride():
        return target.copy_(source)
    narrower = min(source.dtype, target.dtype, key=lambda dtype: dtype.itemsize)
    for block in _tiles(source.shape):
        tile = source[block]
        # Beyond two dimensions a tile is scattered, and packing it first nearly halves the time.
        target[block].copy_(tile.to(narrower, copy=True) if source.ndim > 2 else tile)
    return target


def borrow(array: np.ndarray) -> Tensor:
    """Return a tensor on the array's own memory, even if read-only, where torch can use that."""
    if array.dtype.kind not in "biufc":
        raise InputError(f"Expected numbers, but got values of type {array.dtype}.")
    misaligned = array.ctypes.data % array.itemsize  # torch would crash
    if misaligned or not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(unlocked(array))


def unlocked(array: np.ndarray) -> np.ndarray:
    """Return the array, or a writable view of it if it is read-only."""
    return array if array.flags.writeable else np.asarray(_Unlocked(array))


class _Unlocked:
    """A wrapper that presents a read-only array's memory to NumPy as writable."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def is_whole(tensor: Tensor) -> bool:
    """Return whether every element is a whole number."""
    return not tensor.is_floating_point() or not bool(tensor.frac().any())


def as_dtype(dtype: object) -> torch.dtype:
    resolved = (
        getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    )
    if not isinstance(resolved, torch.dtype):
        raise ArgumentError(f"`dtype` must be a torch type such as 'float32', not {dtype!r}.")
    return resolved


def _check_integers(source: Tensor, dtype: torch.dtype) -> None:
    if not is_whole(source):
        raise InputError(f"Only whole numbers can become {dtype}; some values have a fraction.")
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if source.numel() and (source.min().item() < low or source.max().item() > high):
        raise InputError(f"Some values lie outside the range of {dtype}, {low} to {high}.")


def to_tensor(x: ArrayLike, dtype: torch.dtype | str | None = None) -> Tensor:
    """Copy an array into a new contiguous tensor.

    Args:
        x: A NumPy array, a tensor of any layout, or numbers in nested lists. A tensor stays on
            its device.
        dtype: A torch type or its name, such as "float64". By default a tensor keeps its type;
            otherwise real numbers become torch's default floating type, and integers int64.
            A conversion to integers that would cut off a fraction or overflow is an error.

    >>> to_tensor([[1, 2]], "float32")
    tensor([[1., 2.]])
    """
    try:
        source = dense(x) if isinstance(x, Tensor) else borrow(np.asarray(x))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"`x` is ragged, or nested too deeply: {error}") from error
    if dtype is not None:
        dtype = as_dtype(dtype)
        if not (dtype.is_floating_point or dtype.is_complex or dtype == source.dtype):
            _check_integers(source, dtype)
    elif isinstance(x, Tensor) or source.dtype == torch.bool or source.is_complex():
        dtype = source.dtype
    else:
        dtype = torch.get_default_dtype() if source.is_floating_point() else torch.int64
    if not source.is_cpu:
        return source.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return copy_into(allocate(source.shape, dtype), source)


def to_array(x: Tensor) -> np.ndarray:
    """Copy a tensor of any kind into a NumPy array.

    Args:
        x: A tensor of any type, layout and device. Floating types of less than 32 bits become
            float32, and the shorter rows of a nested tensor are padded with NaN.

    >>> to_array(torch.eye(2).to_sparse()).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(x, Tensor):
        raise ArgumentError(f"`x` must be a tensor, not {type(x).__name__}.")
    return widened(dense(x)).to("cpu", copy=True).numpy()


def as_vector(value: object) -> np.ndarray:
    """Return a user's argument as an array of at least one dimension, whatever device it is on."""
    if isinstance(value, list | tuple):
        value = [to_array(item) if isinstance(item, Tensor) else item for item in value]
    return np.atleast_1d(to_array(value) if isinstance(value, Tensor) else np.asarray(value))


def tensor_bytes(tensor: Tensor) -> memoryview:
    return memoryview(dense(tensor).cpu().reshape(-1).contiguous().view(torch.uint8).numpy())


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, as float32 if it is float64 and the device lacks that type.

    The case is common, as R's numbers are all doubles.
    """
    return (tensor.to(widest_float(device)) if tensor.dtype == torch.float64 else tensor).to(device)


def _matmul_rounding() -> float:
    """Return how far products of float32 may be off, if the user has traded digits for speed."""
    backends = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    settings = {getattr(backend, "fp32_precision", None) for backend in backends}
    if settings == {None}:  # before torch 2.9
        settings = {torch.get_float32_matmul_precision()}
    return max(_ROUNDING_BY_SETTING.get(setting or "", 0.0) for setting in settings)


def at_full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Return a block in which the user's autocast does not round products on this device."""
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def agree(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are equal to about half of their digits.

    That allows for more than another order of summation changes.
    """
    if one.shape != other.shape or not one.is_floating_point():
        return one.shape == other.shape and torch.equal(one, other.to(one.dtype))
    tolerance = torch.finfo(one.dtype).eps ** 0.5
    if one.dtype == torch.float32:
        tolerance = max(tolerance, _matmul_rounding())
    if one.dtype == other.dtype and torch.equal(one, other):
        return True
    one, other = (t.float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9) for t in (one, other))
    return bool(torch.dist(one, other) <= tolerance * one.norm())


def agree_by_vector(one: Tensor, other: Tensor) -> bool:
    """Return whether each vector along the last axis is equal but for one product's rounding."""
    epsilon = torch.finfo(one.dtype).eps
    tolerance = 4 * epsilon if one.itemsize < 4 else max(epsilon**0.5, _matmul_rounding())
    one, other = widened(one), widened(other)
    sizes = one.norm(dim=-1)
    return not ((one - other).norm(dim=-1) > tolerance * sizes.clamp(min=sizes.nanmedian())).any()


def laid_out_like(old: Tensor, new: Tensor) -> Tensor:
    """Return `new` with the type and strides of `old`, on which a later `view()` may depend."""
    same = new.stride() == old.stride() or in_transform()
    return new.to(old.dtype) if same else torch.empty_like(old).copy_(new)


def is_weight(tensor: Tensor) -> bool:
    """Return whether a tensor is a parameter, or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)


def is_followable(tensor: Tensor) -> bool:
    """Return whether a tensor has a plain strided storage, by which a dry run can follow it."""
    return tensor.layout == torch.strided and not (tensor.is_nested or is_transformed(tensor))
